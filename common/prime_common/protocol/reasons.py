"""The named reasons that a worker can read."""

import re
from enum import StrEnum
from typing import Self

from prime_common.errors import PrimeError


class Outcome(StrEnum):
    ACCEPT = "accept"
    REJECT = "reject"  # unpaid, never slashed
    FRAUD = "fraud"


class Reason(StrEnum):
    """Why a submission was not accepted. A later release's reason is kept as it came, so its verdict's hash holds."""

    LATE = "late"
    DUPLICATE = "duplicate"
    BAD_SIGNATURE = "bad-signature"
    ASSIGNMENT_MISMATCH = "assignment-mismatch"
    PAYLOAD_TOO_LARGE = "payload-too-large"
    BAD_PARQUET = "bad-parquet"
    BAD_SCHEMA = "bad-schema"
    UNKNOWN_FORMAT = "unknown-format"
    GROUP_SIZE = "group-size"
    COMPLETION_LENGTH = "completion-length"
    TOKEN_RANGE = "token-range"
    END_OF_SEQUENCE = "end-of-sequence"
    PROOF_COUNT = "proof-count"
    PROOF_LENGTH = "proof-length"
    PROOF_MODULUS = "proof-modulus"
    TOOL_SPANS = "tool-spans"
    BAD_ROUTES = "bad-routes"
    TOPLOC_MISMATCH = "toploc-mismatch"
    SAMPLING_MISMATCH = "sampling-mismatch"
    ROUTE_MISMATCH = "route-mismatch"
    UNCHECKED = "unchecked"  # validators kept failing to replay or grade it
    DISPUTED = "disputed"  # validators disagreed, so the work is neither paid nor slashed

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, str) or not re.fullmatch(r"[a-z0-9-]{1,40}", value):
            return None
        reason = str.__new__(cls, value)
        reason._name_, reason._value_ = "UNKNOWN", value
        return reason

    @property
    def is_known(self) -> bool:
        return self.name != "UNKNOWN"


class ReplayFault(PrimeError):
    """The replay itself went wrong, so it says nothing about the worker."""


class InvalidSubmission(Exception):
    """A structure check failed. Malformed work is rejected, never called fraud."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail
