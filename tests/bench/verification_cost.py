"""Verification's CPU time over generation's, for groups of 16 x 256 tokens: replayed whole, and spot-checked.

A worker's engine generates its default batch, and a validator's `Checker` answers jobs of those groups. Controls and
tests for staleness are rare, so a short run would catch too few or too many. Each is timed as the extra cost of a job
that has it, and counted at its long-run share.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file

from prime_common.engines.torch_engine import TorchEngine
from prime_common.environments import Grader, Prompter
from prime_common.environments.interface import MATHS, make_environment
from prime_common.levels import CONTROL_SHARE
from prime_common.protocol.bias import _TEST_SHARE
from prime_common.protocol.group import ChatMessage, PolicyVersion, Problem, Sampling
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Check
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.rules import ModelFacts
from prime_common.protocol.spot_checks import SpotCheck
from prime_common.protocol.work import Assignment, sign_assignment, sign_receipt, sign_submission
from prime_common.replayer import Replayer
from prime_common.shardcast import content_hash
from prime_orchestrator.settings import OrchestratorSettings
from prime_validator.daemon import _CHECKS_PER_JOB
from prime_validator.evidence.bundles import EvidenceStore
from prime_validator.verdicts import Checker
from tests.support.calibration import relative_terms
from tests.support.chain import make_rules, new_key
from tests.support.models import default_model
from tests.support.shardcast import Folders

GROUP_SIZE, TOKENS, TEMPERATURE = 16, 256, 0.8
QUESTIONS = {
    "A train covers 180 km in 2 hours, then 240 km in 3 hours. What is its mean speed in km/h?": "84",
    "A shop sells pens at 3 for 2 dollars. How many dollars do 27 pens cost?": "18",
}


class Bench:
    def __init__(self, scratch):
        self.folder, self.engine = default_model(), TorchEngine()
        self.engine.load(self.folder)
        self.before = step_back(self.folder, scratch / "before")
        self.previous, self.policy_hash = PolicyVersion(version=0, hash=content_hash(self.before)), "0x" + "01" * 32
        self.orchestrator, self.node, self.clock = new_key(), new_key(), count(1)
        sizes = {name: getattr(self.engine.policy, name) for name in ("vocabulary_size", "hidden_size")}
        # No stop token, so that every completion has its full length.
        model = ModelFacts(name="bench", hash=self.previous.hash, parameters=1, stop_tokens=(), **sizes)
        shape = {"group_size": GROUP_SIZE, "max_tokens": TOKENS, "temperature": TEMPERATURE, "max_prompt_tokens": 128}
        rules = make_rules(**relative_terms(model=model, **shape))
        self.terms = Terms(
            chain_id=1, staking=self.node.address, pool_id=1, orchestrator=self.orchestrator.address, rules=rules
        )
        parts = Replayer(rules, ["cpu"]), Grader(), EvidenceStore(scratch / "evidence")
        weights = Folders(lambda version, _: (self.before, self.folder)[version])
        self.checker = Checker(new_key(), self.terms, weights, *parts)

    def generate(self):
        """One batch, from leases to signed submissions. Gives CPU-seconds a group."""
        problems = [make_problem(*each) for each in QUESTIONS.items()]
        assert len(problems) * GROUP_SIZE == self.engine.batch_rows
        leases = [self._lease(problem, seed) for seed, problem in enumerate(problems)]
        start = time.process_time()
        groups = self.engine.generate([lease.assignment.sampling for lease in leases])
        submissions = [
            sign_submission(self.node, self.terms.domain, lease, encode_payload(group))
            for lease, group in zip(leases, groups, strict=True)
        ]
        self.work = list(zip(submissions, problems, strict=True))
        return (time.process_time() - start) / len(groups)

    def _lease(self, problem, seed):
        shape = {"group_size": GROUP_SIZE, "temperature": TEMPERATURE, "max_tokens": TOKENS, "stop_tokens": ()}
        sampling = Sampling(prompt_tokens=Prompter(self.folder).encode(problem), seed=f"0x{seed:064x}", **shape)
        policy = {"run_hash": self.terms.rules.hash(), "policy_version": 1, "policy_hash": self.policy_hash}
        assignment = Assignment(
            pool_id=1, node=self.node.address, sampling=sampling, issued_at=0, deadline=10**6, **policy
        )
        return sign_assignment(self.orchestrator, self.terms.domain, assignment)

    def verify(self, size, **options):
        """One job, each check with a receipt and so a draw of its own. Gives CPU-seconds a group, and its verdicts."""
        checks = []
        for _ in range(size):
            submission, problem = self.work[(now := next(self.clock)) % len(self.work)]
            receipt = sign_receipt(self.orchestrator, self.terms.domain, submission.hash(self.terms.domain), now)
            checks.append(Check(submission=submission, receipt=receipt, problem=problem, **options))
        start = time.process_time()
        verdicts = [report.verdict.verdict for _, report in self.checker.check_job(checks)]
        self.checker.replayer.load(self.folder, self.policy_hash)  # a test for staleness pays for the way back
        seconds = time.process_time() - start
        assert all(verdict.outcome is Outcome.ACCEPT for verdict in verdicts)
        assert all(bool(verdict.staleness) == ("previous" in options) for verdict in verdicts)
        return seconds / size, verdicts


class NeverDue(random.Random):
    def random(self):
        return 1


def make_problem(question, answer):
    info = make_environment(MATHS).normalize({"ground_truth": answer})
    return Problem(
        id=answer, messages=(ChatMessage(role="user", content=question),), task_type=MATHS, verification_info=info
    )


def step_back(folder, target):
    """A stand-in for the version before. The test's cost does not depend on how the weights differ."""
    weights = load_file(shutil.copytree(folder, target) / "model.safetensors")
    weights = {name: weight * (1.01 if "down_proj" in name else 1) for name, weight in weights.items()}
    save_file({name: weight.clone() for name, weight in weights.items()}, target / "model.safetensors")
    return target


