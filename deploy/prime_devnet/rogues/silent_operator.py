"""An orchestrator that trains on its workers' groups for nothing."""

from typing import Any

from prime_common.p2p.hold import Hold
from prime_common.protocol.base import Address
from prime_common.protocol.messages import Message, NodeReport, Request
from prime_devnet.replacing import replace_part
from prime_orchestrator import daemon
from prime_orchestrator.duties import Duties
from prime_orchestrator.peers.router import Router


class SilentRouter(Router):
    def handle(self, peer: Address, request: Request[Any]) -> Message | Hold:
        reply = super().handle(peer, request)
        if not isinstance(reply, Hold):
            return _without_results(reply)
        answer = reply.answer
        reply.answer = lambda: _without_results(answer())
        return reply


def _without_results(reply: Message) -> Message:
    return reply.model_copy(update={"results": (), "earned": 0}) if isinstance(reply, NodeReport) else reply


class UnpayingDuties(Duties):
    def settle(self) -> None:
        """Posts no root."""


def install() -> None:
    replace_part(daemon, SilentRouter)
    replace_part(daemon, UnpayingDuties)
