"""The writer's side of the API: what it reads from its memory when the API's process asks."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from prime_common.runtime.threads import start_thread
from prime_orchestrator.api.line import answer_line
from prime_orchestrator.api.reports.run import RunStatus
from prime_orchestrator.api.terms import read_terms
from prime_orchestrator.api.view import ApiSetup, WriterView
from prime_orchestrator.cases.breaker import breaker_tripped, read_held
from prime_orchestrator.cases.watcher import CaseWatcher
from prime_orchestrator.context import Context
from prime_orchestrator.health.monitor import Monitor
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import count_rows, get_fact
from prime_orchestrator.store.tables import UNRESOLVED
from prime_orchestrator.training.batches import read_progress
from prime_orchestrator.verdicts.queue import read_panel


class Feed:
    def __init__(self, context: Context, watcher: CaseWatcher, monitor: Monitor) -> None:
        self._context, self._watcher, self._monitor = context, watcher, monitor
        self.terms = read_terms(context)

    @contextmanager
    def lines(self) -> Iterator[list[socket.socket]]:
        """The API's ends of the lines for health, status and view. Each has a thread, so none waits for another."""
        sent: WriterView | None = None

        def changes() -> dict[str, Any]:
            nonlocal sent
            old, sent = sent, self.view()
            return sent.changes_since(old)

        with ExitStack() as stack:
            ends = []
            for read in (self._monitor.answer, self._status, changes):
                ours, theirs = socket.socketpair()
                ends.append(stack.enter_context(theirs))
                start_thread("api line", partial(answer_line, ours, read))
            yield ends

    def setup(self) -> ApiSetup:
        url, settings = self._context.database.engine.url, self._context.run.settings
        return ApiSetup(self.terms, url.render_as_string(hide_password=False), settings.tls_cert, settings.tls_key)

    def view(self) -> WriterView:
        context, chain = self._context, self._context.members.view
        return WriterView(
            terms=self.terms,
            time=context.clock(),
            pool=chain.pool,
            runs=chain.runs,
            outlook=context.outlook,
            funded=chain.funded,
            chain_readable=not context.members.stale,
            nodes=chain.nodes,
            present=context.nodes.present(),
            unsaved_seconds=context.nodes.unsaved_seconds(),
            bans=context.bans.reasons,
            bonds=chain.bonds,
            validators=len(chain.validators),
            validators_present=frozenset(read_panel(context).present),
            cases=self._watcher.of_pool(),
        )

    def _status(self) -> RunStatus:
        with self._context.database.snapshot() as db:
            return run_status(db, self._context)


def run_status(db: Session, context: Context) -> RunStatus:
    run, progress = context.run, read_progress(db, context.run)
    return RunStatus.of(
        read_outstanding(db, context),
        pool_id=run.pool_id,
        run_hash=run.run_hash,
        state=progress.state,
        mode=context.mode,
        stop_reason=progress.stop_reason,
        policy_version=progress.policy.version if progress.policy else None,
        steps=run.plan.steps,
        before=get_fact(db, "evaluation.before"),
        after=get_fact(db, "evaluation.after"),
        accusations=count_rows(db, UNRESOLVED),
        breaker_tripped=breaker_tripped(db, context.clock()),
        held_nodes=len(read_held(db, run)),
    )
