"""How honest workers and cheaters fare under a validator, beside TOPLOC's published limits.

    python -m tests.bench.detection --groups 50
    python -m tests.bench.detection --workers honest-bf16 --groups 20000
    python -m tests.bench.detection --model FOLDER --calibration FILE --dataset FILE --max-tokens 64 --log FILE

With --log, a run goes on where the last one stopped, and judges the saved figures by today's limits. Seeds differ from
a calibration's. The tiny model is calibrated on half of its problems and measured on the other half.
"""

import argparse
import json
import math
import random
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import lru_cache
from importlib.resources import files
from itertools import product
from pathlib import Path

import torch

from prime_common.environments import Prompter, read_problems
from prime_common.policy import Policy, generate, prove, replay, replaying
from prime_common.policy.base_model import read_stop_tokens
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.group import Sampling
from prime_common.protocol.judging import Bias, judge, summarise
from prime_common.protocol.limits import Statistics
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.signing import hash_bytes
from prime_common.replayer import Replayer
from prime_common.runtime.logs import configure_logs
from prime_common.shardcast import content_hash
from prime_common.toploc import ProofError
from prime_devnet.cheaters import KINDS
from prime_devnet.cheaters.cheat import Cheat
from prime_validator.calibration.fitting import fit
from prime_validator.calibration.measuring import collect_samples
from tests.support.tiny import cached_tiny_model

HONEST = {"honest-fp32": torch.float32, "honest-bf16": torch.bfloat16}
WORKERS = [*HONEST, *(kind for kind in KINDS if kind != "withhold"), "one-edit", "one-random-edit"]
# The share of a cheater's groups that must be refused, where it is not all.
REFUSED = dict.fromkeys(("fp8", "int8", "wrong-prompt", "temperature"), 0.9) | {"int8-prefill": 0}
# These workers start from the very tokens that another decodes, so that is done once.
DECODED_BY = {"prefill": "int4", "int8-prefill": "int8"}
DECODED_BY |= dict.fromkeys(("edit-answer", "resample", "truncate", "one-edit", "one-random-edit"), "honest-fp32")
COLUMNS = ["Worker", "Groups", "Pass published limits", "Accept", "Reject", "Fraud", "Confirmed by control"]
COLUMNS += ["Mantissa error", "Gap a choice", "Tokens until cut off", "Target"]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="any version of the calibrated model; default: tiny")
    parser.add_argument("--dataset", type=Path, help="problems that the calibration did not use; default: new sums")
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--substitute", type=Path, help="the model that wrong-model runs")
    parser.add_argument("--workers", nargs="+", choices=WORKERS, default=WORKERS)
    parser.add_argument("--groups", type=int, default=10, help="for each worker")
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--full-length", action="store_true", help="no token stops a completion")
    parser.add_argument("--controls", type=int, default=3, help="each worker's groups that may get a control replay")
    parser.add_argument("--batch-groups", type=int, default=4)
    parser.add_argument("--log", type=Path, help="JSON Lines of results, to resume from")
    options = parser.parse_args()
    if bool(options.model) != bool(options.calibration) or (options.dataset and not options.model):
        parser.error("--model and --calibration go together, and --dataset needs them")
    return options


def tiny_run(max_tokens):
    folder, problems = cached_tiny_model(), list(read_problems(str(files("prime_devnet") / "tasks" / "tiny.jsonl")))
    return (
        folder,
        problems[1::2],
        fit([collect_samples(folder, problems[::2], temperature=1.0, group_size=8, max_tokens=max_tokens)]),
    )


