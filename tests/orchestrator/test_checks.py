from collections import Counter

import pytest

from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.reasons import Outcome, Reason
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import CaseStatus
from prime_contracts.units import TOKEN
from prime_orchestrator.verdicts import queue, results
from tests.orchestrator.conftest import one_database
from tests.support.calibration import make_statistics


def convict(pool, node):
    pool.submit(node)
    assert pool.judge(Outcome.FRAUD) is not pool.judge(Outcome.FRAUD)


def offered(pool):
    return [(validator, job.accusation) for validator in pool.validators if (job := pool.job(validator)).accusation]


def test_an_accept_pays_per_token_and_a_repeat_changes_nothing(pool):
    node = pool.add_node()
    pool.submit(node)
    validator, check = pool.next_check()
    for _ in range(2):
        pool.call(validator, pool.report(validator, check))
    (result,) = pool.results(node)
    assert (result.outcome, result.pay) == (Outcome.ACCEPT, 6 * pool.rules.price_per_token)
    assert result.verdicts[0].signer(pool.dev.chain.domain) == validator.address
    assert pool.summary(node).earned == result.pay
    assert not pool.call(node, messages.Heartbeat(results_after=result.sequence)).results


def test_asking_first_wins_a_validator_no_more_checks(make_pool):
    pool = make_pool(run={"groups_per_step": 100})
    node = pool.add_node()
    for validator in pool.validators:
        pool.job(validator)
    checkers = Counter()
    for _ in range(30):
        pool.submit(node)
        checkers[pool.judge()] += 1
    assert set(checkers) == set(pool.validators)


def test_an_owner_never_checks_its_own_node(pool):
    owner, other = pool.validators
    pool.submit(pool.add_node(owner))
    assert not pool.job(owner).checks
    assert pool.job(other).checks


def test_an_unusable_verdict_is_refused(pool):
    pool.submit(pool.add_node())
    validator, check = pool.next_check()
    other = next(each for each in pool.validators if each is not validator)
    for sender, report, cause in [
        (other, pool.report(other, check), "not this validator's"),
        (validator, pool.report(other, check), "did not sign"),
        (validator, pool.report(validator, check, statistics=make_statistics(gap_max=9)), "its statistics"),
        (validator, pool.report(validator, check, Outcome.FRAUD, statistics=make_statistics()), "its statistics"),
        (validator, pool.report(validator, check, tokens=600), "token count"),
        (validator, pool.report(validator, check, rewards=(1.0,)), "rewards"),
        (validator, pool.report(validator, check).model_copy(update={"logprobs": bytes(24)}), "log-probabilities"),
    ]:
        with pytest.raises(Refused, match=cause):
            pool.call(sender, report)
    assert pool.status().queue == 1


def test_a_validators_own_fault_sends_the_check_to_another(pool):
    node = pool.add_node()
    for validator in pool.validators:
        pool.job(validator)
    submission_hash = pool.submit(node)
    first, _ = pool.next_check()
    pool.call(first, messages.ReturnCheck(submission_hash=submission_hash, cause="out of memory"))
    assert not pool.results(node)
    assert pool.judge() is not first
    assert pool.results(node)[0].outcome is Outcome.ACCEPT


def test_work_that_no_validator_can_check_leaves_the_queue_unpaid(pool, monkeypatch):
    monkeypatch.setattr(queue, "MAX_RETURNS", 2)
    node = pool.add_node()
    submission_hash = pool.submit(node)
    for _ in range(2):
        pool.call(pool.next_check()[0], messages.ReturnCheck(submission_hash=submission_hash, cause="broken tests"))
    assert [(result.reason, result.pay) for result in pool.results(node)] == [(Reason.UNCHECKED, 0)]


