"""The operator's end of the admin endpoint."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_bytes

from prime_common.errors import PrimeError
from prime_common.p2p.client import Link, Unreachable
from prime_common.p2p.frames import Refused
from prime_common.protocol.admin import ACCUSATION_ACTIONS, MAX_REASON_CHARACTERS, Action, Order, sign_order
from prime_common.protocol.base import Address
from prime_common.protocol.messages import AdminState, GetAdminState, GetHealth, GiveOrder, Health, RefusalCode
from prime_common.protocol.signing import Key
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_common.text import printable
from prime_contracts.cli.session import Session
from prime_contracts.units import format_time
from prime_orchestrator.cases.breaker import describe_held
from prime_orchestrator.health.diagnosis import RunState
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.verdicts.disputes import describe_dispute

_ORDER_SECONDS = 300
_POLL_SECONDS = 1


class Remote:
    def __init__(self, session: Session, link: Link) -> None:
        self._session = session
        self._link = link

    def state(self) -> AdminState:
        return self._link.call(GetAdminState())

    def show_status(self) -> None:
        """Health is asked for first, since it comes even from an orchestrator whose database fails or hangs."""
        health = self._health()
        try:
            if health and health.state == RunState.UNKNOWN:
                raise PrimeError("The work outstanding and the orders cannot be shown without the database.")
            state = self.state()
        except PrimeError:
            if health:
                self._session.show({"health": health.model_dump(mode="json")}, _as_text(_describe(health)))
            raise
        self.show(state, history=True)

    def _health(self) -> Health | None:
        try:
            return self._link.call(GetHealth())
        except Refused as refused:
            if refused.code is not RefusalCode.INVALID:
                raise
            return None  # release 0.1.0 does not know the request

    def order(self, action: Action, target: Address | None = None, reason: str = "") -> AdminState:
        if len(reason) > MAX_REASON_CHARACTERS or not reason.isprintable():
            raise PrimeError(f"--reason must be one line of up to {MAX_REASON_CHARACTERS} characters.")
        if self._session.wallet is None:
            raise PrimeError("An order needs the operator's signature. Pass --wallet FILE.")
        key, pool = self._session.key, self._session.pool
        state = self.state()
        order = Order(
            pool_id=pool.id,
            sequence=state.next_sequence(action),
            expires_at=int(state.time) + _ORDER_SECONDS,
            action=action,
            target=target,
            reason=reason,
        )
        return self._link.call(GiveOrder(signed=sign_order(key, self._session.chain.domain, order)))

    def wait_until_drained(self, state: AdminState) -> AdminState:
        told = ""
        while not state.safe_to_stop:
            if state.mode != "draining":
                raise PrimeError(f"Another order ended the drain: the pool is {state.mode}.")
            if told != _outstanding(state):
                print(told := _outstanding(state), file=sys.stderr)
            time.sleep(_POLL_SECONDS)
            state = self.state()
        return state

    def show(self, state: AdminState, history: bool = False) -> None:
        lines = _describe(state.health) if state.health else [f"The mode is {state.mode}."]
        lines.append("It is safe to stop." if state.safe_to_stop else _outstanding(state))
        if (state.open_cases or state.pending_accusations) and state.mode == "draining":
            cases = f"Open cases: {state.open_cases}. Accusations that may open one: {state.pending_accusations}."
            lines.append(f"{cases} A stopped orchestrator relays no appeal.")
        if state.validators_short:
            lines.append(f"Validators short of a quorum: {state.validators_short}. No cheater can be slashed.")
        if state.validators_wanted:
            lines.append(
                f"Validators to admit: {state.validators_wanted}. "
                "It takes one more than the quorum to outvote a dishonest validator."
            )
        if state.held:
            lines.append(describe_held(state.held, state.time))
        lines += map(describe_dispute, state.disputes)
        lines += [f"Banned: {address} {reason}".rstrip() for address, reason in state.bans.items()]
        lines += [f"Barred validator: {address}" for address in state.barred_validators]
        for past in sorted(state.orders + state.accusation_orders, key=lambda it: it.received_at) if history else ():
            order = past.signed.order
            words = filter(None, (order.action, order.target, order.reason))
            name = "Order on accusations" if order.action in ACCUSATION_ACTIONS else "Order"
            lines.append(f"{name} {order.sequence}, {format_time(int(past.received_at))}: {' '.join(words)}")
        self._session.show(state.model_dump(mode="json"), _as_text(lines))

    def show_held(self, state: AdminState) -> None:
        lines = []
        for held in state.held:
            tense = "expires" if held.expires_at >= state.time else "expired"
            lines.append(f"Node {held.node} of {held.owner}. Its evidence {tense} at {format_time(held.expires_at)}.")
            lines += [f"  Submission {submission}" for submission in held.submissions]
        advice = "These nodes get no work until you `release` their accusations to the chain, or `dismiss` them."
        lines.append(advice if state.held else "No accusation is held.")
        if going := state.pending_accusations - sum(len(held.submissions) for held in state.held):
            lines.append(f"Accusations on their way to the chain: {going}.")
        self._session.show(state.model_dump(mode="json"), "\n".join(lines))


def _describe(health: Health) -> list[str]:
    summary = health.summary
    if health.last_step_at:
        summary += f" Step {health.policy_version} ended at {format_time(int(health.last_step_at))}."
    return [summary, *(cause.describe() for cause in health.causes)]


def _as_text(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def _outstanding(state: AdminState) -> str:
    work = f"Open leases: {state.open_leases}. Being checked: {state.queue}. Not yet settled: {state.unsettled}."
    return f"{work} Replays not yet settled: {state.unsettled_replays}." if state.unsettled_replays else work


@contextmanager
def reach(session: Session, config: Path | None, endpoint: str | None) -> Iterator[Remote]:
    """Flags override the run's file. The chain says who must be at the endpoint, and the handshake proves it."""
    if config:
        plan = load_section(config, "run", RunSettings)
        session.deployment = session.deployment or (str(plan.deployment) if plan.deployment else None)
        session.rpc_urls = session.rpc_urls or list(plan.rpc_urls)
        session.pool_id = plan.pool if session.pool_id is None else session.pool_id
    listen = load_section(config, "orchestrator", OrchestratorSettings).admin_listen
    endpoints = [endpoint or listen.replace("/0.0.0.0/", "/127.0.0.1/").replace("/::/", "/::1/")]
    with session.chain, Link(Key(token_bytes(32)), session.pool.orchestrator, lambda: endpoints) as link:
        try:
            yield Remote(session, link)
        except Unreachable as error:
            advice = "Check that it runs, and that --endpoint is its admin_listen. `status` lists the orders it took."
            raise PrimeError(f"{error} {advice}") from None
