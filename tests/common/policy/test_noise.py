import hashlib
import math
import struct

import pytest
import torch

from prime_common.policy import noise
from prime_common.policy.noise import add_noise, best_tokens, gumbel
from tests.support.noise import DIGEST, SEED, VECTORS, keys, noise_digest


def plain_mix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def plain_quantile(cell):
    low, high = (math.ceil(struct.unpack("f", struct.pack("i", edge << 13))[0]) for edge in (cell, cell + 1))
    return -math.log(-math.log1p(-min(max((low + high) / 2, 0.5), 2**31 - 32) / 2**31)) * 4096


def plain_noise(completion, position, token):
    """The specification, in Python's own integers."""
    digest = hashlib.sha256(b"prime-swarm noise 1" + bytes.fromhex(SEED[2:]) + completion.to_bytes(4)).digest()
    row = plain_mix((int.from_bytes(digest[:8]) + (position + 1) * 0x9E3779B97F4A7C15) % 2**64)
    token_key = plain_mix((token + 1) * 0x9E3779B97F4A7C15 % 2**64) >> 32
    draw = (token_key ^ row % 2**32) * (row >> 32 | 1) % 2**32
    draw = (draw ^ draw >> 16) * 0x7FEB352D % 2**31
    return round(plain_quantile(struct.unpack("i", struct.pack("f", draw))[0] >> 13))


def assert_fits(counts, expected):
    """Pearson's test, five standard deviations wide."""
    statistic, freedom = ((counts - expected) ** 2 / expected).sum().item(), counts.numel() - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


def test_fixed_vectors():
    for (completion, position, token), expected in VECTORS.items():
        assert gumbel(keys([completion], [position]), token + 1)[0, token].item() * 4096 == expected
        assert plain_noise(completion, position, token) == expected
    assert noise_digest("cpu") == DIGEST


def test_a_whole_row_equals_the_plain_specification():
    assert (gumbel(keys([3], [17]), 2000)[0] * 4096).tolist() == [plain_noise(3, 17, token) for token in range(2000)]


def test_the_table_does_not_depend_on_the_last_bits_of_a_logarithm():
    table, first = noise._table(torch.device("cpu")), struct.unpack("i", struct.pack("f", 1))[0] >> 13
    exact = torch.tensor([plain_quantile(cell) for cell in (0, *range(first, len(table)))], dtype=torch.float64)
    assert torch.equal(exact.round().float(), torch.cat([table[:1], table[first:]]) * 4096)
    assert (exact.frac().abs() - 0.5).abs().min() > 1e-7  # a logarithm's error is near 1e-11 on this scale


def test_adding_in_tiles_equals_adding_at_once():
    scores, own = torch.randn(7, 50_000), keys(range(7), range(7))
    assert torch.equal(add_noise(scores.clone(), own), scores + gumbel(own, 50_000))


@pytest.mark.parametrize(
    ("kernel", "message"), [(lambda scores, _: scores, "bits differ"), (lambda *_: 1 / 0, "ZeroDivisionError")]
)
def test_a_fused_kernel_that_is_wrong_or_cannot_run_is_not_used(monkeypatch, kernel, message):
    monkeypatch.setattr(noise, "add_fused_noise", kernel)
    with pytest.warns(UserWarning, match=message):
        assert not noise.fuses_exactly.__wrapped__(100, torch.device("cpu"))


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_tokens_follow_the_softmax(temperature):
    logits, draws = torch.linspace(0, 3, 200) / temperature, 100_000
    tokens = best_tokens(add_noise(logits.repeat(draws, 1), keys([0], [*range(draws)])))
    assert_fits(torch.bincount(tokens, minlength=200), logits.softmax(0) * draws)


def test_the_unlikely_tokens_of_a_large_vocabulary_get_their_share():
    draws, logits = 2000, torch.full((49_152,), -math.log(49_151))
    logits[0] = math.log(4)  # so each other token has a chance of 4 in a million, and together a fifth
    rare = sum(
        best_tokens(add_noise(logits.repeat(100, 1), part)).count_nonzero()
        for part in keys([0], [*range(draws)]).split(100)
    )
    assert abs(rare - draws / 5) < 4 * math.sqrt(draws * 0.16)


@pytest.mark.parametrize("neighbour", ["completion", "position", "seed", "token"])
def test_neighbouring_inputs_give_independent_noise(neighbour):
    positions = [*range(0, 400, 2)]
    first = gumbel(keys([0], positions), 1000)
    second = {
        "completion": lambda: gumbel(keys([1], positions), 1000),
        "position": lambda: gumbel(keys([0], [position + 1 for position in positions]), 1000),
        "seed": lambda: gumbel(keys([0], positions, seed=SEED[:-1] + "e"), 1000),
        "token": lambda: first.roll(1, dims=1),
    }[neighbour]()
    deciles = [(torch.exp(-torch.exp(-part)) * 10).long().clamp(max=9).flatten() for part in (first, second)]
    assert_fits(torch.bincount(deciles[0] * 10 + deciles[1], minlength=100), first.numel() / 100)
