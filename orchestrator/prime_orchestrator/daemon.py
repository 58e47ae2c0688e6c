"""Checks a run against its pool, and serves it until stopped."""

import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import structlog
from prometheus_client import Counter

from prime_common import shardcast
from prime_common.environments import Dataset, DataSettings, Prompter
from prime_common.environments.pinning import check_plug_ins
from prime_common.errors import Cancelled, PrimeError
from prime_common.p2p.server import Server
from prime_common.protocol.signing import Key
from prime_common.runtime.config import load_section
from prime_common.runtime.files import own_folder
from prime_common.runtime.metrics import watch_disk
from prime_common.runtime.retrying import Chore, wait_for
from prime_common.runtime.run import RunSettings
from prime_common.runtime.tls import server_tls
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_contracts.errors import ChainUnavailable
from prime_orchestrator.admin.orders import serve_admin
from prime_orchestrator.api.feed import Feed
from prime_orchestrator.api.process import serve_api
from prime_orchestrator.context import Context, Run, database_url, group_files
from prime_orchestrator.duties import Duties
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.monitoring.vitals import Vitals
from prime_orchestrator.pay.settlement import restore_pay_rolls
from prime_orchestrator.peers.router import Router
from prime_orchestrator.recovery.catching_up import catch_up
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store.database import Database, count_rows, get_fact, set_fact
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.verdicts.spot_checks import announce_spot_checks

log = structlog.get_logger()
_FAILURES = Counter("prime_orchestrator_duty_failures", "Failed rounds of background work.", ["duty"])

# Raise it when a release gets different problems from the same file. A run under way then goes on with the new ones.
_DATA_READER = 2


def orchestrate(config: Path, key: Key, stop: threading.Event) -> None:
    sys.setswitchinterval(0.001)  # after each query, a request waits this long for the thread that serves connections
    plan = load_section(config, "run", RunSettings)
    data = load_section(config, "data", DataSettings)
    settings = load_section(config, "orchestrator", OrchestratorSettings)
    server_tls(settings.tls_cert, settings.tls_key)  # only to refuse a bad pair now: the API's process loads its own
    rules = plan.read_rules()
    check_plug_ins(rules.grading)
    if bool(data.rewards) != bool(rules.grading and rules.grading.rewards):
        raise PrimeError(f"[data] rewards does not match {plan.rules_path}. Restore the settings of `prepare`.")
    dataset = Dataset(data, plan.seed)
    prompts = Prompts(dataset, Prompter.for_data(plan.base_model_path, data), data.budgets, rules.max_prompt_tokens)
    prompts.check()

    with ExitStack() as stack:
        stack.enter_context(own_folder(plan.dir / "orchestrator"))
        url, origin = database_url(plan, settings), shardcast.Store(plan.store_path)
        database = stack.enter_context(closing(Database(url, group_files(plan), sole_writer=True)))
        chain = stack.enter_context(Chain(load_deployment(plan.deployment), plan.rpc_urls))

        def open_context() -> Context:
            run = read_run(chain, key, plan, settings)
            claim_database(database, run, dataset.digest)
            catch_up(database, run, chain, origin)
            return Context(run, database, chain)

        try:
            context = wait_for("the chain", open_context, ChainUnavailable, stop, settings.chain_seconds)
        except Cancelled:
            return
        stack.callback(context.weights.close)
        announce_spot_checks(context.run)
        origin.put_document(rules.encode())
        restore_pay_rolls(database, origin)
        stack.enter_context(shardcast.serve(plan.store_path, host=settings.origin_host, port=settings.origin_port))
        router, duties, vitals = Router(context, prompts), Duties(context, origin), Vitals(context)
        server = stack.enter_context(Server(key, settings.listen, router.handle, router.max_bytes))
        admin = stack.enter_context(serve_admin(context, duties.monitor))
        feed = Feed(context, duties.watcher, duties.monitor)
        api_port = stack.enter_context(serve_api(feed, settings.api_host, settings.api_port))
        watch_disk(plan.dir)
        others = router.policy.call_nodes, vitals.measure, vitals.read_gas
        for duty in map(duties.monitor.rounds.watch, (*duties.all(), *others)):
            stack.enter_context(Chore(duty.__name__, duty, settings.chain_seconds, _FAILURES.labels(duty.__name__).inc))
        listening = {"endpoints": server.endpoints, "admin": admin.endpoints, "api_port": api_port}
        log.info("serving", pool=context.run.pool_id, **listening)
        stop.wait()


def read_run(chain: Chain, key: Key, plan: RunSettings, settings: OrchestratorSettings) -> Run:
    pool, rules = chain.choose_pool(plan.pool), plan.read_rules()
    if pool.orchestrator != key.address:
        raise PrimeError(f"Pool {pool.id}'s orchestrator is {pool.orchestrator}, but this wallet is {key.address}.")
    if (pool.run_hash, pool.price_per_token, pool.slash_bps) != (rules.hash(), rules.price_per_token, rules.slash_bps):
        raise PrimeError(f"Pool {pool.id} was not created from {plan.rules_path}. Check [run] pool and dir.")
    terms = pool.id, pool.quorum, pool.min_stake, chain.parameters().evidence_max_age
    return Run(key, chain.domain, *terms, rules, rules.hash(), plan, settings, time.time())


def claim_database(database: Database, run: Run, data_digest: str) -> None:
    """A database belongs to one pool. Its problems are fixed too, or held-out ones could reach workers."""
    identity = [run.domain.chain_id, run.domain.contract, run.pool_id, run.run_hash]
    with database.transaction() as db:
        if get_fact(db, "identity") not in (None, identity):
            raise PrimeError("This database belongs to another pool. Give each pool its own [run] dir or database.")
        if get_fact(db, "draws") is not None and get_fact(db, "data") != data_digest:
            if get_fact(db, "data_reader") == _DATA_READER:
                raise PrimeError("The problems, [data] or [run] seed changed since this run began. Put them back.")
            log.warning("the problems differ from those that an earlier release read, so the held-out ones may too")
        # Without its files, work that has a receipt would be rejected for good.
        if not run.groups.folder.is_dir() and count_rows(db, SubmissionRow.payload_hash.is_not(None)):
            raise PrimeError(
                f"{run.groups.folder} is missing, and the database has groups whose files are there. Mount or restore "
                "it. If it is lost, create it empty: the work that has no verdict yet is then unpaid."
            )
        set_fact(db, "data_reader", _DATA_READER)
        set_fact(db, "identity", identity)
        set_fact(db, "data", data_digest)
