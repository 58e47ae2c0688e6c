"""When unpaid work pauses a node, and how it comes back. The clock is passed in."""

import itertools
import random
from contextlib import closing

import pytest

from prime_node.pay.losses import TRIAL_GROUPS, LossCheck, find_losses
from prime_node.state.efforts import Effort, Fate
from prime_node.state.ledger import Ledger

GRACE = 7260  # with epochs of an hour
NOW = 2 * 10**9
FATES = {".": Fate.ACCEPTED, "e": Fate.EXCUSED, "w": Fate.WITHHELD, "?": Fate.PENDING}


def history(letters, ago=0, tokens=None):
    """One group a second."""
    first = NOW - ago - len(letters)
    return [
        Effort(first + number, first + number, (tokens or {}).get(letter, 100), FATES[letter], "cause")
        for number, letter in enumerate(letters)
    ]


@pytest.mark.parametrize(
    ("letters", "pauses"),
    [
        ("", False),
        ("www", False),
        ("eeee", True),
        ("." * 500 + "e" * 8, False),
        ("." * 500 + "e" * 9, True),
        ("e.." * 50, False),
        ("w........." * 10, False),
        ("w......." * 10, True),
        ("e" * 200 + "." * 100, True),
    ],
)
def test_the_share_of_unpaid_work_that_pauses_a_node(letters, pauses):
    assert bool(find_losses(history(letters), NOW, GRACE)) == pauses


def test_refusing_only_the_longest_groups_does_not_hide_the_loss():
    assert find_losses(history("e..." * 8, tokens={"e": 1000}), NOW, GRACE)


@pytest.mark.parametrize(("letters", "pauses"), [("..?", True), ("..ee", True), ("..w", False), ("?..", False)])
def test_a_node_with_few_groups_pauses_once_nothing_was_accepted_for_the_grace_period(letters, pauses):
    assert bool(find_losses(history(letters, ago=GRACE), NOW, GRACE)) == pauses


def test_the_rare_losses_of_an_honest_pool_never_pause_a_node():
    groups = history(random.Random(0).choices(".ew", (98, 1, 1), k=3000), ago=GRACE)
    groups.append(Effort(NOW, NOW, 100, Fate.ACCEPTED))
    for end in range(1, len(groups)):
        assert find_losses(groups[max(end - 64, 0) : end], groups[end - 1].dated_at, GRACE) is None


def test_an_accept_that_is_taken_back_is_recent_and_one_that_is_restored_is_not():
    revoked = Effort(1, 2, 100, Fate.ACCEPTED).after(Fate.WITHHELD, "unchecked", 50)
    assert (revoked.dated_at, revoked.after(Fate.ACCEPTED, "", 60).dated_at) == (50, 1)


@pytest.fixture
def ledger(tmp_path):
    with closing(Ledger(tmp_path / "ledger")) as ledger:
        names = map(str, itertools.count())

        def make(letters, moment):
            for letter in letters:
                ledger.set_effort(next(names), Effort(moment, moment, 100, FATES[letter], "unchecked"))

        ledger.make = make
        yield ledger


def test_a_backlog_pauses_a_node_only_past_the_grace_period_and_until_the_verdicts_come(ledger):
    check = LossCheck(ledger)
    ledger.make("?" * 20, NOW)
    check.run(NOW + GRACE - 1, GRACE)
    assert (check.complaint, check.allowance()) == (None, None)
    check.run(NOW + GRACE, GRACE)
    assert "16 of its last 16 groups (16 no verdict)" in check.complaint
    assert check.allowance() == 0
    for name in map(str, range(20)):
        ledger.set_effort(name, ledger.effort(name).after(Fate.ACCEPTED, "", NOW + GRACE + 1))
    check.run(NOW + GRACE + 2, GRACE)
    assert (check.complaint, check.allowance()) == (None, None)


def test_each_failed_trial_doubles_the_wait_up_to_a_day_and_a_passed_one_ends_the_pause(ledger):
    check, now = LossCheck(ledger), NOW
    for wait in (*(GRACE / 4 * 2**count for count in range(6)), 86_400, 86_400):
        ledger.make("w" * TRIAL_GROUPS, now)
        for moment, allowance in ((now, 0), (now + wait - 1, 0), (now + wait, TRIAL_GROUPS)):
            check.run(moment, GRACE)
            assert check.complaint and check.allowance() == allowance
        now += wait
    ledger.make("w.", now)
    check.run(now, GRACE)
    assert check.allowance() == 2
    ledger.make("..", now)
    check.run(now, GRACE)
    assert (check.complaint, check.allowance()) == (None, None)

    # A short spell of paying does not win back the short wait.
    ledger.make("." * 100, now + 1)
    check.run(now + 1, GRACE)
    ledger.make("w" * 20, now + 2)
    for moment in (now + 2, now + 86_400):
        check.run(moment, GRACE)
        assert check.allowance() == 0


def test_a_restart_starts_a_trial_but_does_not_renew_one(ledger):
    ledger.make("eeee", NOW)
    LossCheck(ledger).run(NOW, GRACE)
    restarted = LossCheck(ledger)
    assert restarted.allowance() == 0
    restarted.run(NOW + 1, GRACE)
    ledger.make("???", NOW + 2)
    assert restarted.allowance() == LossCheck(ledger).allowance() == 1


def test_work_that_went_late_while_the_node_was_off_costs_no_wait(ledger):
    ledger.make("eeee", NOW - 86_400)
    check = LossCheck(ledger)
    for _ in range(2):
        check.run(NOW, GRACE)
    assert check.allowance() == TRIAL_GROUPS


@pytest.mark.parametrize(("share", "pauses"), [(0.3, False), (0.6, True), (0.9, True)])
def test_a_pool_that_accepts_everything_and_takes_it_back_later_must_still_pay_half(ledger, share, pauses):
    """Each group is seen twice, as an accept and then as a loss, so under half of what the node sees is lost."""
    check, delay = LossCheck(ledger), 70
    for number in range(2 * delay):
        now, earlier = NOW + number * GRACE / delay, number - delay
        ledger.set_effort(f"group {number}", Effort(now, now, 100, Fate.ACCEPTED))
        if earlier >= 0 and int((earlier + 1) * share) > int(earlier * share):
            name = f"group {earlier}"
            ledger.set_effort(name, ledger.effort(name).after(Fate.WITHHELD, "disputed", now))
            ledger.set_effort(name, ledger.effort(name).after(Fate.EXCUSED, "disputed", now))
        check.run(now, GRACE)
    assert bool(check.complaint) == pauses
