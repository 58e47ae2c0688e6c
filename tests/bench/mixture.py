"""How honest bf16 workers and cheaters fare on a real mixture of experts, and what its routes cost.

    python -m tests.bench.mixture --dataset FILE --dir FOLDER

Each group is saved in the folder as it is made and measured, so the same command resumes. The table judges the saved
statistics by today's limits. Only one copy of the model is in memory at a time.
"""

import argparse
import gc
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import torch

from prime_common.environments import Prompter, read_problems
from prime_common.policy import Policy, generate, read_weights
from prime_common.policy.loading.base_model import read_stop_tokens, write_base_model
from prime_common.policy.loading.folder import read_config
from prime_common.policy.mixture.shape import read_mixture
from prime_common.protocol.base import Document
from prime_common.protocol.group import ChatMessage, Completion, Sampling
from prime_common.protocol.judging import judge
from prime_common.protocol.limits import Statistics
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import SHIPPED_LIMITS, Rounding, reject_limits
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.signing import hash_bytes
from prime_common.replayer import Replayer
from prime_common.runtime.files import write_atomically
from prime_common.runtime.logs import configure_logs
from prime_devnet.cheaters.cheat import Cheat
from prime_devnet.cheaters.routes import FewerExperts, OtherExperts, forge_routes
from prime_devnet.cheaters.weights import to_int4

# Limits may be chosen on `tuning` alone. The last row is `honest` again, with its routes left out.
GROUPS = {"tuning": 8, "honest": 40, "int4": 10, "prefill": 10, "forge-routes": 10}
WITHOUT = "honest-without-routes"
BATCH_GROUPS = 24


class Work(Document):
    completions: tuple[Completion, ...]


class Measured(Document):
    statistics: Statistics
    rounding: Rounding
    payload_bytes: int
    coding_seconds: float  # of CPU time, as is the next
    replay_seconds: float  # with the control


