"""Answers the trainer: it takes batches and rollouts, and reports policies and evaluations."""

from contextlib import suppress
from ipaddress import IPv4Address
from urllib.parse import urlsplit

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.base import Address
from prime_orchestrator.context import Context
from prime_orchestrator.pay.closing import stop_if_closed
from prime_orchestrator.store.database import get_fact
from prime_orchestrator.training.batches import announce_policy, get_batch, record_evaluation
from prime_orchestrator.training.pages import Outline, read_page
from prime_orchestrator.training.rollouts import Conversation, read_rollouts

Requests = messages.RequestBatch | messages.RequestRollouts | messages.AnnouncePolicy | messages.ReportEvaluation
# Workers would train on the problems that the trainer holds out.
_OTHER_DATA = "The trainer's problems, [data] or [run] seed are not the orchestrator's. Give both hosts the same."


def answer(context: Context, conversation: Conversation, peer: Address, request: Requests) -> messages.Message:
    context.require_run(request.rules_hash or context.run.rules_hash)
    if peer != context.run.rules.publisher:
        raise Refused(messages.RefusalCode.INVALID, "Only the publisher that the rules name may train.")
    if isinstance(request, messages.RequestBatch):
        return _give_batch(context, request)
    if isinstance(request, messages.AnnouncePolicy):
        return _take_policy(context, request)
    with context.database.transaction() as db:
        if isinstance(request, messages.RequestRollouts):
            return read_rollouts(db, context.run, conversation, request)
        record_evaluation(db, request)
        return messages.Done()


def _give_batch(context: Context, request: messages.RequestBatch) -> messages.Batch:
    with context.database.transaction() as db:
        stop_if_closed(db, context)
        batch = get_batch(db, context.run, request, context.clock())
    if isinstance(batch, Outline):
        batch = read_page(context.run.groups, batch, request.offset, context.run.rules.model.experts)
    if request.offset is None:  # a trainer of release 0.1.0 would ask for ever
        if batch.lost:
            raise Refused(messages.RefusalCode.INVALID, f"A restore lost the batch of step {request.step}. Upgrade.")
        if batch.files_lost:
            raise Refused(messages.RefusalCode.INVALID, f"The files of step {request.step}'s batch are lost. Upgrade.")
    return batch


def _locate_store(context: Context, request: messages.AnnouncePolicy) -> str | None:
    """A stolen publisher's key must not send the orchestrator to any address that it likes."""
    settings = context.run.settings
    if request.store_url is None:
        return settings.trainer_url
    host, network = urlsplit(request.store_url).hostname, settings.island_network
    with suppress(ValueError):
        if network and IPv4Address(host) in network:
            return request.store_url
    raise Refused(messages.RefusalCode.INVALID, f"Set [orchestrator] island_network to a range that includes {host}.")


def _take_policy(context: Context, request: messages.AnnouncePolicy) -> messages.Announced:
    """A version is leased from the moment that the database has it, so the origin must have it first."""
    apart, copied = context.run.settings.trainer_is_apart, False
    if apart:
        with context.database.transaction() as db:
            if request.data_digest not in (None, get_fact(db, "data")):
                raise Refused(messages.RefusalCode.INVALID, _OTHER_DATA)
    if apart or request.store_id:  # a trainer of release 0.1.0 names no store, and always shares the folder
        copied = context.weights.require(request.policy, request.store_id, _locate_store(context, request))
    with context.database.transaction() as db:
        announce_policy(db, context.run, request, context.clock())
    return messages.Announced(copied=copied or None)
