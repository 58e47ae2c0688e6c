"""`prime-worker start`: find the pool, accept its rules, stake if need be, and run the daemon."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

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
from prime_node.commands.remote_owner import await_stake
from prime_node.daemon import run_daemon
from prime_node.machine.fitness import describe_hardware, machine_checks, wallet_checks
from prime_node.machine.hardware import read_gpus
from prime_node.metrics import GpuCollector
from prime_node.pay.roots import FalseRoot, RootAudit
from prime_node.pool.membership import PoolMember, advise_gas, describe_offer
from prime_node.pool.rules import accept_rules, fetch_rules
from prime_node.settings import WorkerSettings
from prime_node.state.activity import State
from prime_node.state.folder import StateFolder
from prime_node.state.startup import Startup
from prime_node.work.generator import EngineFactory, Generator, open_engine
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
            # Only `_prepare` holds the owner's key, so no variable refers to it once the node talks to peers.
            with ExitStack() as starting:
                ready = self._prepare(stack, starting, stop)
            if ready:
                run_daemon(*ready, self.packer, stop)

    def _prepare(
        self, stack: ExitStack, starting: ExitStack, stop: threading.Event
    ) -> tuple[PoolMember, Generator] | None:
        """What it puts on `starting` ends before the daemon runs, and what it puts on `stack` after."""
        state = StateFolder(self.settings.state_dir)
        # A node that has run before starts without the wallet, even if its command line still names the file.
        has_run = state.ledger_path.exists() or state.rules_path.exists()
        owner = self._owner() if self.wallet and not has_run else self.remote_owner
        profile = find_profile(self.settings, self.network, state)
        refuse_other_deployment(profile, state)
        key = state.node_key()
        stack.enter_context(own_folder(state.path))
        startup = stack.enter_context(closing(Startup(state)))
        if not self.dry_run:
            starting.enter_context(Chore("report", startup.save))
        chain = stack.enter_context(Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS))
        if self.metrics_port is not None:
            REGISTRY.register(GpuCollector(self.settings.gpus))
            watch_disk(state.path)
            serve_metrics(self.metrics_port)

        wait = partial(self._wait, startup, stop)
        node = wait("Reading the node's stake", lambda: chain.node(key.address))
        if node:
            self._check_node(node, owner, state)
            if not state.ledger_path.exists():
                log.warning("this staked node has no ledger", path=str(state.ledger_path), detail=_LOST_LEDGER)
        else:
            startup.set(State.STARTING, "Opening the wallet, which may ask for its password.")
            owner = owner or self._owner()
            wait("Verifying the contracts", lambda: verify_deployment(chain))
        pool_id = node.pool_id if node else profile.pool_id
        pool, rules = wait(
            "Reading the pool and its rules",
            lambda: (found := chain.choose_pool(pool_id), fetch_rules(found, state, key)),
        )
        accept_rules(pool, rules)
        disk_cap(rules, self.settings.max_disk_gib)
        parameters = wait("Reading the contracts' parameters", chain.parameters)

        make_engine = partial(open_engine, self.engine_factory, self.settings, rules)
        generator = Generator(make_engine, rules, self.settings.batch_groups)
        stack.callback(generator.release)
        if node is None:
            startup.set(State.STARTING, "Opening the engine.")
            # A broken engine ends the command only here. Once staked, the node must stay up to answer cases.
            on_gpu = generator.engine().device_class == "cuda"
            offer = describe_offer(pool, rules, parameters, wait("Reading the arbiter", chain.arbiter))
            payer = owner or self._owner()
            hardware = wait(
                "Checking the machine and the wallet", lambda: self._fit(chain, pool, rules, state, payer, on_gpu)
            )
            try:
                wait("Checking the pool's roots", partial(RootAudit(chain, state).finish, pool))
            except FalseRoot as error:
                raise PrimeError(f"Nothing was staked. {error} Choose another pool.") from None
            startup.set(State.STARTING, "Asking the owner to agree to the stake.")
            self._agree(f"{offer}\nOwner    {payer.address}\nNode     {key.address}")
        if self.dry_run:
            print(f"Dry run: nothing was sent.{f' {key.address} is already staked.' if node else ''}")
        if self.dry_run or stop.is_set():
            return None
        try:
            state.remember(profile.model_copy(update={"pool_id": pool.id}))
            write_atomically(state.rules_path, rules.encode())
        except OSError as error:
            if node is None:
                raise
            log.warning("cannot save the node's settings", cause=error.strerror)  # it must still answer cases
        if node is None:
            state.forget_work()
            try:
                node = wait("Staking", lambda: _join(chain, pool, payer, key, hardware))
            except Unsent as unsent:
                node = await_stake(chain, unsent.key, key.address, pool.id, state, startup, stop)
        if pool.slash_bps and not wait("Reading the node's gas", lambda: chain.gas_balance(key.address)):
            log.info("advice", detail=advise_gas(key.address))
        log.info("started", node=key.address, owner=node.owner, pool=pool.id, state_dir=str(state.path))
        return PoolMember(self.settings, state, key, chain, parameters, pool, rules, node), generator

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
        if self.remote_owner:
            return self.remote_owner
        if self.wallet is None:
            raise PrimeError(
                "This node has no stake yet. Pass the wallet that pays it: --wallet FILE, or --unsigned --from ADDRESS"
            )
        with _interruptible():
            return load_wallet(self.wallet, self.password_file)

    def _check_node(self, node: Node, owner: Key | None, state: StateFolder) -> None:
        if node.status is NodeStatus.WITHDRAWN:
            raise PrimeError(f"The node in {state.path} has withdrawn, and cannot join again. Pass a new --state-dir.")
        if self.settings.pool not in (None, node.pool_id):
            raise PrimeError(f"The node in {state.path} is staked in pool {node.pool_id}. Pass a new --state-dir.")
        if owner and owner.address != node.owner:
            raise PrimeError(f"The node in {state.path} belongs to {node.owner}. Pass a new --state-dir.")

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
        if self.yes or self.dry_run or self.remote_owner:  # who agrees by signing
            return
        try:
            with _interruptible():
                answer = input("Stake and start? [y/N] ")
        except EOFError:
            answer = ""
        if answer.strip().lower() not in ("y", "yes"):
            raise PrimeError(f"Nothing was staked.{'' if sys.stdin.isatty() else ' To agree in advance, pass --yes.'}")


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
