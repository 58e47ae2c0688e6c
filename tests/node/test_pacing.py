"""When a claim is worth its gas."""

import random
from collections import Counter

import pytest

from prime_contracts.client import CLAIM_GAS
from prime_contracts.records import Hardware, Node, NodeStatus
from prime_node.pay.gas import Purse
from prime_node.pay.pacing import DUST_SECONDS, SPIKE_SECONDS, ClaimPace, Haste, turns_to_wait

FEE, SPACING, DAY = 10**8, 1800, 86_400


def claim_times(epoch_seconds, haste=Haste.ROUTINE, is_dust=False, fee=lambda now: FEE):
    """Two days of a pool that adds pay every epoch, looked at twice a minute."""
    pace, times = ClaimPace(SPACING), []
    for now in range(0, 2 * DAY, 30):
        is_due = not times or now // epoch_seconds > times[-1] // epoch_seconds
        if is_due and not pace.obstacle(now, haste, is_dust, fee(now), 0):
            pace.note_claim(now, fee(now))
            times.append(now)
    return times


def test_hourly_epochs_are_each_claimed_at_once_and_short_ones_cost_no_more_than_half_hourly_ones():
    assert claim_times(3600) == list(range(0, 2 * DAY, 3600))
    assert claim_times(30) == list(range(0, 2 * DAY, SPACING))


@pytest.mark.parametrize("haste", [Haste.ENDING, Haste.DANGER])
def test_last_epochs_are_claimed_at_once_but_a_pool_that_is_always_ending_cannot_drain_the_gas(haste):
    times = claim_times(30, haste, is_dust=True)
    assert times[:9] == list(range(0, 270, 30)) and len(times) == 2 * DAY // SPACING + 8


def test_dust_is_claimed_daily():
    assert claim_times(3600, is_dust=True) == [DUST_SECONDS]


def test_a_spike_is_waited_out_unless_it_lasts_or_the_pay_is_in_danger():
    def spike(until):
        return lambda now: 5 * FEE if 3000 < now < until else FEE

    assert claim_times(3600, fee=spike(9000))[:3] == [0, 9000, 10_800]
    assert claim_times(3600, fee=spike(9 * DAY))[:3] == [0, 3600 + SPIKE_SECONDS, 7200 + SPIKE_SECONDS]
    assert claim_times(3600, Haste.DANGER, fee=spike(9000))[:3] == [0, 3600, 7200]
    assert claim_times(3600, fee=lambda now: FEE if now else 1)[:2] == [0, 3600]  # a lull sets no standard


def test_a_turn_counts_from_when_nothing_else_holds_the_claim():
    pace = ClaimPace(SPACING)
    pace.note_claim(0)
    waits = [
        bool(pace.obstacle(now, Haste.ROUTINE, False, FEE, 60)) for now in (10, SPACING, SPACING + 59, SPACING + 60)
    ]
    assert waits == [True, True, True, False]


def test_an_owners_nodes_agree_on_who_goes_first_and_share_the_cost():
    def node(number, pool_id=1, status=NodeStatus.ACTIVE):
        return Node(f"0x{number:040x}", "owner", pool_id, 1, status, 0, 0, 0, 0, Hardware())

    nodes = [node(1, status=NodeStatus.UNBONDING), node(2, pool_id=2), *map(node, range(3, 7))]
    firsts = Counter()
    for claimed in range(200):
        turns = [turns_to_wait(one.address, nodes, 1, claimed) for one in nodes]
        assert turns[:2] == [3, 3] and sorted(turns[2:]) == [0, 1, 2, 2]
        firsts[turns.index(0)] += 1
    assert min(firsts[number] for number in range(2, 6)) > 30


def test_no_claim_can_spend_what_is_kept_for_an_appeal():
    draw = random.Random(0)
    for _ in range(2000):
        purse = Purse(*(int(10 ** draw.uniform(0, digits)) for digits in (17, 10.5, 13)))
        assert (purse.claims_left > 0) == (purse.claim_fee_cap >= purse.max_fee)
        if purse.claims_left:
            assert purse.balance - CLAIM_GAS * purse.claim_fee_cap - purse.l1_fee >= purse.reserve
