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
from typing import Any

import httpx

from prime_common.errors import PrimeError
from prime_common.runtime.config import read_toml
from prime_common.runtime.files import write_atomically
from prime_common.runtime.logs import configure_logs
from prime_contracts.client import Chain
from prime_contracts.deployment import Deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.rpc.urls import public_part
from prime_devnet.chain_setup import deploy_contracts, open_pool
from prime_devnet.islands import furnish_islands
from prime_devnet.layout import Layout
from prime_devnet.plan import PLAN_FILE, choose_ports, save_plan
from prime_devnet.referee import Referee, Stalled
from prime_devnet.report import build_report
from prime_devnet.run_config import choose_sections, share_sidecars, start_afresh, write_config
from prime_devnet.supervisor import Child, Supervisor, last_error, spawn
from prime_devnet.view import View
from prime_devnet.watching import Watch

_TICK_SECONDS = 0.5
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
        self._earned_at_claim: dict[str, int] = {}

    def start(self) -> Deployment:
        layout = self._layout
        sections = choose_sections(layout)
        if (layout.folder / PLAN_FILE).exists():
            self._view.say(f"Resuming the run in {layout.folder}. For a new run, choose another --dir.")
        else:
            start_afresh(layout)
        write_config(layout, sections)
        self._view.say(f"Preparing {sections['run']['model']}")
        layout.key("trainer")
        self._run([sys.executable, "-m", "prime_devnet.model_setup", str(layout.config), str(layout.wallet("trainer"))])
        save_plan(layout.folder, layout.plan)
        share_sidecars(layout)
        furnish_islands(layout)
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
        lease_seconds = read_toml(self._layout.config)["orchestrator"]["lease_seconds"]
        referee = Referee(self._layout, watch, self._view, lease_seconds)
        try:
            report = self._play_out(watch, referee)
        except Stalled as stalled:
            if watch.status:
                self._publish(build_report(self._layout, watch, referee.stopped, str(stalled)))
            raise
        self._publish(report)

    def _play_out(self, watch: Watch, referee: Referee) -> dict[str, Any]:
        # A slow worker can hand in a last group while the owners claim, and a relay can lack the last pay roll.
        while True:
            self._wait(lambda: self._is_over(watch, referee))
            assert watch.status is not None
            try:
                if not (owed := self._owed(watch, watch.status.pool_id)):
                    return build_report(self._layout, watch, referee.stopped, referee.impasse)
            except ChainUnavailable:
                continue
            for name in owed:
                self._claim(name, watch.status.pool_id)
            watch.reread_events()

    def _publish(self, report: dict[str, Any]) -> None:
        write_atomically(self._layout.folder / "report.json", json.dumps(report, indent=2).encode())
        self._view.summarise(report)

    def _is_over(self, watch: Watch, referee: Referee) -> bool:
        trainers = [child for child in self._supervisor.children if child.may_finish]
        exited = [child for child in trainers if child.finished]
        fresh = watch.update()
        if fresh and watch.status and watch.status.state != "finished":
            self._announce_restarts(self._supervisor.restart(exited))  # a trainer also exits 0 on SIGTERM
        self._view.show(watch)
        referee.note_progress()
        return fresh and self._has_room() and referee.is_over(len(exited) == len(trainers))

    def _owed(self, watch: Watch, pool_id: int) -> list[str]:
        """The workers and validators that have pay to claim."""
        if not self._layout.pays:
            return []
        # After a restore a claim can bring more than the books show, which would hide pay that came later.
        earned = {name: watch.earned(payee) for payee, name in self._layout.names.items()}
        grown = {name for name, before in self._earned_at_claim.items() if earned[name] > before}
        names = self._layout.names.items()
        owed = [name for payee, name in names if name in grown or watch.chain.claimed(pool_id, payee) < earned[name]]
        self._earned_at_claim |= {name: earned[name] for name in owed}
        return owed

    def _claim(self, name: str, pool_id: int) -> None:
        give_up_at = time.monotonic() + _CLAIM_SECONDS
        while True:
            try:
                return self._run(self._layout.claim_command(name, pool_id))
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
