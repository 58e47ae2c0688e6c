"""Groups live in files, and reach the trainer in pages. A lost file costs one group, and stops nothing."""

import shutil
from types import SimpleNamespace

import pytest

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused, pack, unpack_reply
from prime_common.protocol import messages
from prime_common.protocol.payload import unpack_tokens
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.signing import hash_bytes
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.training import pages
from prime_trainer.supply.pool import read_pages
from tests.orchestrator.conftest import one_database

DAMAGES = {
    "missing": lambda path: path.unlink(),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    # No process maps its first page, so reading this gives the error of a bad sector.
    "unreadable": lambda path: path.unlink() or path.symlink_to("/proc/self/mem"),
}
any_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


def files_of(pool, submission):
    """Its payload, and its log-probabilities if it has any."""
    with pool.database.transaction() as db:
        payload = db.get_one(SubmissionRow, submission).payload_hash
    folder = pool.plan.dir / "orchestrator/groups" / submission
    return sorted(folder.iterdir(), key=lambda path: path.name != payload)


def fetch(pool, step=1):
    """As the trainer does, through the wire's form. Gives the batch and the number of its pages."""
    asked = []

    def call_until(request, _stop):
        asked.append(request)
        return unpack_reply(request, pack(pool.call(pool.trainer, request)))

    return read_pages(SimpleNamespace(call_until=call_until), step, None), len(asked)


def test_pages_add_up_to_the_batch_that_an_earlier_trainer_gets(make_pool, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_BYTES", 50)
    pool = make_pool(run={"groups_per_step": 3})
    node = pool.add_node()
    names = [pool.accepted(node) for _ in range(3)]
    (paged, count), whole = fetch(pool), pool.batch(1)
    assert (count, [group.submission_hash for group in paged.groups]) == (2, names)
    assert [group.completions for group in paged.groups] == [()] * 3
    unpacked = [{"completions": tuple(map(unpack_tokens, group.packed)), "packed": None} for group in paged.groups]
    groups = tuple(group.model_copy(update=each) for group, each in zip(paged.groups, unpacked, strict=True))
    assert paged.model_copy(update={"groups": groups}) == whole
    assert whole.groups[0].completions == ((5, 6, 0),) * 2


@one_database
@any_damage
def test_a_lost_payload_leaves_its_group_unpaid_and_the_queue_moving(pool, damage):
    node = pool.add_node()
    lost, kept = (pool.submit(node, lease) for lease in pool.work(node, capacity=2).leases)
    damage(files_of(pool, lost)[0])
    pool.judge_all()
    told = {result.submission_hash: (result.outcome, result.reason) for result in pool.results(node)}
    assert told == {lost: (Outcome.REJECT, Reason.UNCHECKED), kept: (Outcome.ACCEPT, None)}
    assert len(pool.work(node, capacity=3).leases) == 3, "the node's window is not narrowed"


@one_database
def test_an_audit_that_has_lost_the_first_log_probabilities_asks_again(make_pool):
    pool = make_pool(audit_share=1)
    node = pool.add_node()
    submission = pool.submit(node)
    first = pool.judge()
    files_of(pool, submission)[1].unlink()
    validator, check = pool.next_check()
    other = bytes.fromhex("010080bf") * 6  # the float next to -1, so another file
    report = pool.report(validator, check, logprobs_hash=hash_bytes(other))
    pool.call(validator, report.model_copy(update={"logprobs": other}))
    assert not pool.results(node)
    assert pool.judge() is first
    assert [result.outcome for result in pool.results(node)] == [Outcome.ACCEPT]


@one_database
@pytest.mark.parametrize("place", [0, 1], ids=["payload", "log-probabilities"])
def test_a_group_with_a_missing_file_is_paid_and_another_takes_its_place(pool, place):
    node = pool.add_node()
    lost, kept = pool.accepted(node), pool.accepted(node)
    files_of(pool, lost)[place].unlink()
    assert not pool.batch(1).groups
    later = pool.accepted(node)
    assert [group.submission_hash for group in fetch(pool)[0].groups] == [kept, later]
    assert pool.summary(node).accepted == 3


@one_database
@any_damage
def test_a_file_that_is_lost_from_a_batch_is_never_trained_on(pool, damage):
    node = pool.add_node()
    lost, kept = pool.accepted(node), pool.accepted(node)
    pool.batch(1)
    damage(files_of(pool, lost)[0])
    assert [group.submission_hash for group in fetch(pool)[0].groups] == [kept]
    rollouts = pool.call(pool.trainer, messages.RequestRollouts(step=1)).groups
    assert [group.submission_hash for group in rollouts] == [kept]
    shutil.rmtree(pool.plan.dir / "orchestrator/groups")
    assert fetch(pool)[0] == messages.Batch(task_reward=0.5, files_lost=True)
    with pytest.raises(Refused, match="files of step 1's batch are lost"):
        pool.batch(1)
    pool.announce(1)
    later = [pool.accepted(node), pool.accepted(node)]
    assert [group.submission_hash for group in fetch(pool, 2)[0].groups] == later


def test_a_start_without_the_folder_is_refused_before_it_can_reject_any_work(pool, tmp_path):
    node = pool.add_node()
    pool.submit(node)
    folder = pool.plan.dir / "orchestrator/groups"
    folder.rename(tmp_path / "not mounted")
    with pytest.raises(PrimeError, match=f"{folder} is missing"):
        pool.restart()
    folder.mkdir()  # the operator's word that they are gone
    pool.restart()
    (tmp_path / "not mounted").rename(folder)
    pool.ahead_seconds += pool.settings.lease_seconds + 1  # the time that its node has to send it again
    pool.judge()
    assert [result.outcome for result in pool.results(node)] == [Outcome.ACCEPT]
