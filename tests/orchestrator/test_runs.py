"""A pool with a charter, through one run after another."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_common.p2p.client import Link
from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.leases import check_assignment
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.shardcast import Store
from prime_contracts.pool_terms import read_terms
from prime_orchestrator.daemon import orchestrate
from prime_orchestrator.leasing.demand import can_cover_a_lease
from tests.orchestrator.conftest import PROBLEMS, one_database
from tests.orchestrator.test_checks import offered
from tests.support.api import api_of
from tests.support.restoring import GROUP_PAY, PRICE, REPLAY_PAY, RULES, WAGE, Holder, backup_of, publish, restore
from tests.support.restoring import settle as settle_all
from tests.support.waiting import eventually

DEARER = {"price_per_token": 3 * PRICE, "validator_price_per_token": 2 * WAGE}


@pytest.fixture
def pool(make_pool):
    return make_pool(stewarded=True, rules=RULES)


def settle_and_restart(pool):
    for _ in range(2):  # the second round finds the root on chain
        pool.duties.settle()
    pool.restart()


def go_on(pool, **changes):
    """Opens the next run, settles this one, and starts that one's trainer."""
    rules = pool.open_next_run(**changes)
    pool.restart()
    settle_and_restart(pool)
    assert pool.context.run.rules == rules
    pool.announce(0)


def terms_of(pool, rules_hash=None):
    chain = pool.dev.chain
    return read_terms(chain, chain.choose_pool(pool.on_chain.id), rules_hash, pool.origin.document)


def test_work_that_is_outstanding_when_the_next_run_opens_is_decided_and_paid_at_its_own_price(pool):
    node = Holder(pool)
    node.earn()
    queued, (lease,) = node.submit(), pool.work(node.key).leases
    first = pool.rules.hash()
    second = pool.open_next_run(**DEARER).hash()
    pool.restart()
    assert (pool.context.run.number, node.beat().rules_hash) == (1, first)
    assert "next run" in pool.work(node.key, held=[lease]).idle_reason
    assert "next-run-open" in [cause.code for cause in pool.duties.monitor.answer_afresh().causes]
    with pytest.raises(Refused, match="Run 2 is not served yet"):
        pool.call(pool.trainer, messages.RequestBatch(step=1, rules_hash=second))
    pool.judge()
    settle_and_restart(pool)
    assert pool.context.run.number == 1, "a lease is still open"
    node.earn(lease)
    settle_and_restart(pool)
    pool.announce(0)

    (lease,) = pool.work(node.key).leases
    assert check_assignment(lease, terms_of(pool)) is None
    assert check_assignment(lease, terms_of(pool, first)) is not None
    later = node.earn(lease)
    report, roll = node.beat(), settle_all(pool)
    assert (node.results[queued].pay, node.results[later].pay) == (GROUP_PAY, 3 * GROUP_PAY)
    assert (report.rules_hash, report.earned, roll[node.owner.address]) == (second, 6 * GROUP_PAY, 6 * GROUP_PAY)
    assert roll.total() == 6 * GROUP_PAY + 5 * REPLAY_PAY
    with api_of(pool) as api:
        totals, owner = (api.get(path).json() for path in ("/v1/pool", f"/v1/addresses/{node.owner.address}"))
        epochs, payments = (api.get(path).json() for path in ("/v1/epochs", f"/v1/payments?owner={owner['owner']}"))
    assert {it[name] for it in (totals, owner) for name in ("earned", "settled")} == {str(6 * GROUP_PAY)}
    assert totals["validators_earned"] == totals["validators_settled"] == str(5 * REPLAY_PAY)
    assert sum(int(it["settled"]) for it in totals["validators_pay"]) == 5 * REPLAY_PAY
    # On a slow machine the open lease gets overdue, and run 1 then takes two epochs.
    assert [sum(int(it["amount"]) for it in epochs if it["run"] == run) for run in (1, 2)] == [3 * GROUP_PAY] * 2
    assert [it["amount"] for it in payments] == [it["amount"] for it in epochs]
    assert sorted(int(it["pay"]) for it in owner["recent"]) == [GROUP_PAY] * 3 + [3 * GROUP_PAY]


def test_the_next_run_trains_on_nothing_of_the_one_before_and_refuses_its_trainer(pool):
    node, first, old_trainer = Holder(pool), pool.rules.hash(), pool.trainer
    node.earn(), node.earn()
    pool.batch(1)
    pool.announce(1)
    node.earn()  # and no step takes it
    lease, dropped = pool.work(node.key, 2).leases
    node.submit(lease)
    pool.judge(Outcome.REJECT)  # whose problem waits for another node
    pool.ahead_seconds += pool.settings.lease_seconds + 2
    pool.duties.keep_time()
    go_on(pool)

    assert (pool.status().policy_version, pool.batch(1).groups) == (0, ())
    other = Holder(pool)
    names = [other.earn(), other.earn(), other.earn()]
    assert [group.submission_hash for group in pool.batch(1).groups] == names[:2]
    rollouts = pool.call(pool.trainer, messages.RequestRollouts(step=1)).groups
    assert [group.submission_hash for group in rollouts] == names[:2]
    assert {other.sent[name][0].assignment.sampling.seed for name in names}.isdisjoint(
        each.assignment.sampling.seed for each in (lease, dropped)
    )
    for trainer in (old_trainer, pool.trainer):
        with pytest.raises(Refused, match="another run"):
            pool.call(trainer, messages.RequestBatch(step=1, rules_hash=first))
    late = node.submit(dropped)
    node.beat()
    assert (node.results[late].reason, node.results[late].pay) == (Reason.LATE, 0)


