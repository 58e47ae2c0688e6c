"""Brings the network up, watches it to the end of the run, and takes it down."""

import json
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import httpx

from prime_common.errors import PrimeError
from prime_common.runtime.files import write_atomically
from prime_common.runtime.logs import configure_logs
from prime_contracts.client import Chain
from prime_contracts.deployment import Deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import CaseStatus, Node
from prime_contracts.rpc.urls import public_part
from prime_devnet.chain import advance_time
from prime_devnet.chain_setup import deploy_contracts, open_pool
from prime_devnet.layout import Layout
from prime_devnet.plan import PLAN_FILE, choose_ports, save_plan
from prime_devnet.report import build_report
from prime_devnet.run_config import choose_sections, start_afresh, write_config
from prime_devnet.supervisor import Child, Supervisor, last_error, spawn
from prime_devnet.view import View
from prime_devnet.watching import Watch

_TICK_SECONDS = 0.5
_LONGEST_REAL_WAIT_SECONDS = 120  # for a case's deadline; the chain's clock is moved past a longer one
_STALL_SECONDS = 900
_CLAIM_SECONDS = 120
_ROOM_BYTES = 2**20
_WATCH_PATIENCE_SECONDS = 1  # the thread that waits for a dead chain is the one that must start it again


class Interrupted(Exception):
    """SIGINT or SIGTERM came before the run's end."""


def run_devnet(layout: Layout, stay: bool, stop: threading.Event) -> None:
    os.environ["PRIME_TRANSACTIONS_DIR"] = str(layout.folder / "transactions")
    ports = choose_ports(layout.plan.ports, layout.port_names)
    layout = replace(layout, plan=layout.plan.model_copy(update={"ports": ports}))
    with ExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(layout.folder / "logs", layout.environment()))
        configure_logs(stack.enter_context((layout.folder / "logs" / "devnet.log").open("a")))
        view = stack.enter_context(View(layout))
        network = Network(layout, supervisor, view, stop)
        try:
            chain = stack.enter_context(Chain(network.start(), [layout.rpc_url], _WATCH_PATIENCE_SECONDS))
            api = stack.enter_context(httpx.Client(base_url=layout.url("api"), timeout=10, trust_env=False))
            network.finish(Watch(api, chain))
        except Interrupted:
            view.say("Stopping. The same command resumes the run.")
            raise
        if stay:
            view.say(f"The network stays up until Ctrl-C. Its addresses are in {layout.folder / 'devnet.json'}.")
            while not stop.wait(_TICK_SECONDS):
                network.restart_dead()


