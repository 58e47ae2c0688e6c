"""A group of episodes of 8 turns, against one turn with the same sampled and prompt tokens, in CPU time.

In the single turn, each row has all its tool's answers after the prompt. With --honest, it instead judges the shortest
turns of that many episodes from a bf16 worker.
"""

import argparse
import sys
from collections import Counter
from itertools import pairwise

import torch
from transformers import AutoTokenizer

from prime_common.engines.torch_engine import TorchEngine
from prime_common.protocol.group import Sampling
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import fraud_limits, reject_limits
from prime_common.replayer import Replayer
from tests.support.calibration import relative_terms
from tests.support.chain import make_rules
from tests.support.models import default_model
from tests.support.timing import least_seconds, report_ratio
from tests.support.turns import on, play

TURNS = 8
SYSTEM = "You can call a calculator. Write <tool_call>, then the sum, and wait for its answer before you go on. "


class Bench:
    def __init__(self, precision):
        folder, self.rules = default_model(), make_rules(**relative_terms())
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.engine, self.replayer = TorchEngine(precision=precision), Replayer(self.rules, ["cpu"])
        self.engine.load(folder)
        self.replayer.load(folder, self.rules.model.hash)

    def first(self, seed, rows, tokens):
        question = f"What is {372 + seed} * 48 - 19 * 7?"
        chat = [{"role": "system", "content": SYSTEM * 3}, {"role": "user", "content": question}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        shape = {"group_size": rows, "max_tokens": tokens, "stop_tokens": ()}
        return Sampling(prompt_tokens=prompt, temperature=1, seed=f"0x{seed:064x}", **shape)

    def play(self, first):
        played = play(on(self.engine), first, TURNS, self._answer, leaving=0)
        self.engine.release(first.seed)
        return played

    def _answer(self, rng):
        text = f"<|im_end|>\n<|im_start|>user\nIt is {rng.randrange(10**4, 10**5)}<|im_end|>\n<|im_start|>assistant\n"
        return self.tokenizer.encode(text)


def as_one_turn(played):
    first = played[0][0]
    prefixes = [()] * first.group_size
    for (before, _), (after, _) in pairwise(played):
        for row in range(first.group_size):
            prefixes[row] += after.context(row)[len(before.context(row)) + first.max_tokens :]
    return first.model_copy(update={"prefixes": (*prefixes,), "episode": None, "max_tokens": TURNS * first.max_tokens})


def cost(rows, tokens, rounds):
    bench, work = Bench("float32"), {}
    first = bench.first(0, rows, tokens)

    def one_turn():
        sampling = as_one_turn(work["turns"])
        work["one"] = [(sampling, *bench.engine.generate([sampling]))]

    def examine(name):
        assert all(each.judgement.outcome is Outcome.ACCEPT for each in bench.replayer.examine_turns(work[name]))

    jobs = {
        "engine, turns": lambda: work.update(turns=bench.play(first)),
        "engine, one": one_turn,
        "validator, turns": lambda: examine("turns"),
        "validator, one": lambda: examine("one"),
    }
    seconds = least_seconds(jobs, rounds)
    answers = len(work["one"][0][0].prefixes[0])
    print(f"{rows} rows: a prompt of {len(first.prompt_tokens)}, {TURNS * tokens} sampled and {answers} from the tool")
    print("; ".join(f"{name}: {value:.2f} s" for name, value in seconds.items()))
    held = [
        report_ratio(f"{name}, turns / one", seconds[f"{name}, turns"] / seconds[f"{name}, one"], at_most=limit)
        for name, limit in (("engine", 1.3), ("validator", 1.2))
    ]
    return all(held)


def honest(episodes):
    bench, outcomes, nearest = Bench("bfloat16"), Counter(), 0
    for seed in range(episodes):
        tokens = (3, 1)[seed % 2]
        for found in bench.replayer.examine_turns(bench.play(bench.first(seed, 1, tokens))):
            outcomes[f"{tokens} tokens, {found.judgement.outcome}"] += 1
            fraud = fraud_limits(reject_limits(bench.rules.limits.ratios, found.rounding), 1)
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
    torch.set_num_threads(1)
    sys.exit(not (honest(options.honest) if options.honest else cost(options.rows, options.tokens, options.rounds)))