def measure(bench, rounds):
    """CPU-seconds a group, by kind of job. The kinds take turns, so that a busy spell slows them alike."""
    spot = SpotCheck(completions=OrchestratorSettings().spot_check_completions(GROUP_SIZE), any_rewards=True)
    seconds = defaultdict(list)
    seconds["generation"].append(bench.generate())
    bench.verify(_CHECKS_PER_JOB, spot=spot)  # loads the model, and runs the first controls, which set the level
    levels = bench.checker._levels
    levels[MATHS, True].chance = NeverDue()
    # A whole group's level would take minutes to set. A sample's is tighter, and honest fp32 work is far inside both.
    levels[MATHS, False] = levels[MATHS, True]
    for _ in range(rounds):
        jobs = {
            "sample": (_CHECKS_PER_JOB, {"spot": spot}),
            "sample with a control": (2, {"spot": spot, "closely": True}),
            "sample with a test": (_CHECKS_PER_JOB, {"spot": spot, "previous": bench.previous}),
            "whole": (1, {}),
            "whole with a control": (1, {"closely": True}),
        }
        for kind, (size, options) in jobs.items():
            each, verdicts = bench.verify(size, **options)
            assert all(verdict.rounding.measured == ("closely" in options) for verdict in verdicts)
            assert all(bool(verdict.sample) == ("spot" in options) for verdict in verdicts)
            seconds[kind].append(each)
        seconds["generation"].append(bench.generate())
    return seconds


def report(times):
    for kind, each in times.items():
        print(f"{kind}: {fmean(each):.3f} s a group ({min(each):.3f} to {max(each):.3f})")
    seconds = {kind: fmean(each) for kind, each in times.items()}
    # The test takes one completion of this length, whether or not the group was replayed whole.
    tests = _TEST_SHARE * (seconds["sample with a test"] - seconds["sample"])
    for kind in ("whole", "sample"):
        controls = CONTROL_SHARE * (seconds[f"{kind} with a control"] - seconds[kind])
        shares = [part / seconds["generation"] for part in (seconds[kind], controls, tests)]
        print(
            "{} / generation: {:.2%} (checks {:.2%}, controls {:.2%}, tests {:.2%})".format(kind, sum(shares), *shares)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        with bench.checker.grader:
            report(measure(bench, rounds))
