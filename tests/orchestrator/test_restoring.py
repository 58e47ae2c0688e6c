"""An old backup is put back, and nodes show what they hold."""

import shutil
import subprocess
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from sqlalchemy import make_url

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol import messages
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.verdict import sign_verdict
from prime_common.protocol.work import sign_assignment, sign_receipt
from prime_orchestrator.api.reports import Page, step_reports
from prime_orchestrator.recovery.backup import back_up
from prime_orchestrator.recovery.catching_up import catch_up
from prime_orchestrator.store.database import Database
from prime_orchestrator.store.tables import NodeRow, SubmissionRow
from tests.orchestrator.conftest import one_database
from tests.support.chain import make_rules, new_key

PRICE, WAGE = 10**15, 10**14
GROUP_PAY, REPLAY_PAY = 6 * PRICE, 6 * WAGE
RULES = {"validator_price_per_token": WAGE}


@pytest.fixture
def pool(make_pool):
    return make_pool(rules=RULES, run={"groups_per_step": 100})


class Holder:
    """A node, with what a worker keeps."""

    def __init__(self, pool, owner=None):
        self.pool, self.owner = pool, owner or pool.dev.funded_key()
        self.key, self.sent, self.results, self.sequence = pool.add_node(self.owner), {}, {}, 0

    def submit(self, lease=None):
        submission = self.pool.sign(self.key, lease or self.pool.work(self.key).leases[0])
        receipt = self.pool.call(self.key, messages.Submit(submission=submission)).receipt
        self.sent[receipt.submission_hash] = submission, receipt
        return receipt.submission_hash

    def earn(self, lease=None, **changes):
        name = self.submit(lease)
        self.pool.judge(**changes)
        self.beat()
        return name

    def beat(self):
        report = self.pool.call(self.key, messages.Heartbeat(results_after=self.sequence, filled_until=0))
        for result in report.results:
            self.results[result.submission_hash], self.sequence = result, result.sequence
        return report

    def reclaim(self, name, **changes):
        (submission, receipt), result = self.sent[name], self.results.get(name)
        fields = {"submission": submission, "receipt": receipt, "verdicts": result.verdicts if result else ()}
        self.pool.call(self.key, messages.Reclaim(**fields | changes))

    def reclaim_all(self):
        gaps = self.beat().gaps
        for name, (_, receipt) in self.sent.items():
            if any(gap.since <= receipt.received_at <= gap.until for gap in gaps):
                self.reclaim(name)


def backup_of(pool, name="backup"):
    back_up(pool.url, path := pool.plan.dir / name)
    return path


def restore(pool, backup):
    pool.database.close()
    url = make_url(pool.url)
    if url.get_backend_name() == "sqlite":
        shutil.copyfile(backup, url.database)
    else:
        name = url.set(drivername="postgresql").render_as_string()
        subprocess.run(["pg_restore", "--clean", "--single-transaction", "--dbname", name, backup], check=True)
    pool.ahead_seconds += 2
    pool.restart()
    pool.ahead_seconds += 2


def settle(pool):
    """Until the replays' hold is over too. Gives the newest pay roll."""
    for _ in range(2):
        pool.ahead_seconds += 2 * pool.settings.epoch_seconds + 1
        pool.duties.settle()
    epoch = pool.dev.chain.latest_epoch(pool.on_chain.id)
    return Counter({it.owner: it.cumulative for it in Leaves.decode(pool.origin.document(epoch.leaves_hash)).leaves})


def outcome_of(pool, name):
    with pool.database.transaction() as db:
        return (row := db.get(SubmissionRow, name)) and (row.outcome or "queued")


def publish(pool, version):
    (folder := pool.plan.dir / "weights").mkdir(exist_ok=True)
    shutil.copyfile(Path(pool.model) / "model.safetensors", folder / "model.safetensors")
    while len(pool.origin.versions()) <= version:
        (folder / "config.json").write_text(f'{{"version": {len(pool.origin.versions())}}}')
        manifest = pool.origin.publish(folder, pool.trainer, full_every=1)
    return messages.AnnouncePolicy(policy=PolicyVersion(version=version, hash=manifest.content_hash))


def take_step(pool, node, step):
    names = [node.earn(), node.earn()]
    assert len(pool.batch(step).groups) == 2
    pool.call(pool.trainer, announcement := publish(pool, step))
    return names, announcement


