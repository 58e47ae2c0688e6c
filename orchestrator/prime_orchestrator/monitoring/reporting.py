"""Puts the run's health in the log, and in the gauges that the alerts read. It needs no database."""

import math

import structlog
from prometheus_client import Gauge

from prime_common.protocol.messages import Health
from prime_orchestrator.health.diagnosis import Code, RunState
from prime_orchestrator.health.monitor import Monitor

log = structlog.get_logger()

_STATE = Gauge("prime_orchestrator_state", "1 for the state that the run is in.", ["state"])
_CAUSE = Gauge("prime_orchestrator_cause", "1 for each thing that is wrong with the run.", ["code"])
_STOPPED_BY = Gauge("prime_orchestrator_stopped_by", "1 for each cause that keeps the run from moving.", ["code"])
_DUTY_FAILING = Gauge("prime_orchestrator_duty_failing", "1 while a duty keeps failing, or hangs.", ["duty"])
_PEERS = Gauge("prime_orchestrator_peers", "Peers that are online and may take part.", ["role"])


class Reporter:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._logged: object = None

    def report_health(self) -> None:
        health = self._monitor.answer()
        self._set_gauges(health)
        # Without the texts, whose figures change all the time.
        gist = (health.state, {(cause.code, cause.stops) for cause in health.causes}, health.failing_duties)
        if gist != self._logged:
            self._logged = gist
            _log(health)

    def _set_gauges(self, health: Health) -> None:
        for state in RunState:
            _STATE.labels(state).set(state == health.state)
        for code in Code:
            _CAUSE.labels(code).set(any(cause.code == code for cause in health.causes))
            _STOPPED_BY.labels(code).set(any(cause.code == code and cause.stops for cause in health.causes))
        for name in self._monitor.rounds.names:
            _DUTY_FAILING.labels(name).set(name in health.failing_duties)
        for role, online in (("worker", health.nodes_online), ("validator", health.validators_online)):
            _PEERS.labels(role).set(math.nan if online is None else online)


def _log(health: Health) -> None:
    if not health.ready or health.state in (RunState.STALLED, RunState.HALTED):
        write = log.error
    else:
        write = log.warning if health.state == RunState.BLOCKED else log.info
    write("run health", state=health.state, causes=[cause.describe() for cause in health.causes])
