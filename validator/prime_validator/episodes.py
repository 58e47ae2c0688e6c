"""The rewards of a group of episodes. Nothing here can change a turn's outcome or its pay."""

import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from prime_common.environments.episodes.opening import EnvironmentCode, open_environment
from prime_common.environments.episodes.play import NotReplayed, OutOfTime, Play
from prime_common.environments.interface import GraderFault, RewardError, Scores
from prime_common.errors import PrimeError
from prime_common.protocol.group import Completion
from prime_common.protocol.messages import Check
from prime_common.protocol.record import find_record_fault
from prime_common.protocol.rules import Rules


class RecordFault(Exception):
    """The orchestrator's record cannot be graded. The message holds nothing from a problem, so workers may see it."""


class EpisodeGrader:
    def __init__(self, rules: Rules, code: EnvironmentCode, model_folder: Path) -> None:
        assert rules.episodes
        self._rules, self._environment, self._closed = rules, None, threading.Event()
        self._has_sidecars = bool(code.sidecars)
        if rules.episodes.replayed:
            self._environment = open_environment(code, rules.episodes, model_folder, rules.model.stop_tokens)

    def close(self) -> None:
        """It also ends a `score` that is under way."""
        self._closed.set()
        if self._environment:
            self._environment.close()

    def score(self, check: Check, completions: Sequence[Completion], received: float) -> Scores:
        """For the turn that grades. Raises RecordFault, RewardError, or anything else for this machine's own fault."""
        rules, turn, sampling = self._rules, check.turn, check.submission.assignment.sampling
        assert turn and turn.group
        limits, stops = rules.episode_limits, rules.model.stop_tokens
        if fault := find_record_fault(turn.group, turn.number, sampling, completions, rules):
            raise RecordFault(f"The orchestrator's record {fault}")
        if not self._environment:
            own = turn.scores
            if not own or any(len(values) != rules.group_size for values in (own.rewards, *own.parts.values())):
                raise RecordFault("The orchestrator did not give a reward for each episode")
            return Scores(own.rewards, own.rewards, own.parts)
        dealt, seconds = received - (check.waited_seconds or 0), check.grade_seconds or math.inf
        mostly_waited = time.monotonic() - dealt > seconds / 2
        try:
            with Play(
                self._environment, limits, stops, check.problem, check.target_tokens, self._closed, dealt + seconds
            ) as play:
                return play.resume(turn.group).score()
        except OutOfTime:  # a verdict that came too late would leave the turn unpaid
            if mostly_waited:
                raise PrimeError("Its replay waited behind other work, and then had too little time.") from None
            raise RecordFault("The group's replay needs a longer [orchestrator] check_seconds") from None
        except NotReplayed as error:
            raise RecordFault("The environment did not respond as the orchestrator recorded") from error
        except GraderFault as error:
            if isinstance(error, RewardError) or not self._has_sidecars:
                raise
            # If it loads, the group may be the cause. Every validator would then return the check, and leave it unpaid.
            self._environment.check_ready()
            raise RecordFault("The environment failed on this group") from error
