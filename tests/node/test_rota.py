"""The choice among pools, over simulated days."""

import random
from collections import Counter

from prime_node.market.rota import Bid, Rota

STAY, TICK, DAY = 600, 10, 86_400


def simulate(bids_at, accepted_at, seconds=DAY):
    """The share of the time in each pool, and the number of moves."""
    rota, pool, accepted, wanted, spent, moves = Rota(STAY), None, 0, None, Counter(), -1
    for now in range(0, seconds, TICK):
        bids = bids_at(now)
        if pool is not None and (pool not in bids or (wanted := rota.review(bids, accepted, 0, now)) is not None):
            rota.depart(accepted, now)
            pool = None
        if pool is None:
            pool, accepted, wanted, moves = wanted or rota.best(bids, now), 0, None, moves + 1
            rota.arrive(pool, now)
        accepted += TICK * accepted_at(pool, now)
        spent[pool] += TICK / seconds
    return spent, moves


def test_it_stays_with_the_best_pool_and_noise_between_two_alike_moves_it_seldom():
    spent, moves = simulate(lambda _: {1: Bid(10, 100), 2: Bid(20, 100)}, lambda *_: 100)
    assert (set(spent), moves) == ({2}, 0)
    noise = random.Random(0)
    spent, moves = simulate(
        lambda _: {pool: Bid(10, noise.uniform(90, 110)) for pool in (1, 2)}, lambda *_: noise.uniform(0, 200)
    )
    assert moves <= 4


def test_a_high_price_with_little_or_no_work_takes_a_twentieth_of_the_first_day_and_less_later():
    for tokens in (0, 0.01):
        rates = {1: 100, 2: tokens}
        days = [
            simulate(lambda _: {1: Bid(1, 100), 2: Bid(1000, 100)}, lambda pool, _, rates=rates: rates[pool], n * DAY)
            for n in (1, 7)
        ]
        assert 0 < days[0][0][2] < 0.05 and days[1][0][2] < 0.015


def test_a_pool_that_calls_the_node_and_pauses_before_it_is_judged_does_no_better():
    def bids(now):
        return {1: Bid(1, 100)} | ({} if now % 500 < TICK else {2: Bid(1000, 100)})

    spent, _ = simulate(bids, lambda pool, _: 100 * (pool == 1))
    assert 0 < spent[2] < 0.05


def test_a_pool_that_says_it_has_no_work_is_left_within_a_tenth_of_a_stay_and_served_again_when_it_has():
    def bids(now):
        return {1: Bid(1, 100), 2: Bid(5, 0 if 3000 <= now < 6000 else 100)}

    spent, moves = simulate(bids, lambda pool, now: bids(now)[pool].tokens_per_second, 12_000)
    assert moves == 2 and 3000 - STAY / 10 - TICK <= spent[1] * 12_000 <= 3000


def test_two_lures_cannot_keep_the_node_from_a_pool_that_was_once_idle():
    bids = {1: Bid(1, 100), 2: Bid(1000, 100), 3: Bid(900, 100)}
    spent, _ = simulate(lambda _: bids, lambda pool, now: 100 * (pool == 1 and now > 4000))
    assert spent[1] > 0.85
