"""`prime-worker start`: guard the folder's stakes, add one if the owner asks and agrees, and run the daemon."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import structlog
from prometheus_client import REGISTRY

from prime_common.engines import choose_engine
from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.runtime.files import own_folder, write_atomically
from prime_common.runtime.metrics import serve_metrics, watch_disk
from prime_common.runtime.retrying import Chore, wait_for
from prime_common.runtime.wallets import load_wallet
from prime_common.shardcast import Unavailable
from prime_contracts.build.verification import verify_deployment
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Hardware, Node, NodeStatus, Pool, PoolStatus
from prime_contracts.unsigned import Unsent
from prime_node.commands.connecting import find_profile, refuse_other_deployment, trusted_rpc_urls
from prime_node.commands.gas import agree_on_gas, refill_gas, send_gas
from prime_node.commands.remote_owner import await_stake
from prime_node.daemon import Daemon
from prime_node.machine.fitness import check_run, describe_hardware, machine_checks, wallet_checks
from prime_node.machine.hardware import read_gpus
from prime_node.metrics import GpuCollector
from prime_node.pay.roots import FalseRoot, RootAudit
from prime_node.pool.membership import PoolMember, describe_offer
from prime_node.pool.rules import accept_rules, fetch_rules
from prime_node.pool.runs import Runs
from prime_node.settings import WorkerSettings
from prime_node.state.activity import State
from prime_node.state.disk import Disk
from prime_node.state.folder import Profile, StateFolder
from prime_node.state.startup import Startup
from prime_node.work.generator import EngineFactory, open_engine
from prime_node.work.outbox import Packer, pack
from prime_node.work.weights import disk_cap

log = structlog.get_logger()
T = TypeVar("T")

_PATIENCE_SECONDS = 8
_PASSING = (ChainUnavailable, Unavailable)
_LOST_LEDGER = (
    "Its stake and pay are safe. It starts a new ledger, counts its earnings from zero, and may have to let a few "
    "earlier leases expire."
)


class _Wait(Protocol):
    def __call__(self, doing: str, attempt: Callable[[], T], /) -> T: ...


@dataclass(frozen=True)
class _Site:
    """What the steps of one start share."""

    home: StateFolder
    profile: Profile
    chain: Chain
    startup: Startup
    wait: _Wait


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
        has_run = home.ledger_path.exists() or home.rules_path.exists()
        owner = self.remote_owner or (self._owner() if self.wallet and not has_run else None)
        profile = find_profile(self.settings, self.network, home)
        refuse_other_deployment(profile, home)
        home.node_key()
        for folder in home.stakes():
            stack.enter_context(own_folder(folder.path))
        startup = stack.enter_context(closing(Startup(home)))
        if not self.dry_run:
            starting.enter_context(Chore("report", startup.save))
        chain = stack.enter_context(Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS))
        if self.metrics_port is not None:
            REGISTRY.register(GpuCollector(self.settings.gpus))
            watch_disk(home.path)
            serve_metrics(self.metrics_port)

        site = _Site(home, profile, chain, startup, partial(self._wait, startup, stop))
        nodes = site.wait(
            "Reading the node's stake", lambda: {one: chain.node(one.node_key().address) for one in home.stakes()}
        )
        past = [node for node in nodes.values() if node]
        held = {folder: node for folder, node in nodes.items() if node and node.status is not NodeStatus.WITHDRAWN}
        if owner:
            _check_owner(owner, past, home)
        daemon = Daemon(Disk(home, self.settings.max_disk_gib), self.engine_factory, self.packer, stack)
        for folder, node in nodes.items():
            if folder in held and not folder.ledger_path.exists():
                log.warning("this staked node has no ledger", path=str(folder.ledger_path), detail=_LOST_LEDGER)
            if node and not self.dry_run:  # a withdrawn one too, which may have pay to claim
                daemon.guard(self._member(site, folder, node))
        if self.settings.gas_eth and self.wallet and not self.remote_owner:
            refill_gas(chain, self._owner, list(held.values()), self.settings, self._consents, self.dry_run)
        if held and self.settings.pool in (None, *(node.pool_id for node in held.values())):
            if self.dry_run:
                print(f"Dry run: nothing was sent. Already staked: {', '.join(one.address for one in held.values())}.")
            return daemon

        folder = next((folder for folder, node in nodes.items() if node is None), None) or home.next_stake()
        try:
            if node := self._stake(site, folder, owner, past, stop):
                if folder not in nodes:
                    stack.enter_context(own_folder(folder.path))
                daemon.guard(self._member(site, folder, node))
        except (PrimeError, OSError) as error:
            if not held or self.dry_run or isinstance(error, Cancelled):
                raise
            log.warning("no stake was added, and the node goes on with those that it has", cause=str(error))
        return daemon

    def _member(self, site: _Site, folder: StateFolder, node: Node) -> PoolMember:
        chain, key = site.chain, folder.node_key()
        pool, parameters = site.wait("Reading the pool", lambda: (chain.choose_pool(node.pool_id), chain.parameters()))
        try:
            folder.remember(site.profile.model_copy(update={"pool_id": pool.id}))
        except OSError as error:
            log.warning("cannot save the node's settings", cause=error.strerror)  # it must still answer cases
        log.info("started", node=key.address, owner=node.owner, pool=pool.id, state_dir=str(folder.path))
        runs = Runs(folder, key, partial(check_run, self.settings))
        return PoolMember(self.settings, folder, key, chain, parameters, pool, node, runs)

    def _stake(
        self, site: _Site, folder: StateFolder, owner: Key | None, past: list[Node], stop: threading.Event
    ) -> Node | None:
        """Checks a pool, asks the owner, and stakes the folder's node in it. None after a dry run."""
        chain, wait, pool_id = site.chain, site.wait, site.profile.pool_id
        # A service repeats its command line at every start, so `--yes` never agrees to a second stake in one pool.
        again = bool(past) and self.settings.pool in (None, *(node.pool_id for node in past))
        if again and (self.yes or self.settings.pool is None):
            raise PrimeError(
                f"The node in {site.home.path} has withdrawn from pool {pool_id}. To stake there again, pass "
                f"--pool {pool_id} without --yes."
            )
        site.startup.set(State.STARTING, "Opening the wallet, which may ask for its password.")
        owner, key = owner or self._owner(), folder.node_key()
        _check_owner(owner, past, site.home)
        wait("Verifying the contracts", lambda: verify_deployment(chain))
        pool, rules = wait(
            "Reading the pool and its rules",
            lambda: (found := chain.choose_pool(pool_id), fetch_rules(found, folder, key)),
        )
        accept_rules(pool, rules)
        disk_cap(rules, self.settings.max_disk_gib)
        parameters = wait("Reading the contracts' parameters", chain.parameters)
        site.startup.set(State.STARTING, "Opening the engine.")
        # A broken engine ends the command only here. Once staked, the node must stay up to answer cases.
        with closing(open_engine(self.engine_factory, self.settings, rules)) as engine:
            on_gpu = engine.device_class == "cuda"
        offer = describe_offer(pool, rules, parameters, wait("Reading the arbiter", chain.arbiter))
        hardware = wait(
            "Checking the machine and the wallet", partial(self._fit, chain, pool, rules, site.home, owner, on_gpu)
        )
        try:
            wait("Checking the pool's roots", partial(RootAudit(chain, folder).finish, pool))
        except FalseRoot as error:
            raise PrimeError(f"Nothing was staked. {error} Choose another pool.") from None
        site.startup.set(State.STARTING, "Asking the owner to agree to the stake.")
        self._agree(f"{offer}\nOwner    {owner.address}\nNode     {key.address}")
        gas = wait("Offering gas", partial(agree_on_gas, chain, key.address, self.settings, self._consents))
        if self.dry_run:
            print("Dry run: nothing was sent.")
            return None
        if stop.is_set():
            raise Cancelled
        folder.remember(site.profile.model_copy(update={"pool_id": pool.id}))
        write_atomically(folder.rules_path, rules.encode())
        folder.forget_work()
        try:
            node = wait("Staking", partial(_join, chain, pool, owner, key, hardware))
        except Unsent as unsent:
            send_gas(chain, owner, gas)
            return await_stake(chain, unsent.key, key.address, pool.id, folder, site.startup, stop)
        wait("Sending the node its gas", partial(send_gas, chain, owner, gas))
        return node

    def _wait(self, startup: Startup, stop: threading.Event, doing: str, attempt: Callable[[], T]) -> T:
        def reported() -> T:
            try:
                return attempt()
            except _PASSING as error:
                startup.set(State.WAITING, f"{doing} failed, and is tried again. {error}")
                raise

        if self.dry_run:
            return attempt()
        startup.set(State.STARTING, f"{doing}.")
        return wait_for("the chain or the pool", reported, _PASSING, stop, limit_seconds=15)

    def _owner(self) -> Key:
        if self.wallet is None:
            raise PrimeError(
                "This node has no stake yet. Pass the wallet that pays it: --wallet FILE, or --unsigned --from ADDRESS"
            )
        with _interruptible():
            return load_wallet(self.wallet, self.password_file)

    def _fit(self, chain: Chain, pool: Pool, rules: Rules, state: StateFolder, owner: Key, on_gpu: bool) -> Hardware:
        """Raises if this machine or wallet cannot serve the pool, because a stake takes long to get back."""
        if pool.status is not PoolStatus.OPEN:
            raise PrimeError(f"Pool {pool.id} is {pool.status}, so it takes no new node. Choose another with --pool.")
        gpus = read_gpus(self.settings.gpus) if on_gpu else []
        checks = (
            *machine_checks(pool, rules, gpus, state, self.settings),
            *wallet_checks(chain, pool, owner.address),
        )
        if faults := [f"{check.name}: {check.detail}. {check.fix}" for check in checks if not check.ok]:
            raise PrimeError(f"Nothing was staked. {' '.join(faults)}")
        return describe_hardware(gpus, state)

    def _agree(self, offer: str) -> None:
        print(offer, flush=True)
        if not self._consents("Stake and start?"):
            raise PrimeError(f"Nothing was staked.{'' if sys.stdin.isatty() else ' To agree in advance, pass --yes.'}")

    def _consents(self, question: str) -> bool:
        if self.yes or self.dry_run or self.remote_owner:  # who agrees by signing
            return True
        try:
            with _interruptible():
                return input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        except EOFError:
            return False


def _check_owner(owner: Key, nodes: list[Node], home: StateFolder) -> None:
    if other := next((node.owner for node in nodes if node.owner != owner.address), None):
        raise PrimeError(f"The node in {home.path} belongs to {other}. Pass a new --state-dir.")


def _join(chain: Chain, pool: Pool, owner: Key, key: Key, hardware: Hardware) -> Node:
    """Safe to repeat: a join whose receipt was lost shows on chain."""
    if chain.node(key.address) is None:
        receipt = chain.join(owner, key, pool.id, pool.min_stake, hardware)
        log.info("staked", node=key.address, stake=str(pool.min_stake), transaction=receipt.tx_hash)
    if (node := chain.node(key.address)) is None:
        raise ChainUnavailable("The chain does not show the stake yet.")
    return node


@contextmanager
def _interruptible() -> Iterator[None]:
    """At a prompt there is nothing to drain, so a signal ends the command at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
