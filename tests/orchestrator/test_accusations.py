"""What is held back before a case opens: the fraud votes from the node, and accusations from the chain."""

import shutil
from contextlib import closing
from typing import get_args

import pytest
from sqlalchemy import select
from structlog.testing import capture_logs

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.admin import Action, Order, sign_order
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.admin.orders import Admin
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.groups import GroupFiles
from prime_orchestrator.store.tables import AccusationRow
from prime_orchestrator.verdicts import results
from tests.formats.conftest import RELEASES
from tests.orchestrator.conftest import one_database
from tests.orchestrator.test_checks import convict, offered
from tests.orchestrator.test_vitals import gauge
from tests.orchestrator.test_webhooks import announced, chat  # noqa: F401
from tests.support.api import api_of

DELAY_SECONDS = 50


def votes_of(result):
    return [signed.verdict.outcome for signed in result.verdicts]


def accused(pool):
    return {accusation.submission.assignment.node for _, accusation in offered(pool)}


def catch(pool, node):
    junk = pool.submit(node)
    pool.judge_all(lambda _, name: Outcome.FRAUD if name == junk else Outcome.ACCEPT)


@pytest.fixture
def trip(make_pool, monkeypatch):
    """Gives a pool in which three owners with a clean history have just been called fraud, and their nodes."""
    monkeypatch.setattr(results, "CLEAN_HISTORY_GROUPS", 1)

    def make(**options):
        pool = make_pool(accusation_delay_seconds=DELAY_SECONDS, run={"groups_per_step": 100}, **options)
        nodes = [pool.add_node() for _ in range(3)]
        for node in nodes:
            pool.accepted(node)
            catch(pool, node)
        pool.ahead_seconds = DELAY_SECONDS + 1
        return pool, nodes

    return make


def test_a_tripped_breaker_holds_accusations_until_the_operator_decides(trip):
    pool, (released, dismissed, left) = trip()
    assert not offered(pool)
    pool.order("release", released.address.lower())
    assert pool.status().breaker_tripped
    assert accused(pool) == {released.address}

    pool.order("dismiss", pool.summary(dismissed).owner)
    assert pool.work(dismissed).leases
    pool.ahead_seconds = 3601
    pool.restart()
    pool.follow_cases()
    assert (pool.status().breaker_tripped, pool.status().held_nodes) == (False, 1)
    assert accused(pool) == {released.address}
    assert "called one of this node's submissions fraud" in pool.work(left).idle_reason
    for node in (released, dismissed, left):
        assert not any(Outcome.FRAUD in votes_of(result) for result in pool.results(node))
    for action in ("release", "dismiss"):
        with pytest.raises(Refused, match=f"No accusation against {dismissed.address} is held"):
            pool.order(action, dismissed.address)


@one_database
def test_three_owners_shield_no_newcomer(trip):
    pool, _ = trip()
    catch(pool, newcomer := pool.add_node())
    pool.ahead_seconds += DELAY_SECONDS + 1
    assert accused(pool) == {newcomer.address}


@one_database
def test_a_held_nodes_later_accusation_is_held_too(trip):
    pool, (node, *_) = trip(lease_seconds=7200)
    pool.order("dismiss", node.address)
    first, second = pool.work(node, 2).leases
    for lease, ahead_seconds in ((first, 100), (second, 4000)):
        pool.ahead_seconds = ahead_seconds
        pool.submit(node, lease)
        pool.judge_all(lambda *_: Outcome.FRAUD)
    pool.ahead_seconds += DELAY_SECONDS + 1
    assert not pool.status().breaker_tripped
    assert not offered(pool)
    assert len(pool.admin_state().held[-1].submissions) == 2


@one_database
def test_dismissed_owners_can_trip_the_breaker_again(trip):
    pool, nodes = trip()
    pool.order("dismiss")
    pool.ahead_seconds = 3700
    for node in nodes:
        catch(pool, node)
    assert len(pool.admin_state().held) == 3


@one_database
def test_a_client_of_the_first_release_still_reads_the_state_and_numbers_its_orders(trip):
    pool, nodes = trip()
    pool.order("pause")
    pool.order("release", nodes[0].address)
    state = pool.order("dismiss")
    assert set(get_args(Action)) - {"release", "dismiss"} == {"pause", "resume", "drain", "ban", "unban"}
    assert [past.signed.order.action for past in state.orders] == ["pause"]
    order = Order(pool_id=pool.on_chain.id, sequence=2, expires_at=2**40, action="resume")

    def give(signed):
        return Admin(pool.context, pool.duties.monitor).handle(pool.operator.address, messages.GiveOrder(signed=signed))

    assert give(sign_order(pool.operator, pool.dev.chain.domain, order)).mode == "running"
    with pytest.raises(Refused, match="next order is 3"):
        give(state.accusation_orders[1].signed)