class Trial:
    def __init__(self, options):
        self.dir, self.folder = options.dir, options.dir / "model"
        if not self.folder.exists():
            write_base_model(options.model, self.folder)
        config, stops = read_config(self.folder), read_stop_tokens(self.folder)
        self.experts = read_mixture(config).facts
        sizes = {"parameters": 0, "vocabulary_size": config["vocab_size"], "hidden_size": config["hidden_size"]}
        shape = {name: getattr(options, name) for name in ("group_size", "temperature", "max_tokens")}
        self.rules = Rules(
            model=ModelFacts(name="", hash=hash_bytes(b""), stop_tokens=stops, experts=self.experts, **sizes),
            publisher="0x" + "00" * 20,
            limits=SHIPPED_LIMITS,
            engines=("torch",),
            device_classes=("cpu",),
            **shape,
            **dict.fromkeys(("max_prompt_tokens", "max_lag", "length_penalty", "price_per_token", "slash_bps"), 1),
        )
        # Without a system message of ours, a template may add a long one.
        system, prompter = ChatMessage(role="system", content="Be brief."), Prompter(self.folder)
        problems = (
            it.model_copy(update={"messages": (system, it.messages[-1])}) for it in read_problems(options.dataset)
        )
        prompts = iter(sorted({prompter.encode(each) for each in problems}, key=lambda each: (len(each), each)))
        self.samplings = {
            f"{worker}.{index}": Sampling(
                prompt_tokens=next(prompts), stop_tokens=stops, seed=hash_bytes(f"{worker} {index}".encode()), **shape
            )
            for worker, count in GROUPS.items()
            for index in range(count)
        }

    def names(self, *workers):
        return [name for worker in workers for name in self.samplings if name.startswith(f"{worker}.")]

    def read(self, name, kind):
        return kind.decode((self.dir / f"{name}.json").read_bytes())

    def has(self, name):
        return (self.dir / f"{name}.json").exists()

    def save(self, name, document):
        write_atomically(self.dir / f"{name}.json", document.encode())

    def sample(self, policy, names, suffix="work"):
        names = [name for name in names if not self.has(f"{name}.{suffix}")]
        for start in range(0, len(names), BATCH_GROUPS):
            batch = names[start : start + BATCH_GROUPS]
            for name, group in zip(batch, generate(policy, [self.samplings[name] for name in batch]), strict=True):
                self.save(f"{name}.{suffix}", Work(completions=tuple(group)))

    def generate(self):
        if all(self.has(f"{name}.work") for name in self.samplings):
            return
        policy, forged = Policy(self.folder, dtype=torch.float32), self.names("forge-routes")
        self.sample(policy.variant(torch.bfloat16), self.names("tuning", "honest"))
        self.sample(forge_routes(policy, OtherExperts), forged[::2])
        self.sample(forge_routes(policy, FewerExperts), forged[1::2])
        policy.load_weights(to_int4(read_weights(self.folder)))
        self.sample(policy, self.names("int4"))
        self.sample(policy, self.names("prefill"), "draft")
        policy.reload(self.folder)
        for name in self.names("prefill"):
            decoded = [each.tokens for each in self.read(f"{name}.draft", Work).completions]
            group = Cheat("prefill", policy).disguise(self.samplings[name], decoded)
            self.save(f"{name}.work", Work(completions=tuple(group)))

    def measure(self):
        todo = [(name, name, self.experts) for name in self.samplings]
        todo += [(name.replace("honest", WITHOUT), name, None) for name in self.names("honest")]
        replayer = Replayer(self.rules, ["cpu"])
        for name, source, experts in (each for each in todo if not self.has(each[0])):
            replayer.load(self.folder, self.rules.model.hash)
            sampling, group = self.samplings[source], self.read(f"{source}.work", Work).completions
            group = group if experts else [each.model_copy(update={"routes": None}) for each in group]
            model, start = self.rules.model.model_copy(update={"experts": experts}), time.process_time()
            completions = decode_payload(payload := encode_payload(group, experts), sampling, model)
            decoded = time.process_time()
            found = replayer.examine(sampling, completions)
            times = {"coding_seconds": decoded - start, "replay_seconds": time.process_time() - decoded}
            figures = {"statistics": found.statistics, "rounding": found.rounding, "payload_bytes": len(payload)}
            self.save(name, Measured(**figures, **times))

    def report(self, worker):
        """Prints the worker's line, and says whether it meets its target."""
        names = [f"{worker}.{index}" for index in range(GROUPS.get(worker, GROUPS["honest"]))]
        if not (rows := [self.read(name, Measured) for name in names if self.has(name)]):
            return False
        verdicts = [judge(row.statistics, self.rules, row.rounding) for row in rows]
        outcomes, reasons = Counter(each.outcome for each in verdicts), Counter(each.reason for each in verdicts)
        cells = [worker, len(rows), sum(row.statistics.tokens for row in rows), *map(outcomes.__getitem__, Outcome)]
        cells += [", ".join(f"{count} {reason}" for reason, count in reasons.items() if reason)]
        shares = [route_shares(row) for row in rows if row.statistics.routes]
        cells += [f"{min(each):.2f} to {max(each):.2f}" for each in zip(*shares, strict=True)] or ["", ""]
        cells += [f"{fmean(row.statistics.mantissa_error_mean for row in rows):.2f}"]
        cells += [f"{fmean(getattr(row, name) for row in rows):.4g}" for name in list(Measured.model_fields)[2:]]
        wanted = len(names) if worker in ("tuning", "honest") else 0
        held = len(rows) == len(names) and (worker == WITHOUT or outcomes[Outcome.ACCEPT] == wanted)
        print(f"| {' | '.join(map(str, cells))} |{'' if held else ' MISSED'}")
        return held


def route_shares(row):
    """Of the limits on the largest gap and on the sum."""
    limits, routes = reject_limits(SHIPPED_LIMITS.ratios, row.rounding), row.statistics.routes
    return routes.gap_max / limits.route_gap_max, routes.gap_sum / limits.route_gap_sum.at(routes.positions)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dataset", required=True, help="each group takes one of its shortest prompts")
    parser.add_argument("--dir", type=Path, required=True, help="use a new one for other settings")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--group-size", type=int, default=2)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--table", action="store_true", help="only judge what is measured already")
    options = parser.parse_args()
    configure_logs()
    trial = Trial(options)
    if not options.table:
        trial.generate()
        gc.collect()
        trial.measure()
    print(
        "| Worker | Groups | Tokens | Accept | Reject | Fraud | Reasons | Largest expert gap / limit | Sum / limit |",
        end="",
    )
    print(" Mantissa error | Payload, bytes | Encode and decode, s | Replay and control, s |")
    held = [trial.report(worker) for worker in (*GROUPS, WITHOUT)]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
