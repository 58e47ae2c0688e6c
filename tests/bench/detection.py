"""How honest workers and cheaters fare under a validator with the shipped limits.

    python -m tests.bench.detection --groups 50
    python -m tests.bench.detection --model FOLDER --dataset FILE --max-tokens 64 --workers int8 --log FILE
    python -m tests.bench.detection --model V16 --previous V15 --workers honest-bf16 stale-policy --log FILE
    python -m tests.bench.detection --workers --log FILE

Each worker is one node: its groups meet the validator's running level and the orchestrator's running sums, in order.
Results are added to the log, and the table covers all of it.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.resources import files
from itertools import count, product
from pathlib import Path

import torch

from prime_common.environments import Prompter, read_problems
from prime_common.levels import Level
from prime_common.policy import Policy, generate, prove
from prime_common.policy.loading.base_model import read_stop_tokens
from prime_common.protocol.bias import Bias
from prime_common.protocol.group import Sampling
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.verdict import Verdict
from prime_common.replayer import Replayer
from prime_common.runtime.logs import configure_logs
from prime_common.shardcast import content_hash
from prime_devnet.cheaters.cheat import Cheat
from tests.support.tiny import cached_tiny_model

HONEST = {"honest-fp32": torch.float32, "honest-bf16": torch.bfloat16}
REFUSED = ["wrong-model", "int4", "fp8", "int8", "wrong-prompt", "prefill", "edit-answer", "resample", "temperature"]
REFUSED += ["truncate", "replay", "garbage"]
# No single group shows these. Each must be cut off within so many of these units.
STEADY = {"int8-prefill": (10_000, "tokens"), "int8-prefill-4-of-5": (10_000, "tokens"), "stale-policy": (20, "groups")}
WORKERS = [*HONEST, *REFUSED, *STEADY, "one-edit", "one-random-edit"]
COLUMNS = ["Run", "Worker", "Groups", "Tokens", "Accept", "Reject", "Fraud", "With a control", "Cut off after"]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="default: tiny, on its own task")
    parser.add_argument("--previous", type=Path, help="the version before --model")
    parser.add_argument("--dataset", help="default: sums that are larger than any in the devnet's task")
    parser.add_argument("--workers", nargs="*", choices=WORKERS, default=[*HONEST, *REFUSED])
    parser.add_argument("--groups", type=int, default=10, help="for each worker")
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--name", default="", help="of this run, in the table. It also seeds the groups.")
    parser.add_argument("--log", type=Path, help="JSON Lines of results")
    options = parser.parse_args()
    if "stale-policy" in options.workers and not options.previous:
        parser.error("stale-policy needs --previous")
    return options


def new_sums():
    terms = list(product(range(31, 70), range(2, 10)))
    random.Random(0).shuffle(terms)
    rows = [{"system": "Be brief.", "prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in terms]
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "sums.json").write_text(json.dumps(rows))
        return read_problems(str(path))


class Trial:
    def __init__(self, options):
        self.options, self.folder = options, options.model or cached_tiny_model()
        dataset = options.dataset or (None if options.model else str(files("prime_devnet") / "tasks/tiny.jsonl"))
        prompter, problems = Prompter(self.folder), read_problems(dataset) if dataset else new_sums()
        self.prompts = [prompter.encode(problem) for problem in problems[: options.groups + 1]]
        self.honest = Policy(self.folder)
        model = ModelFacts(
            name="benchmark",
            hash=content_hash(self.folder),
            parameters=0,
            vocabulary_size=self.honest.vocabulary_size,
            hidden_size=self.honest.hidden_size,
            stop_tokens=read_stop_tokens(self.folder),
        )
        self.rules = Rules(
            model=model,
            publisher="0x" + "00" * 20,
            limits=SHIPPED_LIMITS,
            engines=("torch",),
            device_classes=("cpu",),
            **{name: getattr(options, name) for name in ("group_size", "temperature", "max_tokens")},
            **dict.fromkeys(("max_prompt_tokens", "max_lag", "length_penalty", "price_per_token", "slash_bps"), 1),
        )
        # A validator has one, and reloads it for each staleness test.
        self.replayer, self.earlier = Replayer(self.rules, ["cpu"]), Replayer(self.rules, ["cpu"])
        self.replayer.load(self.folder, model.hash)
        self.level = Level(random.Random(0))

    def sampling(self, worker, index):
        return Sampling(
            prompt_tokens=self.prompts[index % len(self.prompts)],
            stop_tokens=self.rules.model.stop_tokens,
            seed=hash_bytes(f"{self.options.name} {worker} {index}".encode()),
            **self.rules.model_dump(include={"group_size", "temperature", "max_tokens"}),
        )

    def make_worker(self, name):
        """A function from samplings to groups."""
        if name in HONEST:
            return lambda batch: generate(self.honest.variant(HONEST[name]), batch)
        if name == "stale-policy":  # with a GPU's noise to hide in
            stale = Policy(self.options.previous, dtype=torch.bfloat16)
            return lambda batch: generate(stale, batch)
        cheat = Cheat("edit-answer" if name.startswith("one-") else name.removesuffix("-4-of-5"), self.honest)
        cheat.load(self.folder)
        if name == "replay":
            cheat.generate([self.sampling(name, -1)])
        turns = count(1)

        def mostly_cheat(batch):
            clean = [next(turns) % 5 == 0 for _ in batch]
            made = {False: iter(cheat.generate([s for s, own in zip(batch, clean, strict=True) if not own]))}
            made[True] = iter(generate(self.honest, [s for s, own in zip(batch, clean, strict=True) if own]))
            return [next(made[own]) for own in clean]

        def edit_once(sampling, group):
            tokens, chance = list(group[0].tokens), random.Random(sampling.seed)
            tokens[(len(tokens) - 1) // 2] = chance.randrange(self.honest.vocabulary_size)
            first = cheat.edit_answer(group[0].tokens, sampling) if name == "one-edit" else tokens
            return prove(self.honest, sampling.prompt_tokens, [first]) + group[1:]

        if name.startswith("one-"):
            return lambda batch: map(edit_once, batch, generate(self.honest, batch))
        return mostly_cheat if name.endswith("-4-of-5") else cheat.generate

    def judge(self, sampling, group, bias, chance):
        named = {"submission_hash": sampling.seed}
        try:
            completions = decode_payload(encode_payload(group), sampling, self.rules.model)
        except InvalidSubmission as invalid:
            return Verdict(**named, outcome=Outcome.REJECT, reason=invalid.reason)
        found = self.replayer.examine(sampling, completions, level=self.level, closely=bias.wants_control(self.rules))
        previous, accepted = self.options.previous, found.judgement.outcome is Outcome.ACCEPT
        if previous and accepted and bias.wants_stale_test(chance.random()):
            self.earlier.load(previous, hash_bytes(b"previous"))
            named["staleness"] = self.earlier.compare(found.group)
        return Verdict(**named, statistics=found.statistics, rounding=found.rounding, **found.judgement._asdict())

    def run(self, name):
        worker, bias, chance = self.make_worker(name), Bias(), random.Random(name)
        size = max(1, 96 // self.rules.group_size)
        for start in range(0, self.options.groups, size):
            batch = [self.sampling(name, index) for index in range(start, min(start + size, self.options.groups))]
            for sampling, group in zip(batch, worker(batch), strict=True):
                verdict = self.judge(sampling, group, bias, chance)
                bias = bias if verdict.outcome is Outcome.FRAUD else bias.add_verdict(verdict, self.rules)
                row = {"run": self.options.name, "worker": name, "verdict": verdict.model_dump(mode="json")}
                row |= {"tokens": sum(len(each.tokens) for each in group), "bias": bias.model_dump()}
                yield row | {"cut_off": bool(cause := bias.cause(self.rules))}
                bias = Bias() if cause else bias


def report(run, name, rows):
    """Prints the worker's line, and says whether it meets its target."""
    outcomes = Counter(row["verdict"]["outcome"] for row in rows)
    limit, unit = STEADY.get(name, (0, "groups"))
    stretches = [0]
    for row in rows:
        stretches[-1] += row["tokens"] if unit == "tokens" else 1
        stretches += [0] * row["cut_off"]
    if name in HONEST:
        held = not outcomes["fraud"] and len(stretches) == 1
    else:
        held = len(stretches) > 1 and max(stretches) <= limit if limit else not outcomes["accept"]
    cells = [run, name, len(rows), sum(row["tokens"] for row in rows), *(outcomes[outcome] for outcome in Outcome)]
    cells += [sum(row["verdict"].get("rounding", {}).get("measured", False) for row in rows)]
    cells += [f"{', '.join(map(str, stretches[:-1]))} {unit}" if stretches[:-1] else "never"]
    print(f"| {' | '.join(map(str, cells))} |{'' if held else ' MISSED'}", flush=True)
    return held


def main():
    options = parse_options()
    configure_logs()
    with tempfile.TemporaryDirectory() as scratch, (options.log or Path(scratch) / "log").open("a+") as log:
        trial = options.workers and Trial(options)
        for row in (row for name in options.workers for row in trial.run(name)):
            print(json.dumps(row), file=log, flush=True)
        log.seek(0)
        results = defaultdict(list)
        for row in map(json.loads, log):
            results[row["run"], row["worker"]].append(row)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    held = [report(*key, rows) for key, rows in results.items()]
    honest = [row["verdict"]["outcome"] for (_, name), rows in results.items() if name == "honest-bf16" for row in rows]
    print(f"Honest bf16: {honest.count('fraud')} fraud and {honest.count('reject')} rejected in {len(honest)} groups.")
    sys.exit(not all(held) or honest.count("reject") > 0.003 * len(honest))


if __name__ == "__main__":
    main()