def test_every_group_is_paid_exactly_once_whatever_the_backup_knew_of_it(pool):
    first, second = Holder(pool), Holder(pool)
    first.earn()
    settle(pool)
    first.earn()  # accepted in the backup, and settled after it
    lease = pool.work(second.key).leases[0]  # open in the backup
    first.submit()  # queued in the backup
    backup = backup_of(pool)
    pool.judge()
    second.earn(lease)
    second.earn()
    before = settle(pool)
    first.earn()  # never settled
    undecided = second.submit()

    restore(pool, backup)
    pool.duties.keep_time()  # the open lease expires
    second.earn()
    pool.judge_all()
    early = settle(pool)
    assert early[second.owner.address] == before[second.owner.address] + GROUP_PAY  # new work is not held against it
    assert early[first.owner.address] == before[first.owner.address]
    for _ in range(2):
        first.reclaim_all()
        second.reclaim_all()
    assert outcome_of(pool, undecided) == "queued"
    pool.judge_all()
    paid = settle(pool)
    assert (paid[first.owner.address], paid[second.owner.address]) == (4 * GROUP_PAY, 4 * GROUP_PAY)
    # The queued group was replayed twice. Nobody shows the first replay, so its advance may use up another's pay.
    assert sum(paid[each.address] for each in pool.validators) in (8 * REPLAY_PAY, 9 * REPLAY_PAY)
    assert [node.beat().earned for node in (first, second)] == [4 * GROUP_PAY] * 2
    assert second.results[undecided].outcome is Outcome.ACCEPT
    assert pool.summary(second.key).expired == 0


def test_results_go_on_from_a_higher_number_for_a_worker_that_reclaims_nothing(pool):
    node, backup = Holder(pool), backup_of(pool)
    for _ in range(3):
        node.earn()
    restore(pool, backup)
    assert node.earn() in node.results
    assert pool.call(node.key, messages.Heartbeat()).gaps is None


@one_database
def test_the_same_backup_twice_and_one_made_before_the_nodes_came_back(make_pool):
    pool = make_pool(rules=RULES, run={"groups_per_step": 100}, epoch_seconds=1)
    node, old = Holder(pool), backup_of(pool)
    node.earn()
    settle(pool)
    node.earn()
    restore(pool, old)
    node.earn()
    newer = backup_of(pool, "newer")
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 3 * GROUP_PAY
    for backup, groups in ((newer, 4), (old, 5)):
        node.earn()
        restore(pool, backup)
        assert len(node.beat().gaps) == 1
        node.reclaim_all()
        assert settle(pool)[node.owner.address] == groups * GROUP_PAY


@one_database
def test_an_answer_to_a_lease_that_the_backup_lacks_is_taken_and_graded_on_its_own_problem(pool):
    node = Holder(pool)
    backup = backup_of(pool)
    pool.submit(pool.add_node())
    lease = pool.work(node.key).leases[0]
    restore(pool, backup)
    name = node.submit(lease)
    _, check = pool.next_check()
    assert (check.receipt.submission_hash, check.problem) == (name, pool.dataset.draw(1).problem)


@one_database
def test_a_plain_restart_lets_no_verdict_in_by_the_back_door(pool):
    node = Holder(pool)
    refused, queued = node.earn(outcome=Outcome.REJECT), node.submit()
    pool.restart()
    for name in (refused, queued):
        submission, receipt = node.sent[name]
        check = messages.Check(submission=submission, receipt=receipt, problem=pool.dataset.draw(0).problem)
        node.reclaim(name, verdicts=[pool.report(each, check).verdict for each in pool.validators])
    assert (outcome_of(pool, refused), outcome_of(pool, queued)) == (Outcome.REJECT, "queued")


@one_database
@pytest.mark.parametrize("fault", ["a stranger", "banned", "tokens", "statistics", "another group", "in doubt"])
def test_an_unsound_accept_only_gets_the_group_a_replay(pool, fault):
    node = Holder(pool)
    other = node.earn()
    if fault == "in doubt":
        with pool.database.transaction() as db:
            db.get_one(NodeRow, node.key.address).accepts_to_clear = 5
    backup, name = backup_of(pool), node.submit()
    validator, check = pool.next_check()
    verdict = pool.report(validator, check).verdict.verdict
    restore(pool, backup)
    changes = {
        "tokens": {"tokens": 600},
        "statistics": {"statistics": pool.report(validator, check, Outcome.FRAUD).verdict.verdict.statistics},
        "another group": {"submission_hash": other},
    }
    if fault == "banned":
        pool.order("ban", validator.address)
    signer = new_key() if fault == "a stranger" else validator
    signed = sign_verdict(signer, pool.dev.chain.domain, verdict.model_copy(update=changes.get(fault, {})))
    node.reclaim(name, verdicts=[signed, signed])
    assert outcome_of(pool, name) == "queued"


