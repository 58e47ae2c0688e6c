"""Which of a job's groups the device replays next, and how much of it, while another thread grades them."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from prime_common.environments.interface import Scores
from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion, PolicyVersion
from prime_common.protocol.messages import Check
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.spot_checks import SpotCheck, draw_completions
from prime_common.replayer import Examination

# A quick grader is worth this wait: a sample is wasted if the rewards then call for a whole replay.
_GRADER_PATIENCE_SECONDS = 0.1


@dataclass(eq=False)
class OpenGroup:
    """A well-formed submission, of a group or of a turn, on its way to a verdict."""

    check: Check
    completions: tuple[Completion, ...]
    scores: Future[Scores]
    previous: PolicyVersion | None  # the version to test it against, if it is accepted
    finding: Examination | None = None  # of its latest replay
    alone: bool = False  # it has been replayed with other turns, and any further replay is of it alone

    @property
    def episode(self) -> tuple[Hash, int, Hash] | None:
        """What the turns that can share a prefill have in common."""
        assignment = self.check.submission.assignment
        name = assignment.sampling.episode
        return (name, assignment.policy_version, assignment.policy_hash) if name else None

    @property
    def spot(self) -> SpotCheck | None:
        return None if self.episode else self.check.spot

    @property
    def rewarded(self) -> list[tuple[int, ...]]:
        """The sampled tokens that each of its rewards is for."""
        if not self.episode:
            return [completion.tokens for completion in self.completions]
        turn = self.check.turn
        return [each.sampled for each in turn.group.episodes] if turn and turn.grades and turn.group else []

    @property
    def sample(self) -> tuple[int, ...] | None:
        """The completions of its latest replay, unless that took them all."""
        places = tuple(self.finding.group.completions) if self.finding else ()
        return places if 0 < len(places) < len(self.completions) else None

    @property
    def refused(self) -> bool:
        return self.finding is not None and self.finding.judgement.outcome is not Outcome.ACCEPT

    @property
    def waits_for_grade(self) -> bool:
        if self.scores.done() or self.refused:
            return False
        return self.finding is not None or not (self.spot is None or self.spot.any_rewards)

    def next_replay(self) -> Sequence[int] | None:
        """The places of the completions to replay now, or None if it needs no more."""
        spot = self.spot
        if spot is None or self.refused or self._grade_needs_whole():
            return range(len(self.completions)) if self.finding is None or self.sample else None
        if self.finding:
            return None
        return draw_completions(self.check.receipt, [len(each.tokens) for each in self.completions], spot.completions)

    def _grade_needs_whole(self) -> bool:
        """A failed grade does too, or junk outside the sample could hide behind the failure that it caused."""
        assert self.check.spot
        if not self.scores.done():
            return False
        return self.scores.exception() is not None or not self.check.spot.covers(self.scores.result().rewards)


def spare_stale_tests(groups: Sequence[OpenGroup]) -> None:
    """Of a node's turns in one group, only the longest is tested. They share a prompt, so their slopes lean alike."""
    tested = set()
    for group in sorted(groups, key=lambda group: -sum(len(each.tokens) for each in group.completions)):
        if group.episode and group.previous:
            if (name := (group.episode, group.check.submission.assignment.node)) in tested:
                group.previous = None
            tested.add(name)


def next_group(groups: Sequence[OpenGroup]) -> OpenGroup:
    """The first that can go on. If all wait for the grader, the device replays samples, which may be all they need."""
    untouched = [group for group in groups if group.finding is None]
    if all(group.waits_for_grade for group in groups):
        wait([group.scores for group in groups], _GRADER_PATIENCE_SECONDS if untouched else None, FIRST_COMPLETED)
    return next((group for group in groups if not group.waits_for_grade), None) or untouched[0]
