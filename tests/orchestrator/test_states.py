import re
from pathlib import Path

import pytest

import prime_orchestrator
from prime_common.protocol.reasons import Outcome
from prime_orchestrator.store.tables import SubmissionRow
from prime_orchestrator.verdicts import states
from prime_orchestrator.verdicts.states import IllegalTransition, Life, life_of

TRANSITIONS = {
    "deal": lambda row: states.deal(row, "validator", 1),
    "take_back": states.take_back,
    "decide": lambda row: states.decide(row, Outcome.ACCEPT),
    "grade": lambda row: states.grade(row, (0, 1)),
    "use": lambda row: states.use(row, 1, 0),
    "reopen": states.reopen,
}
GRADED = {"outcome": "accept", "task_reward": 0.0}


@pytest.mark.parametrize(
    ("columns", "legal"),
    [
        ({}, {"deal", "decide"}),
        ({"checker": "other"}, {"take_back", "decide"}),
        ({"outcome": "accept"}, {"grade", "reopen"}),
        (GRADED, {"grade", "use", "reopen"}),
        (GRADED | {"epoch": 1}, {"use"}),
        (GRADED | {"step": 1, "use": "trained"}, {"grade", "reopen"}),
        (GRADED | {"step": 1, "use": "stale", "epoch": 1}, set()),
        (GRADED | {"outcome": None, "step": 1, "use": "trained"}, {"deal", "decide"}),
        (GRADED | {"outcome": "reject"}, set()),
        ({"outcome": "fraud", "step": 1}, set()),
    ],
)
def test_an_illegal_transition_raises_and_changes_nothing(columns, legal):
    for name, transition in TRANSITIONS.items():
        row = SubmissionRow(hash="0x01", policy_version=0, suspect=False, **columns)
        if name in legal:
            transition(row)
            continue
        before = dict(vars(row))
        with pytest.raises(IllegalTransition, match="submission 0x01, which is"):
            transition(row)
        assert vars(row) == before


def test_replay_grade_pay_and_use_are_separate(make_pool):
    pool = make_pool(run={"groups_per_step": 1})
    node = pool.add_node()

    def life(submission):
        with pool.database.transaction() as db:
            return life_of(db.get_one(SubmissionRow, submission))

    good = pool.submit(node)
    assert life(good) == Life.WAITING
    pool.next_check()
    assert life(good) == Life.DEALT
    pool.judge()
    assert life(good) == Life.ACCEPTED | Life.GRADED
    bad = pool.submit(node)
    pool.judge(Outcome.REJECT)
    pool.ahead_seconds = pool.settings.epoch_seconds + 1
    pool.duties.settle()
    assert life(good) == Life.ACCEPTED | Life.GRADED | Life.PAID
    pool.batch(1)
    assert (life(good), life(bad)) == (Life.ACCEPTED | Life.GRADED | Life.PAID | Life.USED, Life.REJECTED)


def test_no_other_module_writes_a_state_or_spells_a_condition_on_one():
    column = "(outcome|checker|dealt_at|spot_check|suspect|task_reward|has_signal|step|use|epoch)"
    write = rf"\brow\.{column}(, [\w.]+)* \|?= |update\(SubmissionRow\)"
    condition = r"SubmissionRow\.(outcome|checker|step|use|epoch)(\.| [=!<>])"
    sources = Path(prime_orchestrator.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(f"{write}|{condition}", path.read_text())] == ["states.py"]
