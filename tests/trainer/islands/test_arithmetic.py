from collections import Counter

import pytest
import torch

from prime_trainer.islands.exchange import BLOCK_VALUES, dequantise, quantise
from prime_trainer.islands.reports import IslandReport, counted_tokens, deal_places, estimate_speeds


def report(**fields):
    return IslandReport(**{"terms": "run", "name": "island", "ranks": 1} | fields)


def test_each_block_is_rounded_at_its_own_scale():
    scales = torch.tensor([0, 1e-42, 1e-9, 1, 1e30]).repeat_interleave(BLOCK_VALUES)
    values = torch.randn(len(scales), generator=torch.Generator().manual_seed(0)) * scales
    data = quantise(values)
    errors, largest = (each.view(5, -1).abs().amax(1) for each in (dequantise(data) - values, values))
    assert data.nbytes == len(values) + 4 * 5
    assert errors[0] == 0 and errors[1] < 1e-40 and (errors[2:] <= largest[2:] / 253).all()


@pytest.mark.parametrize(
    ("count", "speeds", "shares"),
    [(16, (1, 1), [8, 8]), (16, (3, 1), [12, 4]), (256, (8, 16, 40), [32, 64, 160]), (8, (1000, 1), [7, 1])],
)
def test_a_batch_is_dealt_in_proportion_to_speed_and_everyone_gets_some(count, speeds, shares):
    given = Counter(deal_places(count, speeds))
    assert [given[place] for place in range(len(speeds))] == shares


def test_a_batch_with_too_few_samples_goes_to_the_fastest():
    assert deal_places(2, (1, 5, 3)) == [1, 2]


def test_a_newcomer_is_judged_by_its_ranks():
    assert estimate_speeds([report(ranks=8), report(ranks=2)]) == (8, 2)
    assert estimate_speeds([report(ranks=8, speed=800), report(ranks=2)]) == (800, 200)


def test_work_on_samples_that_were_dealt_again_does_not_count():
    reports = [report(deal="old", tokens=40), report(deal="new", tokens=30), report(deal="new", tokens=70), report()]
    assert counted_tokens(reports) == [0, 30, 70, 0]
