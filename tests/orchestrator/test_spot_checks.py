"""Groups here have two completions of three tokens, so a sample is one of them."""

import math
import struct
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from prime_common.p2p.frames import Refused
from prime_common.protocol.bias import Bias
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.rules import Grading
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.spot_checks import SpotCheck, draw_completions
from prime_orchestrator.store.tables import NodeRow, ValidatorRow
from prime_orchestrator.verdicts import queue, scrutiny
from prime_orchestrator.verdicts.spot_checks import TRUSTED_AFTER_GROUPS, announce_spot_checks
from tests.orchestrator.conftest import one_database
from tests.support.calibration import make_statistics, relative_terms
from tests.support.restoring import settle

FLAT, MIXED = (1.0, 1.0), (0.0, 1.0)
RULES = relative_terms(validator_price_per_token=1, grading=Grading(plug_ins={}))


@pytest.fixture
def open_pool(make_pool):
    def make(validators=2, **options):
        pool = make_pool(rules=RULES, validators=validators, run={"groups_per_step": 1}, **options)
        return pool, pool.add_node()

    return make


def drawn(check):
    return draw_completions(check.receipt, [3, 3], 1)


def on_sample(pool, validator, check, rewards=FLAT, filler=math.nan, **changes):
    fields = {"sample": drawn(check), "statistics": make_statistics(tokens=3)} | changes
    logprobs = struct.pack("<6f", *(-1 if token // 3 in fields["sample"] else filler for token in range(6)))
    report = pool.report(validator, check, rewards=rewards, logprobs_hash=hash_bytes(logprobs), **fields)
    return report.model_copy(update={"logprobs": logprobs})


def accept_sample(pool, **changes):
    validator, check = pool.next_check()
    pool.call(validator, on_sample(pool, validator, check, **changes))
    return validator, check


def set_record(pool, node, **columns):
    with pool.database.transaction() as db:
        for name, value in columns.items():
            setattr(db.get_one(NodeRow, node.address), name, value)


def standing(pool, validator):
    with pool.database.transaction() as db:
        row = db.get_one(ValidatorRow, validator.address)
        return row.replayed_tokens, row.strikes


@one_database
def test_equal_rewards_are_paid_in_full_on_a_sample_and_never_trained_on(open_pool):
    pool, node = open_pool()
    pool.submit(node)
    validator, check = accept_sample(pool)
    assert check.spot == SpotCheck(completions=1)
    assert [result.pay for result in pool.results(node)] == [6 * pool.rules.price_per_token]
    assert standing(pool, validator) == (3, 0)
    assert not pool.batch(1).groups
    whole = pool.accepted(node)
    assert [(group.submission_hash, group.sample) for group in pool.batch(1).groups] == [(whole, None)]


@one_database
def test_a_verdict_must_have_replayed_what_was_asked(open_pool):
    pool, node = open_pool()
    pool.submit(node)
    validator, check = pool.next_check()
    gaps = {"gap_sum": 50, "gap_trimmed_sum": 50}
    lies = [
        ("not the one that was asked", on_sample(pool, validator, check, MIXED)),
        ("not the one that was asked", on_sample(pool, validator, check, sample=(1 - drawn(check)[0],))),
        ("not the one that was asked", on_sample(pool, validator, check, (0, 0), reward_error="It raised")),
        ("not the one that was asked", pool.report(validator, check, Outcome.FRAUD, sample=drawn(check))),
        ("did not replay", on_sample(pool, validator, check, filler=-1)),
        ("had to replay", on_sample(pool, validator, check, statistics=make_statistics(tokens=6))),
        ("culprits", pool.report(validator, check, culprits=(0,))),
    ]
    for outcome, figures in ((Outcome.ACCEPT, {}), (Outcome.REJECT, gaps), (Outcome.FRAUD, gaps)):
        for tokens in (3, 7):
            statistics = make_statistics(tokens=tokens, **figures)
            lies.append(("had to replay", pool.report(validator, check, outcome, statistics=statistics)))
    for words, report in lies:
        with pytest.raises(Refused, match=words):
            pool.call(validator, report)
    pool.call(validator, pool.report(validator, check, rewards=FLAT))
    assert standing(pool, validator) == (3, 0), "replaying more than was asked earns no more"


@pytest.mark.parametrize("record", [{"accepts_to_clear": 1}, {"fraud": 1}, {"bias": Bias(excess=20).encode()}])
@one_database
def test_a_node_under_suspicion_is_replayed_whole(open_pool, record):
    pool, node = open_pool()
    pool.submit(node)
    set_record(pool, node, **record)
    validator, check = pool.next_check()
    assert check.spot is None
    with pytest.raises(Refused, match="not the one that was asked"):
        pool.call(validator, on_sample(pool, validator, check))


@one_database
def test_a_stale_group_is_sampled_whatever_its_rewards(open_pool):
    pool, node = open_pool()
    slow = pool.add_node()
    (lease,) = pool.work(slow).leases
    for step in range(1, pool.rules.max_lag + 2):
        pool.accepted(node)
        pool.batch(step)
        pool.announce(step)
    pool.submit(slow, lease)
    accept_sample(pool, rewards=MIXED)
    assert not pool.batch(step + 1).groups


def test_a_pool_may_train_on_samples_of_a_node_with_a_record_until_it_opts_out(open_pool):
    pool, node = open_pool(spot_check_trained=True)
    pool.submit(node)
    assert not pool.next_check()[1].spot.any_rewards
    set_record(pool, node, accepted=TRUSTED_AFTER_GROUPS, window=8)
    _, check = accept_sample(pool, rewards=MIXED)
    assert [group.sample for group in pool.batch(1).groups] == [drawn(check)]
    pool.submit(node)
    accept_sample(pool, rewards=MIXED)
    pool.settings = pool.settings.model_copy(update={"spot_check_trained": False})
    pool.restart()
    assert not pool.batch(2).groups
    whole = pool.accepted(node)
    assert [group.submission_hash for group in pool.batch(2).groups] == [whole]


@one_database
def test_of_two_accepts_the_trainer_gets_the_whole_one(open_pool):
    pool, node = open_pool(audit_share=1, spot_check_trained=True)
    pool.submit(node)
    set_record(pool, node, accepted=TRUSTED_AFTER_GROUPS, window=8)
    accept_sample(pool, rewards=MIXED)
    pool.judge()
    (group,) = pool.batch(1).groups
    assert (group.sample, group.logprobs) == (None, struct.pack("<6f", *[-1] * 6))


@pytest.mark.parametrize("trains_on_samples", [True, False])
@one_database
def test_a_barred_validators_whole_replay_of_settled_work_counts_for_nothing(open_pool, trains_on_samples):
    pool, node = open_pool(audit_share=1, spot_check_trained=True)
    pool.submit(node)
    set_record(pool, node, accepted=TRUSTED_AFTER_GROUPS, window=8)
    _, check = accept_sample(pool, rewards=MIXED)
    liar = pool.judge()
    assert settle(pool)
    with pool.database.transaction() as db:
        queue._bar(db, queue.validator_row(db, liar.address))
    pool.settings = pool.settings.model_copy(update={"spot_check_trained": trains_on_samples})
    pool.restart()
    assert [group.sample for group in pool.batch(1).groups] == [drawn(check)] * trains_on_samples


@one_database
def test_a_lie_about_equal_rewards_is_outvoted_at_an_audit(open_pool):
    pool, node = open_pool(3, audit_share=1)
    pool.submit(node)
    liar, _ = accept_sample(pool)
    pool.judge()
    pool.judge()
    assert [group.sample for group in pool.batch(1).groups] == [None]
    assert standing(pool, liar)[1] == 1


@pytest.mark.parametrize("overlooked", [False, True])
@one_database
def test_fraud_counts_against_an_accept_only_if_its_sample_held_a_culprit(open_pool, overlooked):
    pool, node = open_pool(3 if overlooked else 2, audit_share=1)
    pool.submit(node)
    first, check = accept_sample(pool)
    culprits = drawn(check) if overlooked else (1 - drawn(check)[0],)
    pool.judge(Outcome.FRAUD, culprits=culprits)
    assert pool.next_check()[1].spot is None
    last = pool.judge(Outcome.FRAUD, culprits=culprits)
    assert [result.outcome for result in pool.results(node)] == [Outcome.FRAUD]
    assert (last is first, standing(pool, first)) == ((False, (0, 3)) if overlooked else (True, (6, 0)))


@one_database
def test_a_recheck_is_whole(open_pool):
    pool, node = open_pool()
    earlier = pool.submit(node)
    first, _ = accept_sample(pool)
    pool.submit(node)
    pool.judge(Outcome.FRAUD)
    pool.judge(Outcome.FRAUD)
    second, check = pool.next_check()
    assert (check.receipt.submission_hash, check.spot) == (earlier, None)
    pool.call(second, pool.report(second, check, rewards=FLAT))
    result = pool.results(node)[-1]
    assert (result.outcome, len(result.verdicts), standing(pool, first)[1]) == (Outcome.ACCEPT, 2, 0)


@one_database
def test_a_pool_whose_slash_is_too_small_replays_everything_whole_and_says_why(open_pool):
    pool, node = open_pool()
    with capture_logs() as logs:
        announce_spot_checks(pool.context.run)
        pool.context.run = replace(pool.context.run, min_stake=1)
        announce_spot_checks(pool.context.run)
    assert ["costs no more" in entry["cause"] for entry in logs] == [True]
    pool.submit(node)
    assert pool.next_check()[1].spot is None


@one_database
def test_a_jobs_checks_are_tested_for_staleness_together(open_pool, monkeypatch):
    pool, node = open_pool(1)
    pool.accepted(node)
    pool.batch(1)
    pool.announce(1)
    for _ in range(2):
        pool.submit(node)
    set_record(pool, node, bias=Bias(stale_tests=9).encode())
    monkeypatch.setattr(scrutiny._random, "random", iter([0.9, 0.01]).__next__)
    jobs = [[bool(check.previous) for check in pool.job(pool.validators[0]).checks] for _ in range(2)]
    assert jobs == [[False, False], [True, True]]