def new_sums():
    """The devnet's task, with first terms above any in its file."""
    terms = list(product(range(31, 70), range(2, 10)))
    random.Random(0).shuffle(terms)
    rows = [{"system": "Be brief.", "prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in terms]
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "sums.json").write_text(json.dumps(rows))
        return read_problems(str(path))


def remember_prefills(honest, count):
    """A cheater's honest prefill and the validator's are one computation here, and most of this benchmark's time."""
    prefill = replaying.completion_states
    remembered = lru_cache(count)(lambda prompt, completions: list(prefill(honest, prompt, completions)))
    replaying.completion_states = lambda policy, prompt, completions: (
        remembered(tuple(prompt), tuple(map(tuple, completions)))
        if policy is honest
        else prefill(policy, prompt, completions)
    )


def make_rules(policy, folder, calibration, group_size):
    model = ModelFacts(
        name="benchmark",
        hash=calibration.model_hash,
        parameters=0,
        vocabulary_size=policy.vocabulary_size,
        hidden_size=policy.hidden_size,
        stop_tokens=read_stop_tokens(folder),
    )
    covered = {"temperature", "max_prompt_tokens", "max_tokens", "engines", "device_classes"}
    terms = {"group_size": group_size, "max_lag": 0, "length_penalty": 0, "price_per_token": 1, "slash_bps": 1}
    return Rules(
        model=model,
        publisher="0x" + "00" * 20,
        calibration=calibration,
        **terms,
        **calibration.model_dump(include=covered),
    )


def make_worker(name, honest, folder, substitute, earlier):
    """A function from samplings, and the tokens that another worker decoded for them, to groups."""
    if name in HONEST:
        policy = honest if HONEST[name] == honest.dtype else Policy(folder, dtype=HONEST[name])
        return lambda samplings, _: generate(policy, samplings)
    cheat = Cheat("edit-answer" if name.startswith("one-") else name, honest, substitute)
    cheat.load(folder)
    if name == "replay":
        cheat.generate([earlier])

    def disguise(sampling, decoded):
        if name == "one-edit":
            return prove(honest, sampling.prompt_tokens, [cheat.edit_answer(decoded[0], sampling), *decoded[1:]])
        if name == "one-random-edit":
            tokens, generator = list(decoded[0]), random.Random(sampling.seed)
            tokens[(len(tokens) - 1) // 2] = generator.randrange(honest.vocabulary_size)
            return prove(honest, sampling.prompt_tokens, [tokens, *decoded[1:]])
        return cheat.disguise(sampling, decoded)

    return (lambda *batch: map(disguise, *batch)) if name in DECODED_BY else lambda batch, _: cheat.generate(batch)


def examine(honest, rules, sampling, group, replayer):
    """With a replayer, a group past the fraud limits also gets the validator's control replay."""
    try:
        completions = decode_payload(encode_payload(group), sampling, rules.model)
        finding = replayer and replayer.examine(sampling, completions)
        replayed = finding.group if finding else replay(honest, sampling, completions)
    except (InvalidSubmission, ProofError):
        return {"published": False, "statistics": None, "confirmed": None}
    statistics = summarise(len(sampling.prompt_tokens), replayed)
    controlled = finding and judge(statistics, rules).outcome is Outcome.FRAUD
    proofs = [proof for completion in replayed for proof in completion.proofs]
    return {
        "published": all(p.exp_mismatches <= 38 and p.mant_err_mean <= 10 and p.mant_err_median <= 8 for p in proofs),
        "statistics": statistics.model_dump(),
        "confirmed": finding.judgement.outcome is Outcome.FRAUD if controlled else None,
    }


def tokens_until_cut_off(measured, calibration):
    """The mean over each time that the node would have lost its assignments."""
    bias, tokens, ends = Bias(), 0, []
    for statistics in measured:
        bias, tokens = bias.add(statistics, calibration), tokens + statistics.tokens
        if bias.exceeds(calibration):
            bias = Bias()
            ends.append(tokens)
    return f"{ends[-1] / len(ends):.0f} ({len(ends)} times)" if ends else f"not in {tokens}"


def report(name, rows, rules):
    """Prints the worker's line, and says whether it meets its target."""
    measured = [Statistics(**row["statistics"]) for row in rows if row["statistics"]]
    count = Counter(judge(statistics, rules).outcome for statistics in measured)
    accepted, fraud = count[Outcome.ACCEPT], count[Outcome.FRAUD]
    controls = [row["confirmed"] for row in rows if row["confirmed"] is not None]
    if name in HONEST:
        held, target = not fraud and accepted >= 0.99 * len(rows), "0 fraud, at most 1% rejected"
        if not fraud:
            target += f" (fraud under {-math.expm1(math.log(0.05) / len(rows)):.2g} a group, at 95% confidence)"
    else:
        share = REFUSED.get(name, 1)
        held, target = len(rows) - accepted >= share * len(rows), f"{share:.0%} refused"
    cells = [name, len(rows), sum(row["published"] for row in rows), accepted, len(rows) - accepted - fraud, fraud]
    cells += [f"{sum(controls)} of {len(controls)}"]
    cells += [f"{sum(s.mantissa_error_mean for s in measured) / max(1, len(measured)):.2f}"]
    cells += [f"{sum(s.gap_sum for s in measured) / max(1, sum(s.choices for s in measured)):.2g}"]
    cells += [tokens_until_cut_off(measured, rules.calibration), target if held else f"MISSED: {target}"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return held


def main():
    options = parse_options()
    configure_logs()
    if options.model:
        folder, problems = options.model, read_problems(options.dataset) if options.dataset else new_sums()
        calibration = Calibration.decode(options.calibration.read_bytes(), str(options.calibration))
    else:
        folder, problems, calibration = tiny_run(options.max_tokens)
    honest, policy_hash, prompter = Policy(folder), content_hash(folder), Prompter(folder)
    rules = make_rules(honest, folder, calibration, options.group_size)
    replayer = Replayer(rules, ["cpu"])
    remember_prefills(honest, 4 * options.batch_groups)
    prompts = [prompter.encode(problem) for problem in problems[: options.groups + 1]]
    shape = (options.group_size, options.max_tokens, options.full_length)
    run = hash_bytes(f"{policy_hash} {shape} {prompts[0]} {options.substitute}".encode())

    def sampling(name, index):
        # `resample` hands in what was decoded under another seed than its own.
        seeded = name if name == "resample" else DECODED_BY.get(name, name)
        return Sampling(
            prompt_tokens=prompts[index % len(prompts)],
            group_size=rules.group_size,
            temperature=rules.temperature,
            max_tokens=options.max_tokens,
            stop_tokens=() if options.full_length else rules.model.stop_tokens,
            seed=hash_bytes(f"{run} {seeded} {index}".encode()),
        )

    lines = options.log.read_text().split("\n") if options.log and options.log.exists() else []
    results = defaultdict(list)
    for row in (json.loads(line) for line in lines if line.endswith('"whole": true}')):
        if row["run"] == run:
            results[row["worker"]].append(row)

    def measure(name, worker, todo, log):
        rows, batch = results[name], [sampling(name, index) for index in todo]
        decoded = [list(map(tuple, row["tokens"])) for row in results[DECODED_BY.get(name)][todo.start : todo.stop]]
        for assigned, group in zip(batch, worker(batch, decoded), strict=True):
            if control := len(rows) < options.controls:
                replayer.load(folder, policy_hash)
            row = {"run": run, "worker": name, "tokens": [completion.tokens for completion in group]}
            rows.append(row | examine(honest, rules, assigned, group, replayer if control else None))
            if log:
                log.write("\n" + json.dumps(rows[-1] | {"whole": True}))
                log.flush()

    with options.log.open("a") if options.log else nullcontext() as log:
        for source in dict.fromkeys(DECODED_BY.get(name, name) for name in options.workers):
            family, workers = [source, *(name for name in options.workers if DECODED_BY.get(name) == source)], {}
            for _, name in product(range(0, options.groups, options.batch_groups), family):
                ready = options.groups if name == source else min(options.groups, len(results[source]))
                if todo := range(len(results[name]), ready)[: options.batch_groups]:
                    if name not in workers:
                        workers[name] = make_worker(name, honest, folder, options.substitute, sampling(name, -1))
                    measure(name, workers[name], todo, log)

    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    held = [report(name, results[name], rules) for name in options.workers]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