@one_database
def test_what_earlier_runs_cost_is_not_leased_again(make_pool):
    lease_cost = 128 * PRICE
    pool = make_pool(stewarded=True, escrow=lease_cost + GROUP_PAY)
    node = Holder(pool)
    node.earn()
    go_on(pool)
    node.earn()
    go_on(pool)
    with pool.database.transaction() as db:
        assert not can_cover_a_lease(db, pool.context)
    assert node.beat().earned == 2 * GROUP_PAY


@one_database
def test_bans_and_accusations_carry_over_and_a_cases_weights_stay_on_the_origin(pool):
    cheat, banned, first = pool.add_node(), pool.add_node(), pool.rules.hash()
    publish(pool, 0)
    pool.submit(cheat)
    pool.judge_all(lambda *_: Outcome.FRAUD)
    pool.order("ban", banned.address, "spam")
    go_on(pool)

    def prune():
        pool.follow_cases()
        pool.duties.prune()
        return pool.origin.runs()

    assert "spam" in pool.work(banned).idle_reason
    assert "fraud" in pool.work(cheat).idle_reason
    pool.ahead_seconds += 16  # its first offer was in the run before
    ((validator, accusation),) = offered(pool)
    assert first in prune()
    pool.dev.chain.accuse(validator, accusation)
    assert first in prune()
    assert Store(pool.origin.path / "runs" / first).versions() == [0]
    pool.dev.advance(pool.dev.chain.parameters().appeal_window + 1)
    pool.follow_cases()
    assert prune() == [pool.rules.hash()]
    assert terms_of(pool, first).rules.hash() == first


@one_database
def test_only_the_current_runs_config_starts_and_only_within_the_charter(pool):
    first = pool.plan
    rules = pool.open_next_run(max_tokens=10_000)
    with pytest.raises(PrimeError, match="outside its pool's charter: its max_tokens is 10000"):
        pool.restart()
    pool.plan.rules_path.write_bytes(rules.model_copy(update={"max_tokens": 65}).encode())
    with pytest.raises(PrimeError, match="has not opened the run"):
        pool.restart()
    pool.open_next_run()
    third, pool.plan = pool.plan, first
    with pytest.raises(PrimeError, match="of run 1 of pool 1, which has since opened run 3"):
        pool.restart()
    pool.plan = third.model_copy(update={"pool_dir": None})
    with pytest.raises(PrimeError, match=r"Set \[run\] pool_dir"):
        pool.restart()
    pool.plan = third
    pool.restart()
    assert pool.context.run.number == 3


@one_database
def test_undecided_work_waits_for_its_runs_folder(pool):
    Holder(pool).submit()
    first = pool.plan.rules_path
    pool.open_next_run()
    first.rename(first.with_name("moved"))
    with pytest.raises(PrimeError, match="Run 1 has work that is not decided"):
        pool.restart()


@one_database
def test_a_backup_of_the_run_before_pays_nothing_twice_and_takes_back_the_later_runs_work(pool):
    node = Holder(pool)
    node.earn()
    settle_all(pool)
    backup = backup_of(pool)
    go_on(pool, **DEARER)
    node.earn()
    settle_all(pool)
    unsettled = node.earn()
    restore(pool, backup)
    with pytest.raises(Refused, match="Run 2 is not served yet"):
        node.reclaim(unsettled)
    pool.ahead_seconds += pool.settings.lease_seconds
    settle_and_restart(pool)
    node.reclaim_all()
    assert settle_all(pool)[node.owner.address] == 7 * GROUP_PAY


@contextmanager
def started(pool):
    """The real daemon in place of the pool's own, with its log."""
    plan, config, stop = pool.plan, pool.plan.dir / "run.toml", threading.Event()
    plan.base_model_path.symlink_to(pool.model)
    config.write_text(
        f'[run]\nmodel = "test"\ndir = "."\npool_dir = "{plan.pool_path}"\ndeployment = "{pool.dev.deployment_path}"\n'
        f'[data]\nsources = ["{PROBLEMS}"]\n[orchestrator]\ndatabase_url = "{pool.url}"\nchain_seconds = 0.2\n'
        'listen = "/ip4/127.0.0.1/tcp/0"\nadmin_listen = "/ip4/127.0.0.1/tcp/0"\napi_port = 0\norigin_port = 0\n'
        "audit_share = 0\n"
    )
    pool.database.close()
    with capture_logs() as logs, ThreadPoolExecutor(1) as threads:
        daemon = threads.submit(orchestrate, config, pool.orchestrator, stop)

        def endpoints(run):
            def find():
                assert not daemon.done(), daemon.exception()
                return [it["endpoints"] for it in logs if (it["event"], it.get("run")) == ("serving", run)]

            eventually(find, 120)
            return find()[0]

        try:
            yield endpoints
        finally:
            stop.set()
            daemon.result()


@one_database
def test_one_start_winds_the_earlier_run_up_and_then_serves_the_next(pool):
    node, validator = Holder(pool), pool.validators[0]
    node.submit()
    rules = pool.open_next_run(**DEARER)
    with started(pool) as endpoints:
        with Link(validator, pool.orchestrator.address, lambda: endpoints(1)) as link:
            (check,) = link.call(messages.RequestJob()).checks
            link.call(pool.report(validator, check))
        with Link(node.key, pool.orchestrator.address, lambda: endpoints(2)) as link:
            report = link.call(messages.Heartbeat())
    assert (report.rules_hash, report.earned, report.policy) == (rules.hash(), GROUP_PAY, None)
    assert pool.dev.chain.latest_epoch(pool.on_chain.id).total == GROUP_PAY + REPLAY_PAY
