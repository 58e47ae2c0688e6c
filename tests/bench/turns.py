"""A group of episodes of 8 turns, against one turn with the same sampled and prompt tokens, in CPU time.

The worker is `prime-worker start`, in a process of its own, and the validator is its Checker. In the single turn, each
row has all its tool's answers after the prompt. With --honest, it instead judges the shortest turns of that many
episodes from a bf16 worker.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

import psutil
import structlog
import torch
from transformers import AutoTokenizer

from prime_common.engines.torch_engine import TorchEngine
from prime_common.environments import Grader
from prime_common.protocol.episode import Episode, EpisodeGroup, EpisodeRules, GroupScores, Turn, TurnOf
from prime_common.protocol.group import Problem, Sampling
from prime_common.protocol.messages import Check
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import fraud_limits, reject_limits
from prime_common.protocol.work import sign_receipt
from prime_common.replayer import Replayer
from prime_validator.evidence.bundles import EvidenceStore
from prime_validator.verdicts import Checker
from tests.support.calibration import relative_terms
from tests.support.chain import embedded_chain, make_rules, new_key
from tests.support.models import default_model
from tests.support.scripted_pool import Worker
from tests.support.shardcast import Folders
from tests.support.timing import least_seconds, report_ratio
from tests.support.turn_pool import TurnPool
from tests.support.turns import on, play
from tests.support.waiting import eventually

TURNS = 8
SYSTEM = "You can call a calculator. Write <tool_call>, then the sum, and wait for its answer before you go on. "


def first_turn(tokenizer, seed, rows, tokens):
    question = f"What is {372 + seed} * 48 - 19 * 7?"
    chat = [{"role": "system", "content": SYSTEM * 3}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    shape = {"group_size": rows, "max_tokens": tokens, "stop_tokens": ()}
    return Sampling(prompt_tokens=prompt, temperature=1, seed=f"0x{seed:064x}", **shape)


def answer(tokenizer, rng):
    text = f"<|im_end|>\n<|im_start|>user\nIt is {rng.randrange(10**4, 10**5)}<|im_end|>\n<|im_start|>assistant\n"
    return tuple(tokenizer.encode(text))


def start_worker(pool, stack):
    worker = Worker(pool)
    flags = ("--wallet", worker.wallet, "--deployment", pool.dev.deployment_path, "--state-dir", worker.state.path)
    process = psutil.Popen(
        [sys.executable, "-m", "prime_node", "start", *map(str, flags), "--yes", "--wait"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    eventually(lambda: pool.asked, 600)
    return worker, process


def time_worker(pool, worker, process, sampling, turns):
    """Its CPU seconds from the first lease until it has taken the results, and its submissions."""
    pool.turns, before, results = turns, sum(process.cpu_times()[:2]), len(pool.results.get(worker.address, ()))
    name = pool.deal(worker.address, sampling=sampling).assignment.sampling.episode
    eventually(lambda: name not in pool.live, 600)
    eventually(lambda: worker.read(lambda ledger: ledger.totals().accept) == results + turns)
    return sum(process.cpu_times()[:2]) - before, pool.played[name]


def as_checks(pool, submissions):
    """Each has its own control. The last of several grades the group, by the operator's rewards."""
    turns, first = [TurnOf(number=number) for number in range(len(submissions))], submissions[0].assignment.sampling
    if len(submissions) > 1:
        said = zip(*map(pool.completions, submissions), strict=True)
        episodes = tuple(
            Episode(
                turns=(
                    *(Turn(sampled=each.tokens, response=pool.respond(n, row)) for n, each in enumerate(own[:-1], 1)),
                    Turn(sampled=own[-1].tokens),
                ),
                ended_by="turns",
            )
            for row, own in enumerate(said)
        )
        group = EpisodeGroup(seed=first.episode, prompt_tokens=first.prompt_tokens, episodes=episodes)
        turns[-1] = TurnOf(number=TURNS - 1, grades=True, group=group, scores=GroupScores(rewards=[1] * len(episodes)))
    problem, domain = Problem(id="1", messages=(), task_type="bench", verification_info={}), pool.chain.domain
    receipts = (
        sign_receipt(pool.operator, domain, each.hash(domain), each.assignment.issued_at) for each in submissions
    )
    return [
        Check(submission=submission, receipt=receipt, problem=problem, closely=True, turn=turn)
        for submission, receipt, turn in zip(submissions, receipts, turns, strict=True)
    ]