def test_a_quorum_of_replays_opens_a_case_that_is_executed(pool):
    node, chain = pool.add_node(), pool.dev.chain
    pool.submit(node)
    pool.judge(Outcome.FRAUD)
    assert not pool.results(node)
    assert not offered(pool)
    assert "second validator" in pool.work(node).idle_reason
    pool.judge(Outcome.FRAUD)
    ((validator, accusation),) = offered(pool)
    chain.accuse(validator, accusation)
    pool.follow_cases()
    assert (pool.status().accusations, chain.node(node.address).stake) == (1, 100 * TOKEN)
    pool.dev.advance(chain.parameters().appeal_window + 1)
    pool.follow_cases()
    assert (pool.status().accusations, chain.node(node.address).stake) == (0, 50 * TOKEN)


def test_an_appeal_is_relayed_and_no_ruling_means_dismissal(pool):
    node, chain = pool.add_node(), pool.dev.chain
    convict(pool, node)
    case_id = chain.accuse(*offered(pool)[0]).event("Accused").args["case_id"]
    pool.duties.read_chain()
    for _ in range(2):
        pool.call(node, messages.RelayAppeal(case_id=case_id, signature=chain.sign_appeal(node, case_id)))
        pool.context.appeals.relay_appeals()
    pool.dev.advance(chain.parameters().ruling_window + 1)
    pool.follow_cases()
    pool.duties.read_chain()
    assert (chain.case(case_id).status, chain.node(node.address).stake) == (CaseStatus.DISMISSED, 100 * TOKEN)
    assert "just closed" in pool.work(node).idle_reason


@one_database
def test_an_appeal_that_fails_holds_up_no_request_and_no_other_appeal(pool, monkeypatch):
    chain, appeals = pool.dev.chain, {}
    for node in (pool.add_node() for _ in range(3)):
        convict(pool, node)
        case_id = chain.accuse(*offered(pool)[0]).event("Accused").args["case_id"]
        appeals[node] = messages.RelayAppeal(case_id=case_id, signature=chain.sign_appeal(node, case_id))
    stuck, forger, third = appeals
    appeals[forger] = appeals[forger].model_copy(update={"signature": appeals[third].signature})
    send = chain.relay_appeal

    def relay(key, case_id, signature):
        if case_id == appeals[stuck].case_id:
            raise ChainUnavailable("It was not mined in time.")
        return send(key, case_id, signature)

    def appealed():
        return [chain.case(request.case_id).status is CaseStatus.APPEALED for request in appeals.values()]

    monkeypatch.setattr(chain, "relay_appeal", relay)
    pool.duties.read_chain()
    for each in appeals.items():
        pool.call(*each)
    assert appealed() == [False] * 3
    with pytest.raises(ChainUnavailable):
        pool.context.appeals.relay_appeals()
    assert appealed() == [False, False, True]
    for node, code in ((stuck, "unavailable"), (forger, "invalid")):
        with pytest.raises(Refused, match=code):
            pool.call(node, appeals[node])
    monkeypatch.undo()
    pool.context.appeals.relay_appeals()
    assert appealed() == [True, False, True]


@pytest.mark.parametrize("second", [Outcome.ACCEPT, Outcome.REJECT, None])
def test_fraud_without_a_quorum_is_unpaid_and_never_accused(pool, second):
    node = pool.add_node()
    pool.submit(node)
    pool.judge(Outcome.FRAUD)
    if second:
        pool.judge(second)
    else:
        pool.ahead_seconds = 2 * pool.settings.check_seconds + 1
        pool.duties.keep_time()
    (result,) = pool.results(node)
    assert (result.outcome, result.pay) == (Outcome.REJECT, 0)
    assert not offered(pool)


def test_audited_accepts_that_disagree_are_neither_paid_nor_trained_on(make_pool):
    pool = make_pool(audit_share=1, run={"groups_per_step": 1})
    node = pool.add_node()
    pool.accepted(node)
    pool.judge(rewards=(1.0, 0.0))
    assert [(result.reason, result.pay) for result in pool.results(node)] == [(Reason.DISPUTED, 0)]
    assert not pool.batch(1).groups


