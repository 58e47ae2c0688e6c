import json

import pytest

from prime_contracts.client import LEAVES_AT_ONCE
from tests.solidity.gas import SNAPSHOT, measure


@pytest.fixture(scope="module")
def gas():
    return measure()


def test_gas_is_as_in_the_snapshot(gas):
    assert gas == json.loads(SNAPSHOT.read_text()), "If the change is meant, run: python -m tests.solidity.gas"


def test_the_dearest_join_is_within_its_budget(gas):
    assert gas["join, first of pool and owner, longest GPU name"]["total"] <= 400_000


def test_a_claim_among_10000_owners_is_within_its_budget(gas):
    assert gas["claim, 10000 owners"]["total"] <= 150_000


def test_settling_costs_the_same_for_10_and_10000_owners(gas):
    # The calldata is equally long, but its price depends on how many of its bytes happen to be zero.
    few, many = gas["settle, 10 owners"], gas["settle, 10000 owners"]
    assert few["total"] - few["calldata"] == many["total"] - many["calldata"]


def test_the_dearest_part_of_a_pay_roll_takes_under_half_of_what_a_transaction_may(gas):
    assert gas[f"steward: settle, {LEAVES_AT_ONCE} new owners"]["total"] < 2**24 / 2
