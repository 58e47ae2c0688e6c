# ruff: noqa: F811
"""One state folder and one daemon, with stakes in several pools."""

import threading
from contextlib import closing

import pytest
from structlog.testing import capture_logs

from prime_common.engines import choose_engine
from prime_common.errors import PrimeError
from prime_common.protocol import messages
from prime_contracts.records import CaseStatus, Hardware
from prime_node.commands.status import read_status
from prime_node.state.folder import StateFolder, folder_bytes
from prime_node.state.ledger import Ledger
from prime_node.work.weights import weights_budget
from tests.support.scripted_pool import Worker, make_pool, pool, worker  # noqa: F401
from tests.support.waiting import eventually


def pools_of(worker):
    return [node.pool_id for node in worker.pool.chain.nodes_of(worker.owner.address)]


def test_a_second_stake_loses_nothing_and_both_are_guarded(make_pool, pool, worker):
    other = make_pool(price_per_token=3 * pool.rules.price_per_token)
    pool.wanted = 1
    with worker.running():
        (first,) = eventually(lambda: list(pool.submissions.values()))
    other.wanted = 10**6
    with worker.running({"pool": other.pool.id}):
        eventually(lambda: other.submissions)
        case = pool.accuse(first)
        eventually(lambda: pool.chain.case(case).status is CaseStatus.APPEALED)
        eventually(lambda: "disagrees" in worker.state.appeal_path(case).read_text())
        made = len(other.submissions)
        eventually(lambda: len(other.submissions) > made)
    assert pools_of(worker) == [pool.pool.id, other.pool.id]
    assert [one.profile().pool_id for one in StateFolder(worker.state.path).stakes()] == pools_of(worker)
    assert worker.read(lambda ledger: ledger.totals().owed) == pool.earned(worker.address) > 0


def test_a_staked_node_starts_although_the_pool_to_add_is_refused(pool, worker):
    with worker.running():
        worker.reaches("idle")
    pool.wanted = 1
    with worker.running({"pool": 99}):
        eventually(lambda: pool.submissions)
    assert pools_of(worker) == [pool.pool.id]


def test_yes_does_not_stake_again_after_a_withdrawal(pool, worker):
    with worker.running():
        worker.reaches("idle")
    pool.chain.leave(worker.owner, worker.address)
    pool.dev.advance(pool.chain.parameters().unbonding_period + 1)
    pool.chain.withdraw(worker.owner, worker.address)
    with pytest.raises(PrimeError, match="without --yes"):
        worker.start().run(threading.Event())
    assert pools_of(worker) == [pool.pool.id]


def stake_in(worker, *pools):
    """Joins each with no daemon, as earlier starts did."""
    home = worker.state
    for number, one in enumerate(pools):
        key = (home.next_stake() if number else home).node_key()
        one.chain.join(worker.owner, key, one.pool.id, one.pool.min_stake, Hardware())
    return home.stakes()


def state_of(folder):
    if not folder.ledger_path.exists():
        return None
    with closing(Ledger(folder.ledger_path)) as ledger:
        return (ledger.note("activity") or {}).get("state")


class OneAtATime:
    """An engine factory that counts the engines that are open."""

    def __init__(self):
        self.open = self.most = 0

    def __call__(self, *given, **named):
        engine = choose_engine(*given, **named)
        close, self.open = engine.close, self.open + 1
        self.most = max(self.most, self.open)

        def counted():
            close()
            self.open -= 1

        engine.close = counted
        return engine


def test_it_serves_the_better_pool_and_moves_when_that_ends_with_one_engine_and_one_cap(make_pool, pool, worker):
    dear, engines = make_pool(price_per_token=10 * pool.rules.price_per_token), OneAtATime()
    dear_folder, cheap_folder = stake_in(worker, dear, pool)
    pool.wanted = dear.wanted = 10**6
    tight = (weights_budget(pool.rules) + 1.01 * 2**20) / 2**30
    with worker.running({"max_disk_gib": tight}, engine_factory=engines):
        eventually(lambda: len(dear.submissions) > 2 and state_of(cheap_folder) == "standby")
        assert not pool.count(messages.RequestWork) and folder_bytes(dear_folder.weights_path)
        (dear_folder.weights_path / "padding").write_bytes(bytes(2**20))
        dear.finished = True
        eventually(lambda: pool.submissions and state_of(dear_folder) == "finished")
        assert not dear_folder.weights_path.exists()
    assert engines.most == 1


