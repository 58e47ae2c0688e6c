"""A mixture's routes in a payload."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_common.errors import PrimeError
from prime_common.protocol.experts import ExpertFacts, pack_routes, unpack_routes
from prime_common.protocol.payload import decode_payload, encode_payload, max_payload_bytes, read_packed_routes
from prime_common.protocol.reasons import InvalidSubmission, Reason
from tests.common.protocol.test_payload import GOOD, MODEL, PAYLOAD, SAMPLING, completion

LISTED, BITS = ExpertFacts(layers=3, count=200, chosen=2), ExpertFacts(layers=2, count=12, chosen=5)
SHAPES = [LISTED, BITS, ExpertFacts(layers=1, count=256, chosen=256), ExpertFacts(layers=1, count=1, chosen=1)]


def draw(experts, positions, seed):
    scores = np.random.default_rng(seed).random((positions, experts.layers, experts.count))
    return np.sort(scores.argsort()[..., : experts.chosen]).astype(np.uint8).tobytes()


def with_routes(group, experts, sampling=SAMPLING, shared=0):
    def routes(place, each):
        return draw(experts, shared, 99) + draw(experts, sampling.positions(place, len(each.tokens)) - shared, place)

    return tuple(each.model_copy(update={"routes": routes(place, each)}) for place, each in enumerate(group))


def decode(data, experts, sampling=SAMPLING):
    return decode_payload(data, sampling, MODEL.model_copy(update={"experts": experts}))


@pytest.mark.parametrize("experts", SHAPES)
@pytest.mark.parametrize("prefixes", [None, ((5,) * 300, ())])
def test_the_longest_group_fits_its_limit_and_comes_back_whole(experts, prefixes):
    sampling = SAMPLING.model_copy(update={"prefixes": prefixes})
    group = with_routes([completion(*[9] * sampling.max_tokens)] * 2, experts, sampling)
    data = encode_payload(group, experts)
    assert len(data) <= max_payload_bytes(sampling, experts)
    assert decode(data, experts, sampling) == group


@pytest.mark.parametrize(("experts", "position_bytes"), [(LISTED, 6), (BITS, 4)])
def test_a_prompt_is_stored_once_and_in_the_smaller_form(experts, position_bytes):
    prompt = len(SAMPLING.prompt_tokens)
    data = encode_payload(group := with_routes(GOOD, experts, shared=prompt), experts)
    assert decode(data, experts) == group
    own = [prompt + len(GOOD[0].tokens) - 1, len(GOOD[1].tokens) - 1]
    assert [*map(len, read_packed_routes(data))] == [4 + count * position_bytes for count in own]


@pytest.mark.parametrize("experts", [LISTED, BITS])
@pytest.mark.parametrize("fault", ["short", "long", "twice", "unknown"])
def test_malformed_routes_are_refused_by_name(experts, fault):
    first, second = with_routes(GOOD, experts)
    routes, extra = second.routes, draw(experts, 1, 0)
    changed = {
        "short": routes[: -len(extra)],
        "long": routes + extra,
        "twice": routes[:-1] + routes[-2:-1],
        "unknown": routes[:-1] + bytes([experts.count]),
    }
    with pytest.raises(InvalidSubmission, match="completion 1") as caught:
        decode(encode_payload([first, second.model_copy(update={"routes": changed[fault]})], experts), experts)
    assert caught.value.reason is Reason.BAD_ROUTES


def test_a_payload_has_routes_if_and_only_if_the_model_is_a_mixture():
    for data, experts in ((PAYLOAD, BITS), (encode_payload(with_routes(GOOD, BITS), BITS), None)):
        with pytest.raises(InvalidSubmission) as caught:
            decode(data, experts)
        assert caught.value.reason is Reason.UNKNOWN_FORMAT
    with pytest.raises(PrimeError, match="disagree"):
        encode_payload(GOOD, BITS)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([LISTED, BITS]), st.integers(0, 1), st.integers(0, 30), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_row_is_refused_or_is_valid_routes(experts, row, place, junk, removed):
    rows = [*pack_routes([draw(experts, 4, 0), draw(experts, 2, 0) + draw(experts, 3, 1)], experts)]
    rows[row] = rows[row][:place] + junk + rows[row][place + removed :]
    with suppress(InvalidSubmission):
        for table, positions in zip(map(experts.table, unpack_routes(rows, [4, 5], experts)), [4, 5], strict=True):
            assert len(table) == positions
            assert table.max() < experts.count and (np.diff(table.astype(int)) > 0).all()