@one_database
def test_what_the_orchestrator_did_not_sign_for_this_pool_is_refused(pool):
    node, backup, domain = Holder(pool), backup_of(pool), pool.dev.chain.domain
    name = node.earn()
    submission, receipt = node.sent[name]
    restore(pool, backup)

    def signed_for(submission, at=receipt.received_at):
        return {
            "submission": submission,
            "receipt": sign_receipt(pool.orchestrator, domain, submission.hash(domain), at),
        }

    elsewhere = sign_assignment(pool.orchestrator, domain, submission.assignment.model_copy(update={"pool_id": 99}))
    with pytest.raises(Refused, match="did not sign that receipt"):
        node.reclaim(name, receipt=sign_receipt(node.key, domain, name, receipt.received_at))
    with pytest.raises(Refused, match="did not sign that receipt"):
        node.reclaim(name, submission=pool.sign(node.key, submission.lease, tokens=(5, 6, 7, 0)))
    with pytest.raises(Refused, match="another pool's"):
        node.reclaim(name, **signed_for(pool.sign(node.key, elsewhere)))
    with pytest.raises(Refused, match="no such lease"):
        pool.call(pool.add_node(), messages.Reclaim(submission=submission, receipt=receipt))
    node.reclaim(name, **signed_for(submission, submission.assignment.deadline + 1))
    assert node.beat().results[-1].reason == Reason.LATE
    with pytest.raises(Refused, match="already has another submission"):
        node.reclaim(name, **signed_for(pool.sign(node.key, submission.lease, tokens=(5, 0))))


@one_database
def test_lost_work_never_takes_more_than_the_escrow_holds(make_pool):
    rules = make_rules()
    pool = make_pool(escrow=rules.group_size * rules.max_tokens * PRICE + GROUP_PAY, run={"groups_per_step": 100})
    node, backup = Holder(pool), backup_of(pool)
    names = [node.earn(), node.earn()]
    settle(pool)
    restore(pool, backup)
    assert "escrow" in pool.work(node.key).idle_reason
    with pytest.raises(Refused, match="escrow cannot cover") as caught:
        node.reclaim(names[0])
    assert caught.value.code.may_pass_later


def test_the_trainer_goes_on_after_its_last_step_and_gets_no_group_twice(make_pool):
    pool = make_pool()
    node = Holder(pool)
    trained, _ = take_step(pool, node, 1)
    trained += [node.earn(), node.earn()]
    backup = backup_of(pool)
    assert len(pool.batch(2).groups) == 2
    pool.call(pool.trainer, publish(pool, 2))
    names, announcement = take_step(pool, node, 3)
    restore(pool, backup)

    node.reclaim_all()
    assert not pool.work(node.key).leases
    assert pool.call(pool.trainer, messages.RequestBatch(step=2, offset=0)).lost
    with pytest.raises(Refused, match="restore lost the batch of step 2"):
        pool.batch(2)
    assert pool.batch(4).announce
    pool.call(pool.trainer, announcement)
    assert pool.batch(4) == messages.Batch(retry_seconds=pool.settings.poll_seconds)
    fresh, _ = take_step(pool, node, 4)
    assert not {*fresh} & {*trained, *names}
    with pool.database.transaction() as db:
        steps = step_reports(db, pool.context, Page(0, 10))
    assert [(step.step, {*step.groups}) for step in steps] == [(1, {*trained[:2]}), (4, {*fresh})]


@one_database
def test_a_step_that_was_under_way_at_the_restore_is_taken_once_it_is_published(make_pool):
    pool = make_pool()
    node = Holder(pool)
    publish(pool, 0)
    node.earn()
    node.earn()
    backup = backup_of(pool)
    assert pool.batch(1).groups
    restore(pool, backup)
    with pytest.raises(Refused, match="has had no batch"):
        pool.announce(1)
    pool.call(pool.trainer, publish(pool, 1))
    assert not pool.batch(2).groups


@one_database
def test_restored_groups_with_no_signal_do_not_end_the_run(make_pool):
    pool = make_pool(give_up_factor=2)
    node, backup = Holder(pool), backup_of(pool)
    for step in (1, 2):
        node.earn(rewards=(1.0, 1.0))
        node.earn(rewards=(1.0, 1.0))
        take_step(pool, node, step)
    restore(pool, backup)
    node.reclaim_all()
    assert not pool.batch(3).stop_reason


@one_database
def test_queued_work_whose_weights_are_gone_is_paid_on_its_verdict_or_else_given_up(make_pool):
    pool = make_pool(audit_share=1)
    node, absent = Holder(pool), Holder(pool)
    shown, unshown = node.submit(), absent.submit()
    pool.judge()
    backup = backup_of(pool)
    pool.judge_all()
    node.beat()
    publish(pool, 3)
    pool.origin.prune(1)
    restore(pool, backup)
    assert pool.next_check() is None
    node.reclaim_all()
    pool.duties.keep_time()
    assert (outcome_of(pool, shown), outcome_of(pool, unshown)) == (Outcome.ACCEPT, "queued")
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.duties.keep_time()
    assert absent.beat().results[-1].reason == Reason.UNCHECKED