@one_database
def test_the_operator_is_told_and_expired_evidence_frees_nobody(trip, chat):  # noqa: F811
    pool, nodes = trip(webhook_urls=[chat.url])
    max_age = pool.dev.chain.parameters().evidence_max_age
    with capture_logs() as logs:
        (notice,) = announced(pool, chat)
    assert (notice["event"], len(notice["held"])) == ("accusations.held", 3)
    assert "The first evidence expires at 20" in notice["text"]
    assert [line["nodes"] for line in logs if line["event"] == "accusations held"] == [[it.address for it in nodes]]
    assert gauge(pool, "held_nodes") == 3
    assert gauge(pool, "held_expiry_seconds") == pytest.approx(notice["held"][0]["expires_at"] - notice["time"], abs=30)
    pool.restart()
    assert not announced(pool, chat)

    pool.ahead_seconds = max_age + 5
    pool.dev.advance(max_age + 5)
    pool.follow_cases()
    assert [notice["event"] for notice in announced(pool, chat)] == ["accusations.expired"]
    assert (gauge(pool, "held_nodes"), gauge(pool, "held_expiry_seconds")) == (3, 0)
    assert not pool.work(nodes[0]).leases
    with pytest.raises(Refused, match="evidence has expired"):
        pool.order("release")
    pool.order("dismiss")
    assert pool.work(nodes[0]).leases


@one_database
def test_a_dispute_is_announced_once(make_pool, chat):  # noqa: F811
    pool = make_pool(webhook_urls=[chat.url])
    for expected in (["validators.disputing"], []):
        pool.submit(pool.add_node())
        pool.judge(Outcome.FRAUD), pool.judge()
        assert [notice["event"] for notice in announced(pool, chat)] == expected
    assert gauge(pool, "disputes") == 1


def test_a_node_gets_the_fraud_votes_only_once_its_case_is_open(pool):
    node = pool.add_node()
    convict(pool, node)
    pool.follow_cases()
    (first,) = pool.results(node)
    assert (first.outcome, first.verdicts) == (Outcome.FRAUD, ())
    ((validator, accusation),) = offered(pool)
    with api_of(pool) as api:
        routes = ("submissions", f"submissions/{first.submission_hash}", f"addresses/{node.address}")
        shown = "".join(api.get(f"/v1/{route}").raise_for_status().text for route in routes)
    assert validator.address in shown
    assert not any(signed.signature[2:] in shown for signed in accusation.verdicts)

    pool.dev.chain.accuse(validator, accusation)
    for _ in range(2):
        pool.follow_cases()
    (later,) = pool.call(node, messages.Heartbeat(results_after=first.sequence)).results
    assert (later.submission_hash, later.verdicts) == (first.submission_hash, accusation.verdicts)


@one_database
def test_a_fraud_vote_behind_a_reject_or_a_dispute_is_sent_once_the_evidence_has_expired(pool):
    node = pool.add_node()
    for second in (Outcome.REJECT, Outcome.ACCEPT):
        pool.submit(node)
        pool.judge(Outcome.FRAUD), pool.judge(second)
    pool.follow_cases()
    first = pool.results(node)
    assert list(map(votes_of, first)) == [[Outcome.REJECT], []]
    pool.dev.advance(pool.dev.chain.parameters().evidence_max_age + 5)
    pool.follow_cases()
    later = pool.call(node, messages.Heartbeat(results_after=first[-1].sequence)).results
    assert list(map(votes_of, later)) == [[Outcome.REJECT, Outcome.FRAUD], [Outcome.FRAUD]]


def test_the_fraud_votes_that_the_first_release_stored_are_withheld_and_kept(tmp_path):
    url = f"sqlite:///{shutil.copy(RELEASES / '0.1.0/run/orchestrator/store.sqlite', tmp_path)}"
    with closing(Database(url, GroupFiles(tmp_path))) as database, database.transaction() as db:
        node = db.scalars(select(AccusationRow.node)).first()
        (fraud,) = [result for result in results.results_after(db, node, 0) if result.outcome is Outcome.FRAUD]
        assert fraud.verdicts == ()
        results.disclose_votes(db, fraud.sequence)
        assert votes_of(results.results_after(db, node, fraud.sequence)[-1]) == [Outcome.FRAUD] * 2


@one_database
@pytest.mark.parametrize("place", [0, 1])
def test_a_validator_that_takes_every_offer_and_sends_none_shields_no_cheater(pool, place):
    convict(pool, pool.add_node())
    rogue, honest = pool.validators[place], pool.validators[1 - place]
    offers = []
    for _ in range(3):
        offers += [validator for validator in (rogue, honest) if pool.job(validator).accusation]
        pool.ahead_seconds += 61
    assert offers[0] is rogue and honest in offers


@one_database
def test_an_offer_goes_on_to_another_validator_when_the_one_whose_turn_it_is_stays_away(pool):
    convict(pool, pool.add_node())
    for _ in range(3):
        assert pool.job(pool.validators[0]).accusation
        pool.ahead_seconds += pool.settings.check_seconds + 61


@one_database
def test_an_accusation_that_cannot_reach_the_chain_is_offered_until_its_evidence_expires(pool):
    convict(pool, node := pool.add_node())
    for _ in range(20):
        assert accused(pool) == {node.address}
        pool.ahead_seconds += 1000
    assert "fraud" in pool.work(node).idle_reason
    pool.dev.advance(pool.dev.chain.parameters().evidence_max_age + 5)
    pool.follow_cases()
    assert not accused(pool)