def test_a_stake_with_a_damaged_ledger_is_still_appealed_for_and_stops_no_other(make_pool, pool, worker):
    first, pool.wanted = make_pool(), 1
    damaged, _ = stake_in(worker, pool, first)
    with worker.running():
        (submission,) = eventually(lambda: list(pool.submissions.values()))
    for path in damaged.path.glob("ledger.sqlite*"):
        path.write_bytes(b"not a database" * 99)
    first.wanted, case = 1, pool.accuse(submission)
    with capture_logs() as logs, worker.running():
        eventually(lambda: first.submissions)
        eventually(lambda: pool.chain.case(case).status is CaseStatus.APPEALED, 10)
    assert any(line["event"] == "this stake cannot work" and "is damaged" in line["cause"] for line in logs)
    status = read_status(worker.start().settings, None, None)
    assert status["case"]["id"] == case and "is damaged" in status["stopped"]
    assert status["stakes"][1]["submitted"] == 1


@pytest.mark.parametrize("relay", ["shows it", "hides it until the run is accepted"])
def test_a_later_run_cannot_pass_a_larger_model_off_as_one_within_the_charter(make_pool, relay, monkeypatch):
    worker = Worker(pool := make_pool(chartered=True))
    hides = relay != "shows it"
    if hides:
        monkeypatch.setattr("prime_node.machine.fitness.find_shape", lambda *_: None)
    pool.next_run(model=pool.rules.model.model_copy(update={"parameters": pool.rules.model.parameters // 2}))
    stake_in(worker, pool)
    pool.wanted = 1
    with worker.running():
        eventually(lambda: pool.submissions or state_of(worker.state) in ("unfit", "engine-fault"))
        assert not pool.submissions and "its rules say" in worker.reaches("engine-fault" if hides else "unfit")


def test_a_move_to_a_better_pool_drops_no_lease(make_pool, pool, worker):
    dear = make_pool(price_per_token=10 * pool.rules.price_per_token).train(state="paused")
    stake_in(worker, pool, dear)
    pool.wanted = dear.wanted = 10**6
    with worker.running({"stay_minutes": 0.05}):
        eventually(lambda: len(pool.submissions) > 2)
        dear.outlook = dear.outlook.model_copy(update={"state": "training"})
        eventually(lambda: dear.submissions)
        eventually(lambda: not pool.leases, 10)


@pytest.mark.parametrize("withholds", ["verdicts", "settlements"])
def test_a_high_price_with_no_pay_does_not_hold_the_node(make_pool, pool, worker, withholds, monkeypatch):
    lure = make_pool(price_per_token=10 * pool.rules.price_per_token).train()
    lure.wanted = pool.wanted = 10**6
    if withholds == "verdicts":
        lure.on_submission = lambda _: None
    else:
        monkeypatch.setattr("prime_node.market.bidding._CREDIT_STAYS", 1)
    stake_in(worker, pool, lure)
    with worker.running({"stay_minutes": 0.03}):
        eventually(lambda: lure.count(messages.RequestWork))
        assert not pool.submissions
        eventually(lambda: pool.submissions)


def test_it_follows_its_pool_into_the_next_run_and_judges_each_group_by_its_own_run(make_pool):
    worker = Worker(pool := make_pool(chartered=True))
    price, accept = pool.rules.price_per_token, pool.on_submission
    pool.wanted, pool.on_submission = 1, lambda _: None
    with worker.running():
        (first,) = eventually(lambda: list(pool.submissions.values()))
        tokens = sum(len(one.tokens) for one in pool.completions(first))
        pool.publish()
        pool.finished = True
        assert "next run" in worker.reaches("finished")

        pool.next_run(price_per_token=pool.charter.min_price_per_token - 1)
        assert "outside its pool's charter" in worker.reaches("unfit")
        pool.next_run(price_per_token=price, engines=("vllm",), slash_bps=0)
        eventually(lambda: "does not fit this machine. engine:" in worker.reaches("unfit"))
        pool.next_run(price_per_token=3 * price, engines=("torch",), slash_bps=pool.pool.slash_bps)
        with pool._lock:  # a late result that names no pay, so the node must work it out
            accept(first)
            pool.results[worker.address][0] = pool.results[worker.address][0].model_copy(update={"pay": 0})
        assert eventually(lambda: worker.read(lambda ledger: ledger.totals().owed)) == tokens * price
        pool.wanted, pool.on_submission = 1, accept
        eventually(lambda: worker.read(lambda ledger: ledger.totals().accept) == 2)
        assert worker.read(lambda ledger: ledger.totals().owed) == tokens * price + pool.earned(worker.address)
    assert list(pool.submissions.values())[1].assignment.rules_hash == pool.rules.hash()

    pool.origin.close()  # the first run's rules and weights are still on disk
    case = pool.accuse(first)
    with worker.running():
        path = worker.state.appeal_path(case)
        eventually(lambda: path.exists() and '"replay": "disagrees"' in path.read_text())
    assert pools_of(worker) == [pool.pool.id]