@one_database
def test_no_weights_are_pruned_while_work_with_no_verdict_may_still_come_back(make_pool):
    pool = make_pool(keep_versions=1)
    backup = backup_of(pool)
    publish(pool, 6)
    restore(pool, backup)
    pool.duties.watcher.read_cases()
    pool.duties.prune()
    assert 0 in pool.origin.versions()
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.duties.prune()
    assert 0 not in pool.origin.versions()


@one_database
def test_a_closed_pool_is_not_finalized_before_nodes_can_reclaim(pool):
    node, backup = Holder(pool), backup_of(pool)
    node.earn()
    settle(pool)
    node.earn()
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    restore(pool, backup)
    pool.duties.settle()
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 2 * GROUP_PAY
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized


@one_database
def test_neither_a_stolen_keys_root_nor_an_empty_database_is_taken_over(pool, tmp_path):
    node = Holder(pool)
    node.earn()
    paid = settle(pool)
    with (
        closing(Database(f"sqlite:///{tmp_path}/empty.sqlite")) as empty,
        pytest.raises(PrimeError, match="not in this"),
    ):
        catch_up(empty, pool.context.run, pool.dev.chain, pool.origin)
    index = pool.dev.chain.latest_epoch(pool.on_chain.id).index + 1
    pool.dev.chain.settle(pool.orchestrator, Leaves.of(pool.on_chain.id, index, {**paid, new_key().address: PRICE}))
    with pytest.raises(PrimeError, match=f"epoch {index} is on chain but not in this database"):
        pool.restart()


@one_database
def test_an_epoch_that_names_an_older_pay_roll_is_not_taken_over(pool):
    node = Holder(pool)
    node.earn()
    settle(pool)
    chain = pool.dev.chain
    last = chain.latest_epoch(pool.on_chain.id)
    forged = Mock(pool_id=pool.on_chain.id, epoch=last.index + 1)
    forged.tree().root, forged.total.return_value, forged.hash.return_value = last.root, last.total, last.leaves_hash
    chain.settle(pool.orchestrator, forged)
    with pytest.raises(PrimeError, match="its key is stolen"):
        pool.restart()


@one_database
@pytest.mark.parametrize("left", [0, GROUP_PAY // 2])
def test_a_closed_pool_settles_though_a_lost_epoch_spent_what_the_backup_had_reserved(make_pool, left):
    pool = make_pool(escrow=2 * GROUP_PAY + left, rules={"max_tokens": 3}, run={"groups_per_step": 100})
    first, second = Holder(pool), Holder(pool)
    first.submit()
    backup = backup_of(pool)
    pool.judge(Outcome.REJECT)
    second.earn()
    second.earn()
    settle(pool)
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    restore(pool, backup)
    pool.judge()
    paid = settle(pool)
    assert (paid[first.owner.address], paid[second.owner.address]) == (left, 2 * GROUP_PAY)
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized


@one_database
def test_time_in_which_the_orchestrator_is_down_again_is_not_taken_from_the_nodes(pool):
    node, backup = Holder(pool), backup_of(pool)
    node.earn()
    settle(pool)
    node.earn()
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    restore(pool, backup)
    pool.ahead_seconds += pool.settings.lease_seconds
    pool.restart()
    pool.duties.settle()
    assert not pool.dev.chain.escrow(pool.on_chain.id).finalized
    node.reclaim_all()
    assert settle(pool)[node.owner.address] == 2 * GROUP_PAY
    pool.restart()  # they have had their time
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized


@one_database
def test_an_accusation_that_was_pending_in_the_backup_waits_for_the_operator(pool):
    node = Holder(pool)
    node.submit()
    pool.judge_all(lambda *_: Outcome.FRAUD)
    backup = backup_of(pool)
    pool.restart()
    assert pool.admin_state().held == ()
    publish(pool, 1)
    restore(pool, backup)
    assert [held.node for held in pool.admin_state().held] == [node.key.address]
    assert not any(pool.job(validator).accusation for validator in pool.validators)


@one_database
def test_a_pool_that_was_finalized_after_the_backup_is_sent_no_more_roots(pool):
    Holder(pool).earn()
    backup = backup_of(pool)
    pool.dev.chain.close_pool(pool.operator, pool.on_chain.id)
    pool.duties.read_chain()
    paid = settle(pool)
    pool.duties.settle()
    assert pool.dev.chain.escrow(pool.on_chain.id).finalized
    restore(pool, backup)
    assert settle(pool) == paid
