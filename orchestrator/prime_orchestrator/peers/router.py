"""Hands each request to the module for its kind of peer. Each request is one transaction."""

from typing import Any

from prometheus_client import Histogram

from prime_common.p2p.frames import Refused
from prime_common.p2p.hold import Hold
from prime_common.p2p.server import OPEN_FRAME_BYTES
from prime_common.protocol.base import Address
from prime_common.protocol.messages import GetPayProof, GetRules, Message, RefusalCode, Request, RulesReply
from prime_common.runtime.metrics import counter_by
from prime_orchestrator.context import Context
from prime_orchestrator.leasing.policy import LeasePolicy
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.pay.proofs import Proofs
from prime_orchestrator.peers import trainer, validator, worker

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_MAX_ISLANDS = 32
_SECONDS = Histogram("prime_orchestrator_request_seconds", "Time to answer a peer.", ["kind"], buckets=_BUCKETS)
_REFUSALS = counter_by("prime_orchestrator_refusals", "Requests refused.", "code", RefusalCode)


class Router:
    def __init__(self, context: Context, prompts: Prompts) -> None:
        self._context, self._prompts, self.policy = context, prompts, LeasePolicy(context, prompts)
        self._proofs = Proofs(context.database)

    def max_bytes(self, peer: Address) -> int:
        """A member may send the largest group that the rules allow, as JSON, with room to spare."""
        view, run = self._context.members.view, self._context.run
        if peer in view.nodes or peer in view.validators or peer == run.rules.publisher:
            tokens = run.rules.max_prompt_tokens + run.rules.group_size * run.rules.episode_limits.tokens
            experts, positions = run.rules.model.experts, run.rules.max_sequence_tokens
            routes = 3 * experts.row_bytes(positions) // 2 if experts else 0
            return 2**19 + 32 * tokens + (2048 + routes) * run.rules.group_size
        return OPEN_FRAME_BYTES

    def hosts(self, peer: Address) -> int:
        """Every island has the publisher's key."""
        run = self._context.run
        return _MAX_ISLANDS if run.settings.island_network and peer == run.rules.publisher else 1

    def handle(self, peer: Address, request: Request[Any]) -> Message | Hold:
        with _SECONDS.labels(type(request).__name__).time():
            try:
                return self._route(peer, request)
            except Refused as refused:
                _REFUSALS.labels(refused.code).inc()
                raise

    def _route(self, peer: Address, request: Request[Any]) -> Message | Hold:
        if isinstance(request, GetRules):
            run = self._context.run
            return RulesReply(
                rules=run.rules,
                charter=run.charter,
                time=self._context.clock(),
                lease_seconds=run.settings.lease_seconds,
                outlook=self._context.outlook,
            )
        if isinstance(request, GetPayProof):
            return self._proofs.prove(request.owner)
        if isinstance(request, worker.Requests):
            return worker.answer(self._context, self.policy, self._prompts, peer, request)
        if isinstance(request, validator.Requests):
            return validator.answer(self._context, peer, request)
        if isinstance(request, trainer.Requests):
            reply = trainer.answer(self._context, self._prompts.conversation, peer, request)
            self.policy.call_nodes()  # a new batch or policy makes work, which need not wait for the duty's next round
            return reply
        raise Refused(RefusalCode.INVALID, "This is the endpoint for peers. Orders go to [orchestrator] admin_listen.")
