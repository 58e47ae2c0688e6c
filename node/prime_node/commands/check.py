"""`prime-worker check`: everything between this machine and its first pay, each fault with its fix."""

import secrets
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict

from prime_common.engines import choose_engine
from prime_common.errors import PrimeError
from prime_common.p2p.client import Link
from prime_common.protocol.base import Address
from prime_common.protocol.messages import GetRules
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.runtime.cli import print_json
from prime_common.shardcast import fetch_document
from prime_common.text import printable
from prime_contracts.build.verification import verify_deployment
from prime_contracts.client import Chain
from prime_contracts.records import Node, Pool, PoolStatus
from prime_contracts.units import format_tokens
from prime_node.commands.connecting import belongs_to, find_profile, trusted_rpc_urls
from prime_node.commands.pools import WAIT_ADVICE, propose_pool
from prime_node.machine.diagnosis import Diagnosis, diagnose
from prime_node.machine.fitness import machine_checks, wallet_checks
from prime_node.machine.hardware import Gpu, read_gpus
from prime_node.market.survey import survey_pool
from prime_node.pay.roots import FalseRoot, RootAudit
from prime_node.pool.clock import SYNC_ADVICE, read_clock
from prime_node.pool.rules import fetch_terms, needs_upgrade
from prime_node.pool.standing import obstacle_on_chain
from prime_node.settings import GIB, WorkerSettings
from prime_node.state.folder import StateFolder
from prime_node.work.generator import open_engine

_PATIENCE_SECONDS = 4
_CLOCK_SECONDS = 30
_OUTBOUND = "Allow outbound connections from this machine. If they are allowed, the fault is the pool's"


def report_checks(checks: Iterator[Diagnosis], as_json: bool) -> None:
    """Prints each line as soon as its check ends. Raises if any check failed."""
    done = []
    for found in checks:
        done.append(found)
        if not as_json:
            fix = f"\n{'':<19}Fix: {found.fix}" if found.fix else ""
            print(f"{'ok' if found.ok else 'FAIL':<6}{found.name:<13}{found.detail}{fix}", flush=True)
    failed = [found.name for found in done if not found.ok]
    if as_json:
        print_json({"ok": not failed, "checks": [asdict(found) for found in done]})
    if failed:
        raise PrimeError(f"These checks failed, and each names its fix: {', '.join(failed)}.")


def run_checks(settings: WorkerSettings, network: str | None, owner: Address | None) -> Iterator[Diagnosis]:
    """A check that depends on a failed one is left out."""
    state = StateFolder(settings.state_dir)
    profile = find_profile(settings, network, state)
    gpus: list[Gpu] = []
    try:
        gpus = read_gpus(settings.gpus)
        cards = ", ".join(f"{gpu.index}: {gpu.name}, {(gpu.memory_bytes or 0) / GIB:.0f} GiB" for gpu in gpus)
        yield Diagnosis("gpus", True, cards or "no NVIDIA GPU is visible, so the node would run on the CPU")
    except PrimeError as error:
        yield Diagnosis("gpus", False, "NVML cannot read them", str(error))

    with Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS) as chain:
        try:
            chain.parameters()
            nodes = {folder: node for folder in state.stakes() if (node := chain.node(folder.node_key().address))}
            if not nodes or settings.pool not in (None, *(node.pool_id for node in nodes.values())):
                verify_deployment(chain)
        except PrimeError as error:
            yield Diagnosis(
                "chain", False, f"cannot use the contracts on chain {profile.deployment.chain_id}", str(error)
            )
            return
        yield Diagnosis("chain", True, f"chain id {profile.deployment.chain_id} has the deployment's contracts")
        if belongs_to(profile, state) and not state.ledger_path.exists():
            state.remember(profile.model_copy(update={"pool_id": None}))
        owner, held = owner or next((node.owner for node in nodes.values()), None), [n.pool_id for n in nodes.values()]
        try:
            if settings.pool == "auto":
                pool = propose_pool(chain, settings, state, owner, held).listing.pool
            else:
                pool = chain.choose_pool(held[-1] if held and settings.pool is None else profile.pool_id)
        except PrimeError as error:
            yield Diagnosis("pool", False, "no pool is chosen", str(error))
            return
        folder = {node.pool_id: folder for folder, node in nodes.items()}.get(pool.id)
        listing = survey_pool(chain, pool)
        detail = (
            f"pool {pool.id} is {pool.status}, with {format_tokens(listing.escrow_left)} SWARM in escrow for new work"
        )
        yield diagnose("pool", pool.status is not PoolStatus.CLOSED, detail, "Choose another: prime-worker pools")
        prospect = listing.for_owner(owner)
        yield diagnose(
            "earning", prospect.may_earn or settings.wait, f"{prospect.state}. {prospect.detail}", WAIT_ADVICE
        )
        if not pool.steward:  # a steward builds each root itself
            yield _roots(chain, pool, folder or state)
        yield from _funds(chain, pool, nodes[folder] if folder else None, owner)
        yield from _run_checks(chain, pool, state, settings, gpus)


