"""Connects a trainer to its ranks, its pool and its orchestrator."""

import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_common.p2p.client import Link, Unreachable
from prime_common.protocol.base import Hash
from prime_common.protocol.leases import run_url
from prime_common.protocol.messages import GetRules, ReplyT, Request
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.runtime.files import own_folder
from prime_common.runtime.metrics import serve_metrics
from prime_common.runtime.retrying import wait_for
from prime_common.runtime.run import RunSettings
from prime_common.runtime.wallets import load_wallet
from prime_common.shardcast import serve
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.pool_terms import require_current
from prime_trainer.daemon import Trainer
from prime_trainer.evaluating.examining import RunFollower
from prime_trainer.islands.addresses import interface_address
from prime_trainer.islands.settings import IslandSettings
from prime_trainer.job import Job
from prime_trainer.learning.ranks import join_ranks
from prime_trainer.preparing import read_prepared_rules
from prime_trainer.records.metrics import open_metrics
from prime_trainer.supply.islands import IslandSupply, StoreUrls
from prime_trainer.supply.pool import PoolSupply
from prime_trainer.supply.publisher import Leader, Orchestrator

log = structlog.get_logger()

_ORIGIN_MBPS = 100_000  # its one client is the orchestrator, and the run waits for it


def start_trainer(
    job: Job,
    wallet: Path,
    password_file: Path | None,
    metrics_port: int | None,
    stop: threading.Event,
    islands: IslandSettings | None = None,
) -> None:
    """Only rank 0 opens the wallet, the ports and the network."""
    run = job.run
    with join_ranks(job.settings.device) as ranks, ExitStack() as stack:
        leader = metrics = urls = None
        if ranks.leads:
            key = load_wallet(wallet, password_file)
            rules = read_prepared_rules(job, key)
            stack.enter_context(own_folder(run.dir / "trainer"))
            serve_metrics(metrics_port)
            if port := job.settings.origin_port:
                stack.enter_context(serve(run.store_path, job.settings.origin_host, port, _ORIGIN_MBPS))
            if link := _connect(stack, run, rules, key, stop):
                leader = Leader(key, link)
                metrics = stack.enter_context(closing(open_metrics(job)))
                urls = _serve_island(stack, run, islands, link) if islands else None
        if not ranks.share(leader is not None):
            return
        with suppress(Cancelled):  # while an island catches up
            supply = IslandSupply(job, ranks, leader, stop, urls) if islands else PoolSupply(job, ranks, leader, stop)
            Trainer(job, ranks, supply, metrics, stop, islands).run()


def _serve_island(stack: ExitStack, run: RunSettings, islands: IslandSettings, link: Orchestrator) -> StoreUrls:
    server = stack.enter_context(serve(run.store_path, interface_address(islands.interface), 0, _ORIGIN_MBPS))
    origin = islands.origin_url or ""
    return StoreUrls(server.url, run_url(origin, link.rules_hash) if isinstance(link, _RunLink) else origin)


def start_examiner(
    job: Job, wallet: Path, password_file: Path | None, metrics_port: int | None, stop: threading.Event
) -> None:
    if not job.settings.eval_apart:
        raise PrimeError("This run's trainer evaluates by itself. Set [trainer] eval_apart = true for both commands.")
    key = load_wallet(wallet, password_file)
    rules = read_prepared_rules(job, key)
    with own_folder(job.run.dir / "trainer" / "examiner") as folder, ExitStack() as stack:
        serve_metrics(metrics_port)
        if link := _connect(stack, job.run, rules, key, stop):
            try:
                RunFollower(job, folder, link, stop).run()
            except Cancelled:
                log.info("stopped")


def _connect(stack: ExitStack, run: RunSettings, rules: Rules, key: Key, stop: threading.Event) -> Orchestrator | None:
    chain = stack.enter_context(Chain(load_deployment(run.deployment), run.rpc_urls))
    try:
        pool = wait_for("the chain", lambda: chain.choose_pool(run.pool), ChainUnavailable, stop)
    except Cancelled:
        return None  # the other ranks must still be told
    require_current(chain, pool, rules, run.rules_path)
    latest = chain.follow_pool(pool)
    link = stack.enter_context(Link(key, latest.orchestrator, lambda: latest().endpoints))
    if pool.steward is None:
        return link
    with suppress(Cancelled):
        wait_for("the orchestrator", lambda: _require_served(link, rules, stop), Unreachable, stop)
        return _RunLink(link, rules.hash())
    return None


def _require_served(link: Link, rules: Rules, stop: threading.Event) -> None:
    if (reply := link.call_until(GetRules(), stop)) is None or reply.rules != rules:
        raise Unreachable("It has yet to settle the pool's earlier run, or to be started with this run's config.")


@dataclass(frozen=True)
class _RunLink:
    """Names the run in each request, so that a trainer that is left running cannot touch the pool's next one."""

    link: Link
    rules_hash: Hash

    def call_until(self, request: Request[ReplyT], stop: threading.Event) -> ReplyT | None:
        return self.link.call_until(request.model_copy(update={"rules_hash": self.rules_hash}), stop)
