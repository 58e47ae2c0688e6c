"""Carries out the operator's orders. None of them touches pay, and only a case on chain can touch stake."""

import threading
from typing import Any

import structlog
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from prime_common.p2p.frames import Refused
from prime_common.p2p.server import Server
from prime_common.protocol.admin import ACCUSATION_ACTIONS, Mode, Order, SignedOrder
from prime_common.protocol.base import Address
from prime_common.protocol.messages import (
    AdminState,
    GetAdminState,
    GetHealth,
    GiveOrder,
    Health,
    PastOrder,
    RefusalCode,
    Request,
)
from prime_common.protocol.signing import checksum_address
from prime_orchestrator.cases.breaker import dismiss, read_held, release
from prime_orchestrator.context import Context
from prime_orchestrator.health.monitor import Monitor
from prime_orchestrator.members.bans import ban, unban
from prime_orchestrator.pay.outstanding import read_outstanding
from prime_orchestrator.store.database import count_rows, set_fact
from prime_orchestrator.store.tables import AWAITS_CASE, AccusationOrderRow, AdminActionRow, OrderRow
from prime_orchestrator.verdicts.disputes import read_disputes
from prime_orchestrator.verdicts.queue import barred_validators, count_stranded, read_panel, voters

log = structlog.get_logger()

_MODES: dict[str, Mode] = {"pause": "paused", "resume": "running", "drain": "draining"}
_ORDERS_SHOWN = 100
_CONNECTIONS = 16


def serve_admin(context: Context, monitor: Monitor) -> Server:
    run = context.run
    return Server(run.key, run.settings.admin_listen, Admin(context, monitor).handle, lambda _: 0, _CONNECTIONS)


class Admin:
    """Answers on the admin endpoint. Who sends an order does not matter: only who signed it."""

    def __init__(self, context: Context, monitor: Monitor) -> None:
        self._context, self._monitor = context, monitor
        self._lock = threading.Lock()

    def handle(self, _: Address, request: Request[Any]) -> AdminState | Health:
        if isinstance(request, GetHealth):
            return self._monitor.answer()
        if not isinstance(request, GetAdminState | GiveOrder):
            raise Refused(RefusalCode.INVALID, "This is the admin endpoint. Peers belong on the pool's own.")
        with self._lock:
            if isinstance(request, GiveOrder):
                self._take(request.signed)
            return self._state()

    def _take(self, signed: SignedOrder) -> None:
        context, order = self._context, signed.order
        pool, now = context.members.view.pool, context.clock()
        signers = (pool.operator, context.run.settings.admin or pool.operator)
        if order.pool_id != pool.id or signed.signer(context.run.domain) not in signers:
            raise Refused(
                RefusalCode.INVALID,
                f"Only pool {pool.id}'s operator or [orchestrator] admin can order. The operator is {pool.operator}.",
            )
        if now > order.expires_at:
            raise Refused(RefusalCode.INVALID, "The order has expired. Sign it again.")
        series = AccusationOrderRow if order.action in ACCUSATION_ACTIONS else AdminActionRow
        with context.database.transaction() as db:
            if order.sequence != (due := (db.scalar(select(func.max(series.sequence))) or 0) + 1):
                raise Refused(RefusalCode.INVALID, f"The next order is {due}, not {order.sequence}. Sign it again.")
            self._carry_out(db, order)
            db.add(series(sequence=order.sequence, received_at=now, document=signed.encode()))
        context.read_orders()
        log.warning("order", action=order.action, target=order.target, reason=order.reason, sequence=order.sequence)

    def _carry_out(self, db: Session, order: Order) -> None:
        context, target = self._context, order.target and checksum_address(order.target)
        if order.action == "release":
            release(db, context.run, target, context.clock())
        elif order.action == "dismiss":
            dismiss(db, context.run, target)
        elif target is None:
            set_fact(db, "mode", _MODES[order.action])
            if order.action == "resume":
                set_fact(db, "reward_error", None)
        elif order.action == "ban":
            ban(db, context.members.view, target, order.reason)
        else:
            unban(db, context.members.view, target)

    def _state(self) -> AdminState:
        context = self._context
        with context.database.transaction() as db:
            work = read_outstanding(db, context)
            pending = count_rows(db, AWAITS_CASE)
            barred = sorted(barred_validators(db))
            orders, accusation_orders = _last_orders(db, AdminActionRow), _last_orders(db, AccusationOrderRow)
            held = read_held(db, context.run)
            panel = read_panel(context)
            able, stranded = voters(db, panel), count_stranded(db, panel)
            disputes = read_disputes(db, able, context.clock())
        return AdminState(
            mode=context.mode,
            safe_to_stop=context.mode == "draining" and work.nothing_owed,
            open_leases=work.open_leases,
            queue=work.queue,
            unsettled=work.unsettled,
            unsettled_replays=work.unsettled_replays,
            open_cases=sum(bool(node.open_case) for node in context.members.view.nodes.values()),
            bans=context.bans.reasons,
            barred_validators=tuple(barred),
            pending_accusations=pending,
            validators_short=max(context.run.quorum - len(able), 0),
            validators_wanted=max(context.run.quorum + 1 - len(able), 0),
            disputes=disputes,
            stranded=stranded,
            held=held,
            orders=orders,
            accusation_orders=accusation_orders,
            health=self._monitor.answer_afresh(),
            time=context.clock(),
        )


def _last_orders(db: Session, series: type[OrderRow]) -> tuple[PastOrder, ...]:
    rows = db.scalars(select(series).order_by(series.sequence.desc()).limit(_ORDERS_SHOWN)).all()
    return tuple(PastOrder(received_at=row.received_at, signed=SignedOrder.decode(row.document)) for row in rows[::-1])
