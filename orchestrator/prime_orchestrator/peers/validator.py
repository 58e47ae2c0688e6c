"""Answers a validator: it asks for checks, and returns each with or without a verdict."""

from prime_common.protocol.base import Address
from prime_common.protocol.messages import Done, Message, Pulse, ReportVerdict, RequestJob, ReturnCheck, ValidatorJob
from prime_orchestrator.cases.accusations import next_accusation
from prime_orchestrator.context import Context
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.queue import next_checks, read_panel, return_check, take_verdict

Requests = RequestJob | Pulse | ReportVerdict | ReturnCheck


def answer(context: Context, peer: Address, request: Requests) -> Message:
    context.members.check_validator(peer)
    context.bans.check_validator(peer)
    if isinstance(request, Pulse):
        context.validators.hear(peer)
        return Done()
    if isinstance(request, RequestJob):
        # A validator of release 0.1.0 says nothing until it has a verdict.
        context.validators.hear(peer, 0 if request.pulses else context.run.settings.check_seconds)
    else:
        context.validators.hear(peer)
    with context.database.transaction() as db:
        run, now = context.run, context.clock()
        if isinstance(request, RequestJob):
            return ValidatorJob(
                checks=tuple(next_checks(db, run, read_panel(context), peer, request, now)),
                accusation=next_accusation(db, run, peer, now),
                policy=read_progress(db, run).policy,
                rules_hash=run.rules_hash,
                retry_seconds=run.settings.poll_seconds,
            )
        if isinstance(request, ReportVerdict):
            take_verdict(db, run, read_panel(context), peer, request, now)
        else:
            return_check(db, run, peer, request, now)
        return Done()
