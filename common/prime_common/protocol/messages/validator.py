"""What a validator asks."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from prime_common.protocol.base import Count, Hash, added_field
from prime_common.protocol.episode import TurnOf
from prime_common.protocol.group import PolicyVersion, Problem
from prime_common.protocol.messages.base import Done, Message, Request
from prime_common.protocol.spot_checks import SpotCheck
from prime_common.protocol.verdict import Accusation, SignedVerdict
from prime_common.protocol.work import Receipt, Submission

PULSE_SECONDS = 2


class Check(Message):
    """Says nothing of other validators' verdicts, so each replay is independent."""

    submission: Submission
    receipt: Receipt
    problem: Problem
    target_tokens: Count | None = None
    closely: bool = False  # run its own control, whatever it shows
    previous: PolicyVersion | None = None  # test whether the work is of this version, the one before its lease's
    spot: SpotCheck | None = added_field()  # without it, the group is replayed whole
    turn: TurnOf | None = added_field()  # in a run with episodes. A turn is always replayed whole.
    grade_seconds: float | None = added_field()  # that the environment may take to replay a group of episodes
    waited_seconds: float | None = added_field()  # of those, since the check was dealt


class ValidatorJob(Message):
    checks: tuple[Check, ...] = ()  # all of one policy version
    accusation: Accusation | None = None  # send it to the chain; it is offered again until a case opens
    policy: PolicyVersion | None = None  # the newest, to fetch ahead
    retry_seconds: float = 0
    rules_hash: Hash | None = added_field()  # the run that `policy` and the checks are of


class RequestJob(Request[ValidatorJob]):
    """The reply repeats checks that have no verdict yet, until they time out and go to another validator."""

    capacity: Annotated[int, Field(ge=1, le=64)] = 1
    loaded_version: Count | None = None
    pulses: bool = False  # this validator sends a `Pulse` all the time, so its silence means that it has stopped


class Pulse(Request[Done]):
    """Sent every PULSE_SECONDS, whatever else the validator does. Release 0.1.0 refuses it as invalid."""


class ReportVerdict(Request[Done]):
    verdict: SignedVerdict
    logprobs: bytes = b""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # The verdict is passed on to its worker, and a worker of release 0.1.0 cannot read an unknown reason.
        if (reason := self.verdict.verdict.reason) and not reason.is_known:
            raise ValueError(f"the reason {reason} is unknown. Upgrade prime-swarm on the orchestrator.")
        return self


class ReturnCheck(Request[Done]):
    """The validator's own fault is no verdict: the submission goes back in the queue."""

    submission_hash: Hash
    cause: Annotated[str, Field(max_length=500)]
