"""Tells the orchestrator that this validator is alive while it replays, so that a frozen one is soon passed over."""

from prime_common.p2p.client import Link, Refused
from prime_common.protocol.messages import PULSE_SECONDS, Pulse, RefusalCode
from prime_common.runtime.retrying import Chore

_UNWANTED_SECONDS = 600


def pulse(link: Link) -> Chore:
    def beat() -> float | None:
        try:
            link.call(Pulse())
        except Refused as refused:
            if refused.code is not RefusalCode.INVALID:
                raise
            return _UNWANTED_SECONDS  # an orchestrator of release 0.1.0, which may yet be upgraded
        return None

    return Chore("pulse", beat, PULSE_SECONDS)
