"""`prime-worker start`: guard the folder's stakes, add one if the owner asks and agrees, and run the daemon."""

import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog
from prometheus_client import REGISTRY

from prime_common.engines import choose_engine
from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.signing import Key
from prime_common.runtime.files import own_folder
from prime_common.runtime.metrics import serve_metrics, watch_disk
from prime_common.runtime.retrying import Chore
from prime_contracts.client import Chain
from prime_contracts.records import Node, NodeStatus
from prime_node.commands.connecting import find_profile, refuse_other_deployment, trusted_rpc_urls
from prime_node.commands.consent import Owner
from prime_node.commands.gas import refill_gas
from prime_node.commands.joining import Joining
from prime_node.commands.site import Site
from prime_node.daemon import Daemon
from prime_node.machine.fitness import check_run
from prime_node.metrics import GpuCollector
from prime_node.pool.membership import PoolMember
from prime_node.pool.runs import Runs
from prime_node.settings import WorkerSettings
from prime_node.stake import answer_cases
from prime_node.state.activity import export_state
from prime_node.state.folder import StateFolder
from prime_node.state.startup import Startup
from prime_node.work.generator import EngineFactory
from prime_node.work.outbox import Packer, pack

log = structlog.get_logger()

_PATIENCE_SECONDS = 8
_LOST_LEDGER = (
    "Its stake and pay are safe. It starts a new ledger, counts its earnings from zero, and may have to let a few "
    "earlier leases expire."
)


@dataclass(frozen=True)
class Start:
    settings: WorkerSettings
    network: str | None = None
    wallet: Path | None = None
    password_file: Path | None = None
    yes: bool = False
    dry_run: bool = False
    metrics_port: int | None = None
    engine_factory: EngineFactory = choose_engine
    packer: Packer = pack
    remote_owner: Key | None = None  # with --unsigned

    def run(self, stop: threading.Event) -> None:
        with ExitStack() as stack, suppress(Cancelled):
            # Only `_prepare` holds the owner's key, so no variable refers to it once the node takes leases.
            with ExitStack() as starting:
                daemon = self._prepare(stack, starting, stop)
            if not self.dry_run:
                daemon.serve(stop)

    def _prepare(self, stack: ExitStack, starting: ExitStack, stop: threading.Event) -> Daemon:
        """What it puts on `starting` ends before the daemon serves a pool, and what it puts on `stack` after."""
        home = StateFolder(self.settings.state_dir)
        # A node that has run before starts without the wallet, even if its command line still names the file.
        has_run = home.ledger_path.exists() or home.rules_path.exists() or home.runs_path.exists()
        agreed = self.yes or self.dry_run or self.remote_owner is not None  # who agrees by signing
        owner = Owner(self.wallet, self.password_file, agreed, self.remote_owner)
        if self.wallet and not has_run:
            owner.key()
        profile = find_profile(self.settings, self.network, home)
        refuse_other_deployment(profile, home)
        home.node_key()
        for folder in home.stakes():
            stack.enter_context(own_folder(folder.path))
        startup = stack.enter_context(closing(Startup(home)))
        starting.callback(export_state, startup, None)
        if not self.dry_run:
            starting.enter_context(Chore("report", startup.save))
        chain = stack.enter_context(Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS))
        if self.metrics_port is not None:
            REGISTRY.register(GpuCollector(self.settings.gpus))
            watch_disk(home.path)
            serve_metrics(self.metrics_port)

        site = Site(self.settings, home, profile, chain, startup, stop, self.dry_run)
        nodes = site.wait(
            "Reading the node's stake", lambda: {one: chain.node(one.node_key().address) for one in home.stakes()}
        )
        held = {folder: node for folder, node in nodes.items() if node and node.status is not NodeStatus.WITHDRAWN}
        daemon = Daemon(home, self.settings, self.engine_factory, self.packer, stack)
        for folder in held:
            if not folder.ledger_path.exists():
                log.warning("this staked node has no ledger", path=str(folder.ledger_path), detail=_LOST_LEDGER)
        if not self.dry_run:
            self._guard_all(site, daemon, stack, {folder: node for folder, node in nodes.items() if node})
        if self.settings.gas_eth and self.wallet and not self.remote_owner:
            refill_gas(chain, owner.key, list(held.values()), self.settings, owner.consents, self.dry_run)
        if held and self.settings.pool in (None, *(node.pool_id for node in held.values())):
            if self.dry_run:
                print(f"Dry run: nothing was sent. Already staked: {', '.join(one.address for one in held.values())}.")
            return daemon

        folder = next((folder for folder, node in nodes.items() if node is None), None) or home.next_stake()
        joining = Joining(site, owner, self.yes, [node for node in nodes.values() if node], self.engine_factory)
        try:
            if node := joining.stake(folder):
                if folder not in nodes:
                    stack.enter_context(own_folder(folder.path))
                daemon.guard(self._member(site, folder, node))
        except (PrimeError, OSError) as error:
            if not held or self.dry_run or isinstance(error, Cancelled):
                raise
            print(f"{error} The node goes on with the stakes that it has.", flush=True)
        return daemon

    def _guard_all(self, site: Site, daemon: Daemon, stack: ExitStack, nodes: dict[StateFolder, Node]) -> None:
        """Withdrawn ones too, which may have pay to claim. One damaged ledger must leave no stake unguarded."""
        faults = []
        for folder, node in nodes.items():
            member = self._member(site, folder, node)
            try:
                daemon.guard(member)
            except PrimeError as error:
                faults.append(error)
                log.error("this stake cannot work", node=node.address, pool=node.pool_id, cause=str(error))
                answer_cases(member, stack)
        if faults and len(faults) == len(nodes):
            raise faults[0]

    def _member(self, site: Site, folder: StateFolder, node: Node) -> PoolMember:
        chain, key = site.chain, folder.node_key()
        pool, parameters = site.wait("Reading the pool", lambda: (chain.choose_pool(node.pool_id), chain.parameters()))
        try:
            folder.remember(site.profile.model_copy(update={"pool_id": pool.id}))
        except OSError as error:
            log.warning("cannot save the node's settings", cause=error.strerror)  # it must still answer cases
        log.info("started", node=key.address, owner=node.owner, pool=pool.id, state_dir=str(folder.path))
        runs = Runs(chain, folder, key, partial(check_run, site.home, self.settings))
        return PoolMember(self.settings, folder, key, chain, parameters, pool, node, runs)