def test_a_blind_validator_is_barred_and_its_unsettled_accepts_are_checked_again(make_pool):
    pool = make_pool(validators=3)
    blind, *others = pool.validators
    early, cheater = pool.add_node(), pool.add_node()
    pool.validators = [blind]
    pool.accepted(early)
    pool.submit(cheater)
    pool.context.validators._heard.clear()
    for validator, outcome in [(others[0], Outcome.FRAUD), (blind, Outcome.ACCEPT), (others[1], Outcome.FRAUD)]:
        pool.validators = [validator]
        pool.judge(outcome)
        pool.context.validators._heard.clear()
    with pytest.raises(Refused, match="contradicted"):
        pool.job(blind)
    assert (pool.summary(early).earned, pool.summary(cheater).fraud) == (0, 1)
    pool.validators = others
    pool.judge(Outcome.REJECT)
    assert [result.outcome for result in pool.results(early)] == [Outcome.ACCEPT, Outcome.REJECT]


@one_database
def test_a_barred_validator_decides_none_of_the_checks_that_it_still_holds(make_pool):
    pool = make_pool(validators=3, run={"groups_per_step": 100})
    blind, first, second = pool.validators
    caught, accomplice = pool.add_node(), pool.add_node()
    pool.submit(caught)
    pool.validators = [first]
    pool.judge(Outcome.FRAUD)
    pool.submit(accomplice)
    pool.context.validators._heard.clear()
    fraud, held = pool.job(blind).checks
    pool.call(blind, pool.report(blind, fraud))
    pool.call(second, pool.report(second, *pool.job(second).checks, Outcome.FRAUD))
    assert pool.admin_state().barred_validators == (blind.address,)
    with pytest.raises(Refused, match="not this validator's"):
        pool.call(blind, pool.report(blind, held))
    assert pool.summary(accomplice).earned == 0
    assert held in pool.job(second).checks + pool.job(first).checks


def test_a_steady_bias_costs_a_node_its_leases(make_pool):
    pool = make_pool(run={"groups_per_step": 100})
    node = pool.add_node()
    for _ in range(5):
        pool.accepted(node, statistics=make_statistics(tokens=6, gap_sum=0.5))
    assert "steadily differ" in pool.work(node).idle_reason
    pool.ahead_seconds = 7 * 3600
    assert pool.work(node).leases


def test_a_validator_that_asks_but_never_answers_is_passed_over(make_pool):
    pool = make_pool(run={"groups_per_step": 100})
    node = pool.add_node()
    pool.submit(node)
    sitter, _ = pool.next_check()
    for validator in pool.validators:
        pool.job(validator)
    pool.ahead_seconds = pool.settings.check_seconds + 1
    for _ in range(8):
        assert pool.judge() is not sitter
        pool.submit(node)


def test_a_second_opinion_is_still_awaited_after_downtime(pool):
    pool.submit(pool.add_node())
    pool.judge(Outcome.FRAUD)
    pool.ahead_seconds = 10_000
    pool.restart()
    pool.duties.keep_time()
    pool.judge(Outcome.FRAUD)
    assert offered(pool)


def test_evidence_past_its_age_is_dropped(pool):
    convict(pool, pool.add_node())
    pool.dev.advance(pool.dev.chain.parameters().evidence_max_age + 5)
    pool.follow_cases()
    assert pool.status().accusations == 0


@pytest.mark.parametrize("established", [True, False])
def test_the_breaker_trips_for_clean_owners_and_not_for_new_ones(make_pool, monkeypatch, established):
    monkeypatch.setattr(results, "CLEAN_HISTORY_GROUPS", 1)
    pool = make_pool(accusation_delay_seconds=50, run={"groups_per_step": 100})
    for node in [pool.add_node() for _ in range(3)]:
        if established:
            pool.accepted(node)
        junk = pool.submit(node)
        pool.judge_all(lambda _, name, junk=junk: Outcome.FRAUD if name == junk else Outcome.ACCEPT)
    pool.ahead_seconds = 51
    assert pool.status().breaker_tripped is established
    assert bool(offered(pool)) is not established
