import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from prime_common.errors import PrimeError
from prime_common.protocol.group import Sampling
from prime_common.protocol.messages import Result
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import Domain, Key
from prime_common.protocol.work import Assignment, sign_assignment, sign_submission
from prime_node.state.efforts import Effort, Fate
from prime_node.state.ledger import KEPT_EFFORTS, Ledger

KEY = Key(b"\1" * 32)
DOMAIN = Domain(1337, KEY.address)
HASH = "0x" + "00" * 32
RUN = "0x" + "22" * 32


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(tmp_path / "ledger.sqlite")
    yield ledger
    ledger.close()


def add(ledger, issued_at, sent=True, rules_hash=None):
    sampling = Sampling(prompt_tokens=(1,), group_size=2, temperature=1, max_tokens=1, stop_tokens=(), seed=HASH)
    fields = {"pool_id": 1, "run_hash": HASH, "policy_version": 0, "policy_hash": HASH, "node": KEY.address}
    assignment = Assignment(**fields, sampling=sampling, issued_at=issued_at, deadline=issued_at, rules_hash=rules_hash)
    submission = sign_submission(KEY, DOMAIN, sign_assignment(KEY, DOMAIN, assignment), os.urandom(20_000))
    ledger.add(name := submission.hash(DOMAIN), submission, 2)
    if sent:
        ledger.mark_sent(name, None)
    return name


def test_evidence_goes_by_age_and_then_by_the_cap_but_the_outbox_and_unpaid_verdicts_stay(ledger):
    unsent = add(ledger, 0, sent=False)
    names = [add(ledger, moment) for moment in range(1, 41)]
    for sequence, name in enumerate(names, 1):
        ledger.record(Result(sequence=sequence, submission_hash=name, outcome=Outcome.ACCEPT), 10**30, now=sequence)

    ledger.prune(expired_before=11, settled_before=6, max_bytes=2**30)
    assert [ledger.submission(name) is not None for name in names] == [False] * 10 + [True] * 30
    assert [ledger.owed_for(name) > 0 for name in names] == [False] * 5 + [True] * 35

    ledger.prune(expired_before=11, settled_before=6, max_bytes=400_000)
    assert ledger.size_bytes() <= 400_000 and ledger.submission(names[-1]) and not ledger.submission(names[10])

    ledger.prune(expired_before=100, settled_before=6, max_bytes=0)
    assert ledger.next_unsent().hash(DOMAIN) == unsent and ledger.owed_for(names[5]) == 10**30
    assert (ledger.totals().owed, ledger.owed_before(21)) == (40 * 10**30, 20 * 10**30)


def test_pay_falls_due_by_the_age_of_the_work_too_so_a_slow_accept_gains_the_pool_no_time(ledger):
    name = add(ledger, 0)
    made_at = ledger.effort(name).made_at
    ledger.record(Result(sequence=1, submission_hash=name, outcome=Outcome.ACCEPT), 7, now=made_at + 100)
    assert [ledger.owed_before(made_at + 50, made_at + shift) for shift in (-1, 1)] == [0, 7]


def test_pruning_keeps_unexplained_losses_and_the_last_groups(ledger):
    fates = [Fate.PENDING, Fate.WITHHELD, Fate.EXCUSED, *[Fate.ACCEPTED] * 100]
    for number, fate in enumerate(fates):
        ledger.set_effort(str(number), Effort(number, number, 1, fate))
    ledger.prune(expired_before=1000, settled_before=1000, max_bytes=0)
    assert [ledger.count_efforts(fate) for fate in Fate] == [1, KEPT_EFFORTS, 0, 1]


def test_a_groups_run_is_kept_as_long_as_any_record_of_it(ledger):
    name = add(ledger, 0, rules_hash=RUN)
    ledger.prune(expired_before=10, settled_before=0, max_bytes=0)
    assert (ledger.submission(name), ledger.run_of(name)) == (None, RUN)
    for sequence in (1, 2):
        ledger.record(Result(sequence=sequence, submission_hash=name, outcome=Outcome.ACCEPT), 7, now=50)
    for number, one in enumerate([name, *map(str, range(KEPT_EFFORTS))]):
        ledger.set_effort(one, Effort(number, number, 1, Fate.ACCEPTED))
    ledger.prune(expired_before=10, settled_before=10, max_bytes=2**30)
    assert (ledger.effort(name), ledger.owed_for(name), ledger.run_of(name)) == (None, 7, RUN)
    ledger.prune(expired_before=60, settled_before=60, max_bytes=2**30)
    assert ledger.run_of(name) is None


def test_a_ledger_from_before_runs_keeps_its_groups_and_learns_the_runs_of_new_ones(ledger, tmp_path):
    old = add(ledger, 0)
    ledger.close()
    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database:
        triggers = "".join(f"DROP TRIGGER {table}_gone;" for table in ("submissions", "results", "efforts"))
        database.executescript(f"{triggers} DROP TABLE group_runs; PRAGMA user_version = 2;")
    with closing(Ledger(tmp_path / "ledger.sqlite")) as opened:
        assert opened.effort(old).tokens == 2
        assert (opened.run_of(old), opened.run_of(add(opened, 1, rules_hash=RUN))) == (None, RUN)


def test_a_ledger_of_the_first_release_keeps_its_debts_and_tracks_new_work(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "formats/releases/0.1.0/worker/ledger.sqlite", tmp_path)
    with closing(Ledger(Path(path))) as ledger:
        assert ledger.owed_before(2**40) == ledger.totals().owed > 0
        name = add(ledger, 0, rules_hash=RUN)
        assert (ledger.effort(name).fate, ledger.run_of(name)) == (Fate.PENDING, RUN)


def test_a_damaged_or_newer_file_says_what_to_do(tmp_path):
    (tmp_path / "damaged").write_bytes(b"x" * 5000)
    with pytest.raises(PrimeError, match="Move it away"):
        Ledger(tmp_path / "damaged")
    database = sqlite3.connect(tmp_path / "newer")
    database.execute("PRAGMA user_version = 4")
    database.close()
    with pytest.raises(PrimeError, match="Upgrade"):
        Ledger(tmp_path / "newer")


def test_a_new_ledger_can_be_opened_by_several_at_once(tmp_path):
    together = threading.Barrier(4)

    def open_new(number):
        together.wait()
        with closing(Ledger(tmp_path / f"{number // 4}.sqlite")) as ledger:
            return ledger.totals().submitted

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(open_new, range(80))) == [0] * 80
