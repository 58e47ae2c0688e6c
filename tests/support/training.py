"""A prepared run of the tiny model, and a stand-in for the rest of the network that samples and grades for real."""

import threading
from contextlib import closing
from importlib.resources import files
from statistics import fmean

import tomli_w
import torch

from prime_common.environments import Dataset, Grader, Prompter, penalize_lengths
from prime_common.policy import Policy, generate, replay
from prime_common.protocol.group import Sampling
from prime_common.protocol.messages import (
    Announced,
    AnnouncePolicy,
    Batch,
    Done,
    ReportEvaluation,
    RequestRollouts,
    RolloutPage,
    TrainingGroup,
)
from prime_common.protocol.payload import pack_logprobs
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.runtime.config import read_toml
from prime_common.shardcast import content_hash
from prime_trainer.cli.options import read_job
from prime_trainer.daemon import Trainer
from prime_trainer.learning.ranks import Ranks
from prime_trainer.origin import Origin
from prime_trainer.preparing import prepare_run
from prime_trainer.records.metrics import MetricsLog
from prime_trainer.supply.pool import PoolSupply
from prime_trainer.supply.publisher import Leader
from tests.support.calibration import make_calibration

DEVNET = files("prime_devnet")
PUBLISHER = Key(bytes([7]) * 32)
ALONE = Ranks(torch.device("cpu"))


def write_config(folder, model, preset="tiny", **sections):
    """The devnet's settings with these changes, a calibration and the publisher's wallet."""
    folder.mkdir(parents=True, exist_ok=True)
    content = read_toml(DEVNET / "configs" / f"{preset}.toml")
    content["run"] |= {"model": str(model), "calibration": "calibration.json"}
    content["data"]["sources"] = [str(DEVNET / "configs" / source) for source in content["data"]["sources"]]
    for name, changes in sections.items():
        content[name] |= changes
    (folder / "calibration.json").write_bytes(make_calibration(content_hash(model)).encode())
    (folder / "wallet").write_text(PUBLISHER.secret.hex())
    (folder / "run.toml").write_text(tomli_w.dumps(content))
    return folder / "run.toml"


def prepare_job(config):
    prepare_run(job := read_job(config), PUBLISHER)
    return job


def train(job, swarm, stop=None, key=PUBLISHER):
    stop = stop or threading.Event()
    with closing(MetricsLog(job.run.dir)) as metrics:
        return Trainer(job, ALONE, PoolSupply(job, ALONE, Leader(key, swarm), stop), metrics, stop).run()


def zero_some(path):
    """Zeroes 16 KiB in the middle of a file, or half of a small one."""
    content = bytearray(path.read_bytes())
    start, count = len(content) // 2, min(2**14, len(content) // 2)
    content[start : start + count] = bytes(count)
    path.write_bytes(content)


class Swarm:
    """Answers a trainer with groups from the version `lag` steps back, fetched from the store and filtered online."""

    def __init__(self, job, lag=0, batches=None, hook=lambda request: None):
        self.job, self.lag, self.hook = job, lag, hook
        self.batches = dict(batches or {})
        self.policies, self.evaluations, self.asked = {}, {}, []
        self.checkpoint_step = 0
        self.runs_ahead = (
            False  # gives a batch while the last version is on its way, which a test's hook would race with
        )
        self._dataset = Dataset(job.data, job.run.seed)
        self._prompter = Prompter(job.run.base_model_path, job.data.budget_prompt)
        self._draws = 0

    def call_until(self, request, stop):
        return None if stop.is_set() else self.handle(None, request)

    def handle(self, _, request):
        if (reply := self.hook(request)) is not None:
            return reply
        if isinstance(request, AnnouncePolicy):
            assert self.policies.setdefault(request.policy.version, request.policy) == request.policy
            self.checkpoint_step = max(self.checkpoint_step, request.checkpoint_step)
            return Announced()
        if isinstance(request, ReportEvaluation):
            self.evaluations[request.stage] = request
            return Done()
        if isinstance(request, RequestRollouts):
            return RolloutPage()
        assert request.step > self.checkpoint_step, "this batch was given up"
        if not self.runs_ahead and max(self.policies) < request.step - 1:
            return Batch()
        self.asked.append(request.step)
        if request.step not in self.batches:
            self.batches[request.step] = self.sample(max(0, request.step - 1 - self.lag))
        return self.batches[request.step]

    def policy(self, version):
        folder = self.job.run.dir / "fetched"
        Origin(self.job.run).export(version, folder, replace=True)
        return Policy(folder)

    def sample(self, version):
        policy, wanted = self.policy(version), self.job.run.groups_per_step
        groups, seen = [], []
        while len(groups) < wanted:
            if len(seen) > 20 * wanted:
                return Batch(stop_reason="Too few groups have mixed rewards.")
            drawn = self._draw_groups(policy, version, wanted - len(groups))
            seen += [fmean(group.task_rewards) for group in drawn]
            groups += [group for group in drawn if len(set(group.task_rewards)) > 1]
        return Batch(groups=tuple(groups), task_reward=fmean(seen))

    def _draw_groups(self, policy, version, count):
        rules, numbers = self.job.rules, range(self._draws, self._draws + count)
        self._draws += count
        draws = [self._dataset.draw(number) for number in numbers]
        samplings = [
            Sampling(
                prompt_tokens=self._prompter.encode(*draw),
                stop_tokens=rules.model.stop_tokens,
                seed=hash_bytes(f"{self.job.run.seed}/{number}".encode()),
                **rules.model_dump(include={"group_size", "temperature", "max_tokens"}),
            )
            for number, draw in zip(numbers, draws, strict=True)
        ]
        results = zip(draws, samplings, generate(policy, samplings), strict=True)
        return [self._grade(policy, version, *result) for result in results]

    def _grade(self, policy, version, draw, sampling, completions):
        tokens = tuple(completion.tokens for completion in completions)
        with Grader() as grader:
            rewards = grader.score(draw.problem, self._prompter.replies(sampling, tokens), tokens).rewards
        # A group whose rewards are all equal is dropped, so its replay would be wasted.
        group = replay(policy, sampling, completions) if len(set(rewards)) > 1 else ()
        logprobs = [value for replayed in group for value in replayed.logprobs]
        return TrainingGroup(
            submission_hash=sampling.seed,
            policy_version=version,
            prompt_tokens=sampling.prompt_tokens,
            completions=tokens,
            logprobs=pack_logprobs(logprobs),
            task_rewards=rewards,
            rewards=penalize_lengths(rewards, tokens, draw.target_tokens, self.job.rules.length_penalty),
            target_tokens=draw.target_tokens,
        )
