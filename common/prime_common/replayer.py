"""Judges groups against a policy version in memory: for a validator, an auditor or an accused worker."""

import random
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from prime_common.errors import PrimeError
from prime_common.levels import Level
from prime_common.policy import Policy
from prime_common.policy.verifying.control import measure_roundings, measure_staleness
from prime_common.policy.verifying.replaying import GroupReplay, TurnWork, check_proofs, replay_turns
from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.judging import Judgement, is_typical, judge, summarise
from prime_common.protocol.limits import Staleness, Statistics
from prime_common.protocol.reasons import InvalidSubmission, Outcome, Reason
from prime_common.protocol.relative import Rounding
from prime_common.protocol.rules import Rules
from prime_common.shardcast import Follower
from prime_common.shardcast.fetching.update import Update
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
        chosen = {index: completions[index] for index in (range(len(completions)) if only is None else only)}
        return self._examine([(sampling, chosen)], level, closely)[0]

    def examine_turns(
        self,
        turns: Sequence[tuple[Sampling, Sequence[Completion]]],
        *,
        level: Level | None = None,
        closely: bool = False,
    ) -> list[Examination]:
        """What `examine` gives for each turn of a group of episodes, from one prefill, and one more for any controls.

        Each turn is held to its own sampling. That its prefixes follow from the turn before is the caller's to check.
        """
        return self._examine([(sampling, dict(enumerate(own))) for sampling, own in turns], level, closely)

    def _examine(self, turns: Sequence[TurnWork], level: Level | None, closely: bool) -> list[Examination]:
        assert self._policy
        policy, fixed = self._policy, self._rules.calibration
        # Routes that were packed in another shape would come out as other experts, and honest work would look false.
        if self._rules.model.experts != policy.experts:
            raise PrimeError("The run's rules do not describe this model's experts. Its operator must open a new run.")
        for number, (_, completions) in enumerate(turns, 1):
            try:
                for completion in completions.values():
                    check_proofs(completion, policy.hidden_size)
            except ProofError as error:
                which = f"turn {number}: " if len(turns) > 1 else ""
                raise InvalidSubmission(Reason.PROOF_MODULUS, f"{which}{error}") from None
        if not fixed or fixed.replay_dtype == "float32" or policy.device_class == "cpu":
            return self._replay(policy, turns, level, closely)
        found = self._replay(policy.variant(torch.bfloat16), turns, level, closely)
        # A control cannot show the rounding of a replay that is in bf16 itself, so only an exact one convicts.
        if accused := [place for place, each in enumerate(found) if each.judgement.outcome is Outcome.FRAUD]:
            again = self._replay(policy, [turns[place] for place in accused], level, closely)
            for place, examination in zip(accused, again, strict=True):
                found[place] = examination
        return found

    def _replay(
        self, policy: Policy, turns: Sequence[TurnWork], level: Level | None, closely: bool
    ) -> list[Examination]:
        assert self._loaded
        rules, groups = self._rules, replay_turns(policy, turns, keep_states=True)
        figures = [
            summarise(max(map(len, group.sampling.contexts())), group.replays, group.route_gaps) for group in groups
        ]

        def controls(places: Sequence[int], attention: str = "eager") -> dict[int, Rounding]:
            measured = measure_roundings(policy, [groups[place] for place in places], attention) if places else []
            return dict(zip(places, measured, strict=True))

        # One draw for all turns, since the last one's control computes the others' tokens anyway.
        due = level is None or level.is_due(self._loaded)
        estimates = map(level.estimate, figures) if rules.limits and level and not (due or closely) else ()
        typical = {place: each for place, each in enumerate(estimates) if is_typical(figures[place], rules, each)}
        others = [place for place in range(len(groups)) if place not in typical]
        roundings = controls(others) if rules.limits else {}
        judgements = {place: judge(figures[place], rules, roundings.get(place)) for place in others}
        # Weights can be made to suit one kernel's rounding, so fraud must stand against both.
        accused = [place for place in others if judgements[place].outcome is Outcome.FRAUD]
        first = roundings or controls(accused)
        for place, second in controls(accused, "sdpa").items():
            both = first[place].model_dump().items()
            roundings[place] = Rounding(**{name: max(value, getattr(second, name)) for name, value in both})
            judgements[place] = judge(figures[place], rules, roundings[place])
        for place, rounding in roundings.items():
            if level and due and judgements[place].outcome is Outcome.ACCEPT:
                level.add(self._loaded, figures[place], rounding)
        shown = typical | roundings if rules.limits else {}
        return [
            Examination(judgements.get(place, Judgement(Outcome.ACCEPT)), figures[place], shown.get(place), group)
            for place, group in enumerate(groups)
        ]

    def compare(self, group: GroupReplay, seed: str | None = None) -> Staleness | None:
        """Whether an examined group fits the version now in memory: the one before its lease's.

        `seed` chooses the completions. Validators share one that the node cannot foresee, so their figures agree.
        """
        assert self._policy
        places = random.Random(seed).sample(range(len(group.states)), len(group.states))
        proofs = accumulate(len(group.replays[place].proofs) for place in places)
        enough = 1 + sum(count < _STALE_TEST_PROOFS for count in proofs)
        return measure_staleness(self._policy, group.part(places[:enough]))
