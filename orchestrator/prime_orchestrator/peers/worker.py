"""Answers a worker: its heartbeats, its requests for work, its submissions and its appeals."""

import math
from functools import partial

from prime_common.p2p.hold import Hold
from prime_common.protocol import messages
from prime_common.protocol.base import Address
from prime_common.protocol.messages import Done, Message
from prime_contracts.records import Node
from prime_orchestrator.context import Context
from prime_orchestrator.leasing.arrival import note_arrival
from prime_orchestrator.leasing.policy import LeasePolicy
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.members.presence import BEATS_TO_MISS, HEARTBEATS_PER_SECOND, pace_seconds
from prime_orchestrator.members.reputation import enrol
from prime_orchestrator.recovery.reclaiming import find_lease, reclaim
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.intake import inspect, take_submission
from prime_orchestrator.verdicts.results import results_after

Requests = messages.Heartbeat | messages.RequestWork | messages.Submit | messages.Reclaim | messages.RelayAppeal


def answer(context: Context, policy: LeasePolicy, prompts: Prompts, peer: Address, request: Requests) -> Message | Hold:
    node, run = context.members.node(peer), context.run
    if isinstance(request, messages.RelayAppeal):
        context.appeals.take(node, request)
        return Done()
    if isinstance(request, messages.Heartbeat):
        return _take_heartbeat(context, node, request)
    context.nodes.hear(peer)
    if isinstance(request, messages.Reclaim):
        reclaim(context, prompts, node, request)
        return Done()
    if isinstance(request, messages.Submit):
        work = inspect(run, peer, request.submission)
        with context.database.transaction() as db:
            now = context.clock()
            if lease := find_lease(db, context, prompts, node, work):
                note_arrival(db, context, lease, work, now)
            return messages.Submitted(receipt=take_submission(db, run, work, now))
    with context.database.transaction() as db:
        return policy.give_work(db, node, enrol(db, node, context.clock()), request, read_progress(db, run))


def _take_heartbeat(context: Context, node: Node, request: messages.Heartbeat) -> Message | Hold:
    peer, news = node.address, context.news
    news.note_listener(peer, request.news is not None)
    if request.news is None:
        next_seconds = pace_seconds(len(context.nodes) + (peer not in context.nodes), HEARTBEATS_PER_SECOND)
        context.nodes.hear(peer, BEATS_TO_MISS * next_seconds)
        return _report(context, node, request, next_seconds)
    if hold := news.hold(peer, request.news, partial(_report, context, node, request)):
        return hold
    context.nodes.hear(peer, 0)
    return _report(context, node, request)


def _report(context: Context, node: Node, request: messages.Heartbeat, next_seconds: float = 0) -> Message:
    run, filled_until = context.run, math.inf if request.filled_until is None else request.filled_until
    with context.database.transaction() as db:
        record, progress = enrol(db, node, context.clock()), read_progress(db, run)
        has_news = record.last_result > request.results_after
        results = results_after(db, node.address, request.results_after) if has_news else ()
        more_follow = results and results[-1].sequence < record.last_result
        tag = "" if more_follow else context.news.tag(node.address)
        return messages.NodeReport(
            policy=progress.policy,
            finished=progress.finished,
            results=results,
            rules_hash=run.rules_hash,
            earned=record.earlier_pay + run.rules.pay(record.accepted_tokens),
            epoch_seconds=run.settings.epoch_seconds,
            next_seconds=next_seconds,
            news=None if request.news is None else tag,
            gaps=tuple(gap for gap in context.gaps if gap.until > filled_until) or None,
        )
