"""Answers the trainer: it takes batches and rollouts, and reports policies and evaluations."""

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.base import Address
from prime_orchestrator.context import Context
from prime_orchestrator.pay.closing import stop_if_closed
from prime_orchestrator.training.batches import announce_policy, get_batch, record_evaluation
from prime_orchestrator.training.pages import Outline, read_page
from prime_orchestrator.training.rollouts import Conversation, read_rollouts

Requests = messages.RequestBatch | messages.RequestRollouts | messages.AnnouncePolicy | messages.ReportEvaluation


def answer(context: Context, conversation: Conversation, peer: Address, request: Requests) -> messages.Message:
    if peer != context.run.rules.publisher:
        raise Refused(messages.RefusalCode.INVALID, "Only the publisher that the rules name may train.")
    if isinstance(request, messages.RequestBatch):
        with context.database.transaction() as db:
            stop_if_closed(db, context)
            batch = get_batch(db, context.run, request.step, context.clock())
        if isinstance(batch, Outline):
            return read_page(context.run.groups, batch, request.offset)
        if batch.lost and request.offset is None:  # a trainer of release 0.1.0 would ask for ever
            raise Refused(messages.RefusalCode.INVALID, f"A restore lost the batch of step {request.step}. Upgrade.")
        return batch
    with context.database.transaction() as db:
        if isinstance(request, messages.RequestRollouts):
            return read_rollouts(db, context.run, conversation, request)
        if isinstance(request, messages.AnnouncePolicy):
            announce_policy(db, context.run, request, context.clock())
        else:
            record_evaluation(db, request)
        return messages.Done()