def _run_checks(
    chain: Chain, pool: Pool, state: StateFolder, settings: WorkerSettings, gpus: list[Gpu]
) -> Iterator[Diagnosis]:
    # A throwaway key, so that the orchestrator does not take this check for the node's daemon.
    key = Key(secrets.token_bytes(32))
    yield from _orchestrator(pool, key, min(_CLOCK_SECONDS, chain.parameters().clock_skew))
    yield _relays(pool)
    try:
        terms = fetch_terms(chain, pool, state, key)
    except PrimeError as error:
        yield Diagnosis("rules", False, "the node cannot accept them", str(error))
        return
    yield Diagnosis("rules", True, "they match the chain, and put no honest worker's stake at risk")
    yield _engine(settings, terms.rules, gpus)
    yield from machine_checks(pool, terms, gpus, state, settings)


def _roots(chain: Chain, pool: Pool, state: StateFolder) -> Diagnosis:
    audit = RootAudit(chain, state)
    try:
        audit.finish(pool)
    except FalseRoot as error:
        return Diagnosis("roots", False, printable(str(error)[:500]), "Claim any pay now, and choose another pool.")
    except PrimeError as error:
        detail = f"cannot check epoch {audit.checked.epochs + 1}. {printable(str(error)[:500])}"
        return Diagnosis("roots", False, detail, "Try again. If its pay roll stays missing, choose another pool.")
    return Diagnosis("roots", True, f"what is settled covers every claim under its {audit.checked.epochs} roots")


def _funds(chain: Chain, pool: Pool, node: Node | None, owner: Address | None) -> Iterator[Diagnosis]:
    if node:
        obstacle = obstacle_on_chain(pool, node)
        detail = f"{node.address} is {node.status}, with {format_tokens(node.stake)} SWARM"
        yield diagnose("stake", node.may_work, detail, obstacle[1] if obstacle else "")
        detail = f"the node needs none to work; its owner holds {format_tokens(chain.gas_balance(node.owner))} ETH"
        yield Diagnosis("gas", True, detail)
    elif owner:
        yield from wallet_checks(chain, pool, owner)
    else:
        yield Diagnosis("stake", False, "this node has no stake yet", "Pass --wallet FILE to check its SWARM and gas.")


def _orchestrator(pool: Pool, key: Key, tolerance_seconds: int) -> Iterator[Diagnosis]:
    try:
        with Link(key, pool.orchestrator, lambda: pool.endpoints) as link:
            link.call(GetRules())
            # The second call has no handshake in it, so it times the path alone.
            clock = read_clock(link)
    except PrimeError as error:
        cause = printable(str(error)[:500])
        if needs_upgrade(error):  # the error says which side must upgrade
            yield Diagnosis("orchestrator", False, "it runs another release", cause)
        else:
            yield Diagnosis("orchestrator", False, cause, f"{_OUTBOUND}.")
        return
    yield Diagnosis("orchestrator", True, f"it answers in {clock.round_trip_seconds * 1000:.0f} ms")
    yield diagnose("clock", clock.is_within(tolerance_seconds), clock.describe(), SYNC_ADVICE)


def _relays(pool: Pool) -> Diagnosis:
    causes = []
    for url in pool.relays:
        try:
            fetch_document([url], pool.run_hash)
        except PrimeError as error:
            causes.append(printable(str(error)[:200]))
    working = len(pool.relays) - len(causes)
    return diagnose(
        "relays", working > 0, f"{working} of {len(pool.relays)} answer. {' '.join(causes)}".strip(), f"{_OUTBOUND}."
    )


def _engine(settings: WorkerSettings, rules: Rules, gpus: list[Gpu]) -> Diagnosis:
    try:
        with closing(open_engine(choose_engine, settings, rules)) as engine:
            detail, idle_gpu = f"{engine.name} on {engine.device_class}", bool(gpus) and engine.device_class == "cpu"
    except PrimeError as error:
        return Diagnosis("engine", False, "none can serve this pool", str(error))
    return diagnose("engine", not idle_gpu, detail, "PyTorch does not see the GPU. Install its CUDA build.")