class Network:
    def __init__(self, layout: Layout, supervisor: Supervisor, view: View, stop: threading.Event) -> None:
        self._layout = layout
        self._supervisor = supervisor
        self._view = view
        self._stop = stop
        self._directory: dict[str, object] = {}
        self._directory_is_stale = False
        self._disk_is_full = False
        self._progress, self._moved_at = "", time.monotonic()

    def start(self) -> Deployment:
        layout = self._layout
        sections = choose_sections(layout)
        if (layout.folder / PLAN_FILE).exists():
            self._view.say(f"Resuming the run in {layout.folder}. For a new run, choose another --dir.")
        else:
            start_afresh(layout)
        write_config(layout, sections)
        self._view.say(f"Preparing {sections['run']['model']} and its verdict limits")
        layout.key("trainer")
        self._run([sys.executable, "-m", "prime_devnet.model_setup", str(layout.config), str(layout.wallet("trainer"))])
        save_plan(layout.folder, layout.plan)
        if layout.plan.embedded_chain:
            self._supervisor.start(layout.chain())
            self._wait(lambda: _accepts(layout.plan.ports["chain"]))
        self._view.say("Deploying the contracts and opening the pool")
        with deploy_contracts(layout) as chain:
            run = write_config(layout, sections)
            pool = open_pool(layout, chain, run, run.read_rules())
        write_config(layout, sections, pool.id)
        (layout.folder / "report.json").unlink(missing_ok=True)
        for child in layout.roles(pool.id):
            self._supervisor.start(child)
        self._view.say(f"Starting {len(self._supervisor.children)} processes. Logs: {layout.folder / 'logs'}")
        ports = [layout.plan.ports["api"], *(child.metrics_port for child in self._supervisor.children)]
        self._wait(lambda: all(map(_accepts, ports)) or not all(child.running for child in self._supervisor.children))
        self._directory = {
            "format": 1,
            "rpc_url": public_part(layout.rpc_url),
            "chain_id": chain.deployment.chain_id,
            "api_url": layout.url("api"),
            "pool_id": pool.id,
            "deployment": str(layout.deployment),
            "token": chain.deployment.token,
        }
        self._write_directory()
        return chain.deployment

    def finish(self, watch: Watch) -> None:
        # A slow worker can hand in a last group while the owners claim, and a relay can lack the last pay roll.
        while True:
            self._wait(lambda: self._is_over(watch))
            assert watch.status is not None
            try:
                if not (owed := self._owed_workers(watch, watch.status.pool_id)):
                    report = build_report(self._layout, watch)
                    break
            except ChainUnavailable:
                continue
            for worker in owed:
                self._claim(worker, watch.status.pool_id)
            watch.reread_events()
        write_atomically(self._layout.folder / "report.json", json.dumps(report, indent=2).encode())
        self._view.summarise(report)

    def _is_over(self, watch: Watch) -> bool:
        exited = [child for child in self._supervisor.children if child.finished]
        fresh = watch.update()
        if fresh and watch.status and watch.status.state != "finished":
            self._announce_restarts(self._supervisor.restart(exited))  # a trainer also exits 0 on SIGTERM
        self._view.show(watch)
        if (latest := repr((watch.status, [node.accepted for node in watch.nodes]))) != self._progress:
            self._progress, self._moved_at = latest, time.monotonic()
        elif time.monotonic() - self._moved_at > _STALL_SECONDS:
            logs = self._layout.folder / "logs"
            raise PrimeError(f"The run has not moved for {_STALL_SECONDS // 60} minutes. The logs are in {logs}.")
        return fresh and bool(exited) and self._has_room() and self._is_settled(watch)

    def _owed_workers(self, watch: Watch, pool_id: int) -> list[str]:
        owners = {name: self._layout.key(name).address for name in self._layout.workers}
        return [
            name
            for name, owner in owners.items()
            if watch.chain.claimed(pool_id, owner) < sum(node.earned for node in watch.nodes if node.owner == owner)
        ]

    def _is_settled(self, watch: Watch) -> bool:
        status = watch.status
        if status is None or status.state != "finished" or status.queue or status.leases_coming or status.unsettled:
            return False
        if status.unsettled_replays:
            return False
        if any(node.submitted > node.accepted + node.rejected + node.fraud for node in watch.nodes):
            return False  # it came in after the status was read
        try:
            cases = watch.chain.open_cases(status.pool_id)
            ahead_seconds = max((case.deadline for case in cases), default=0) - watch.chain.time()
            # Moving time sooner would put an accusation that is still on its way past the age limit on evidence.
            all_opened = all(node.open_case or not node.may_work for node in self._accused(watch))
            if ahead_seconds > _LONGEST_REAL_WAIT_SECONDS and all_opened:
                waiting_for = "appeal" if cases[0].status is CaseStatus.OPEN else "ruling"
                self._view.say(f"Moving the chain's clock past the {waiting_for} window")
                advance_time(self._layout.rpc_url, ahead_seconds + 1)
        except ChainUnavailable:
            return False
        return not cases and not status.accusations

    def _accused(self, watch: Watch) -> list[Node]:
        return [found for node in watch.nodes if node.fraud and (found := watch.chain.node(node.address))]

    def _claim(self, worker: str, pool_id: int) -> None:
        give_up_at = time.monotonic() + _CLAIM_SECONDS
        while True:
            try:
                return self._run(self._layout.claim_command(worker, pool_id))
            except PrimeError:  # the relay or the chain may be restarting
                if time.monotonic() > give_up_at:
                    raise

    def restart_dead(self) -> None:
        if self._has_room():
            self._announce_restarts(self._supervisor.restart_dead())

    def _has_room(self) -> bool:
        """A role that a full disk has ended would only fail again, and its log could not say why."""
        was_full, self._disk_is_full = self._disk_is_full, shutil.disk_usage(self._layout.folder).free < _ROOM_BYTES
        if self._disk_is_full and not was_full:
            self._view.say(f"The disk that holds {self._layout.folder} is full. Free some space, and the run goes on.")
        return not self._disk_is_full

    def _announce_restarts(self, restarted: list[Child]) -> None:
        for child in restarted:
            self._view.say(f"{child.name} stopped, and was started again")
            self._directory_is_stale = True
        if self._directory_is_stale and self._directory:
            with suppress(OSError):  # the next tick tries again
                self._write_directory()

    def _write_directory(self) -> None:
        processes = [
            {
                "role": child.role,
                "name": child.name,
                "pid": child.process.pid if child.process else None,
                "metrics_url": f"http://127.0.0.1:{child.metrics_port}/metrics",
            }
            for child in self._supervisor.children
        ]
        content = json.dumps(self._directory | {"processes": processes}, indent=2)
        write_atomically(self._layout.folder / "devnet.json", content.encode())
        self._directory_is_stale = False

    def _wait(self, condition: Callable[[], bool], tick_seconds: float = _TICK_SECONDS) -> None:
        while not condition():
            if self._stop.wait(tick_seconds):
                raise Interrupted
            self.restart_dead()

    def _run(self, command: Sequence[str]) -> None:
        """Runs a command to its end. Its last line of output is the error, if it fails."""
        with tempfile.TemporaryFile() as output:
            process = spawn(command, output, self._layout.environment())
            try:
                self._wait(lambda: process.poll() is not None, tick_seconds=0.1)
            finally:
                process.kill()
                process.wait()
            if process.returncode:
                output.seek(0)
                text = output.read().decode(errors="replace").strip()
                raise PrimeError(last_error(text).strip() or f"{Path(command[0]).name} was killed.")


def _accepts(port: int) -> bool:
    try:
        socket.create_connection(("127.0.0.1", port), timeout=1).close()
    except OSError:
        return False
    return True