def check(checker, checks):
    verdicts = [report.verdict.verdict for _, report in checker.check_job(checks)]
    assert [(each.outcome, each.grading_error) for each in verdicts] == [(Outcome.ACCEPT, None)] * len(checks)


def cost(rows, tokens, rounds):
    model, seconds, work = default_model(), {}, {}
    tokenizer = AutoTokenizer.from_pretrained(model)
    first, episodes = (
        first_turn(tokenizer, 0, rows, tokens),
        EpisodeRules(max_turns=TURNS, max_tokens=4096, replayed=False),
    )
    terms = relative_terms(group_size=rows, max_prompt_tokens=256, max_tokens=TURNS * tokens, episodes=episodes)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pool = TurnPool(
            stack.enter_context(embedded_chain(folder)), folder, stack, model=model, sampling=first, **terms
        )
        pool.respond = lambda number, row: answer(tokenizer, random.Random(f"{number} {row}"))
        answers = tuple(tuple(chain(*(pool.respond(n, row) for n in range(1, TURNS)))) for row in range(rows))
        single = first.model_copy(update={"prefixes": answers, "max_tokens": TURNS * tokens})
        running = start_worker(pool, stack)
        for _ in range(rounds):
            for name, sampling, turns in (("turns", first, TURNS), ("one", single, 1)):
                spent, work[name] = time_worker(pool, *running, sampling, turns)
                seconds[f"worker, {name}"] = min(spent, seconds.get(f"worker, {name}", spent))
        checks = {name: as_checks(pool, submissions) for name, submissions in work.items()}
    with tempfile.TemporaryDirectory() as evidence:
        parts = Folders(lambda *_: model), Replayer(pool.rules, ["cpu"]), Grader(), EvidenceStore(Path(evidence))
        with closing(Checker(new_key(), pool.terms(), *parts)) as checker:
            checker.replayer.load(model, pool.rules.model.hash)
            seconds |= least_seconds({f"validator, {n}": partial(check, checker, checks[n]) for n in checks}, rounds)
    prompt, sampled = len(first.prompt_tokens), TURNS * tokens
    print(f"{rows} rows: a prompt of {prompt}, {sampled} sampled and {len(answers[0])} from the tool")
    print("; ".join(f"{name}: {value:.2f} s" for name, value in seconds.items()))
    held = [
        report_ratio(f"{name}, turns / one", seconds[f"{name}, turns"] / seconds[f"{name}, one"], at_most=limit)
        for name, limit in (("worker", 1.3), ("validator", 1.2))
    ]
    return all(held)


def honest(episodes):
    folder, rules, outcomes, nearest = default_model(), make_rules(**relative_terms()), Counter(), 0
    tokenizer, engine = AutoTokenizer.from_pretrained(folder), TorchEngine(precision="bfloat16")
    engine.load(folder)
    (replayer := Replayer(rules, ["cpu"])).load(folder, rules.model.hash)
    for seed in range(episodes):
        first = first_turn(tokenizer, seed, 1, tokens := (3, 1)[seed % 2])
        played = play(on(engine), first, TURNS, partial(answer, tokenizer), leaving=0)
        engine.release(first.seed)
        for found in replayer.examine_turns(played):
            outcomes[f"{tokens} tokens, {found.judgement.outcome}"] += 1
            fraud = fraud_limits(reject_limits(rules.limits.ratios, found.rounding), 1)
            nearest = max(nearest, *(getattr(found.statistics, name) / limit.at(tokens) for name, limit in fraud))
            if found.judgement.detail:
                print(found.judgement.detail)
        print(f"{seed + 1} episodes: {dict(outcomes)}; at most {nearest:.0%} of a fraud limit", flush=True)
    return nearest <= 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=12, help="sampled in each turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--honest", type=int, metavar="EPISODES")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    torch.set_num_threads(1)
    sys.exit(not (honest(options.honest) if options.honest else cost(options.rows, options.tokens, options.rounds)))
