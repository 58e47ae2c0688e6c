"""Judges groups against a policy version in memory: for a validator, an auditor or an accused worker."""

import random
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from prime_common.levels import Level
from prime_common.policy import Policy
from prime_common.policy.control import measure_rounding, measure_staleness
from prime_common.policy.replaying import GroupReplay, replay_group
from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.judging import Judgement, is_typical, judge, summarise
from prime_common.protocol.limits import Staleness, Statistics
from prime_common.protocol.reasons import InvalidSubmission, Outcome, Reason
from prime_common.protocol.relative import Rounding
from prime_common.protocol.rules import Rules
from prime_common.shardcast import Follower
from prime_common.shardcast.update import Update
from prime_common.toploc import ProofError

_STALE_TEST_PROOFS = 8  # more add little, as a group's completions share their prompt's rounding


class Examination(NamedTuple):
    judgement: Judgement
    statistics: Statistics
    rounding: Rounding | None  # only under relative limits
    group: GroupReplay

    @property
    def logprobs(self) -> list[float]:
        return [logprob for completion in self.group.replays for logprob in completion.logprobs]


class Replayer:
    def __init__(self, rules: Rules, devices: Sequence[str]) -> None:
        self._rules = rules
        self._devices = devices
        self._policy: Policy | None = None
        self._loaded: Hash | None = None

    def load(self, folder: Path, policy_hash: Hash) -> None:
        """Call it before each `examine`. It costs nothing if that version is in memory."""
        if policy_hash == self._loaded:
            return
        self._loaded = None
        if self._policy is None:
            self._policy = Policy(folder, self._devices, torch.float32)
        else:
            self._policy.reload(folder)
        self._loaded = policy_hash

    def follow(self, weights: Follower, version: int, policy_hash: Hash) -> None:
        """Like `load`, by patching the weights in memory where that is possible."""
        if policy_hash == self._loaded:
            return
        weights.prefetch(version, policy_hash)
        if not (self._loaded and weights.patch(self._patch, self._loaded, version, policy_hash)):
            with weights.using(version, policy_hash) as folder:
                self.load(folder, policy_hash)
                self._loaded = None  # until the folder has been checked again
            self._loaded = policy_hash

    def _patch(self, update: Update) -> None:
        assert self._policy
        self._loaded = None
        self._policy.patch(update)
        self._loaded = update.content_hash

    def examine(
        self,
        sampling: Sampling,
        completions: Sequence[Completion],
        *,
        only: Iterable[int] | None = None,
        level: Level | None = None,
        closely: bool = False,
    ) -> Examination:
        """Raises InvalidSubmission for a malformed proof, and PrimeError for this machine's own fault.

        `only` names the completions to replay. With a `level` for the group's task, a typical group is accepted
        without a control of its own, unless it is to be examined `closely`.
        """
        assert self._policy
        policy, fixed = self._policy, self._rules.calibration
        chosen = {index: completions[index] for index in (range(len(completions)) if only is None else only)}
        if fixed and fixed.replay_dtype != "float32" and policy.device_class != "cpu":
            # A control cannot show the rounding of a replay that is in bf16 itself, so only an exact one convicts.
            found = self._examine(policy.variant(torch.bfloat16), sampling, chosen, level, closely)
            if found.judgement.outcome is not Outcome.FRAUD:
                return found
        return self._examine(policy, sampling, chosen, level, closely)

    def _examine(
        self, policy: Policy, sampling: Sampling, chosen: dict[int, Completion], level: Level | None, closely: bool
    ) -> Examination:
        assert self._loaded
        rules = self._rules
        try:
            group = replay_group(policy, sampling, chosen, keep_states=True)
        except ProofError as error:
            raise InvalidSubmission(Reason.PROOF_MODULUS, str(error)) from None
        statistics = summarise(len(sampling.prompt_tokens), group.replays)
        due = level is None or level.is_due(self._loaded)
        estimate = level.estimate(statistics) if rules.limits and level and not (due or closely) else None
        if estimate and is_typical(statistics, rules, estimate):
            return Examination(Judgement(Outcome.ACCEPT), statistics, estimate, group)
        rounding = measure_rounding(policy, group) if rules.limits else None
        judgement = judge(statistics, rules, rounding)
        if judgement.outcome is Outcome.FRAUD:
            # Weights can be made to suit one kernel's rounding, so fraud must stand against both.
            controls = rounding or measure_rounding(policy, group), measure_rounding(policy, group, "sdpa")
            rounding = Rounding(**{name: max(value, getattr(controls[1], name)) for name, value in controls[0]})
            judgement = judge(statistics, rules, rounding)
        if level and rounding and due and judgement.outcome is Outcome.ACCEPT:
            level.add(self._loaded, statistics, rounding)
        return Examination(judgement, statistics, rounding if rules.limits else None, group)

    def compare(self, group: GroupReplay, seed: str | None = None) -> Staleness | None:
        """Whether an examined group fits the version now in memory: the one before its lease's.

        `seed` chooses the completions. Validators share one that the node cannot foresee, so their figures agree.
        """
        assert self._policy
        places = random.Random(seed).sample(range(len(group.states)), len(group.states))
        proofs = accumulate(len(group.replays[place].proofs) for place in places)
        enough = 1 + sum(count < _STALE_TEST_PROOFS for count in proofs)
        return measure_staleness(self._policy, group.part(places[:enough]))
