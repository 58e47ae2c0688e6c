"""What needs no vLLM: filing routes by page, and the models that it is refused for."""

import numpy as np
import pytest

from prime_common.engines.vllm_models import check_vllm_model
from prime_common.engines.vllm_routes import RouteRecorder, Stretch
from prime_common.errors import PrimeError
from prime_common.policy.generation.recorder import RecordingError


def step(recorder, *rows):
    """Each row is (completion, start, its pages of two tokens, the lower of two experts at each position)."""
    stretches, slots, experts = [], [], []
    for completion, start, pages, own in rows:
        stretches.append(Stretch(completion, start, slice(len(slots), len(slots) + len(own)), pages.copy))
        slots += [2 * pages[position // 2] + position % 2 for position in range(start, start + len(own))]
        experts += [[[expert, 9]] for expert in own]
    recorder.record(stretches, np.array(experts), np.array(slots))


def lower(recorder, completion):
    return list(recorder.routes(completion)[::2])


@pytest.fixture
def recorder():
    return RouteRecorder(experts=10, page_tokens=2)


def test_a_row_gets_the_routes_of_pages_that_another_fills_in_chunks_and_in_the_same_step(recorder):
    step(recorder, (0, 0, [5, 3], [1, 2, 3]))
    step(recorder, (1, 4, [5, 3, 8], [6]), (0, 3, [5, 3, 7], [4, 5]))
    assert (lower(recorder, 0), lower(recorder, 1)) == ([1, 2, 3, 4, 5], [1, 2, 3, 4, 6])


def test_a_page_that_is_computed_again_gives_its_new_routes_only_to_later_rows(recorder):
    step(recorder, (0, 0, [5], [1, 2]))
    step(recorder, (1, 0, [5], [1, 3]), (2, 2, [5, 6], [4]))
    assert (lower(recorder, 0), lower(recorder, 2)) == ([1, 2], [1, 3, 4])


@pytest.mark.parametrize(("twin", "strays"), [([1, 2], set()), ([1, 3], {2})])
def test_a_row_strays_if_its_pages_were_computed_after_other_routes(recorder, twin, strays):
    step(recorder, (0, 0, [5], [1, 2]), (1, 0, [6, 7], [*twin, 4, 4]))
    step(recorder, (2, 4, [5, 7, 8], [0]))
    assert recorder.strays == strays


def test_a_stray_gives_no_routes_and_neither_do_the_pages_that_it_filled(recorder):
    step(recorder, (0, 0, [5, 6], [1, 2, 3, 4]))
    step(recorder, (1, 2, [9, 6], [0, 0]))
    step(recorder, (2, 4, [5, 6, 7], [0]))
    assert recorder.strays == {1, 2}
    with pytest.raises(RecordingError):
        recorder.routes(1)
    recorder.forget([1])
    step(recorder, (1, 0, [3], [7]))
    assert (lower(recorder, 1), recorder.strays) == ([7], {2})


@pytest.mark.parametrize("route", [[-1, -1], [-1, 3], [3, 3], [3, 10]])
def test_nothing_is_given_once_a_layer_has_not_named_its_experts(recorder, route):
    recorder.record([Stretch(0, 0, slice(1), list)], np.array([[[1, 2], route]]), np.array([2]))
    with pytest.raises(RecordingError, match="experts"):
        recorder.routes(0)


def test_a_setting_that_vllm_would_ignore_is_refused():
    config = {"model_type": "qwen3_moe", "hidden_act": "silu", "attention_bias": False}
    check_vllm_model(config, "")
    with pytest.raises(PrimeError, match=r"qwen3_moe model whose `attention_bias` is True. Use torch"):
        check_vllm_model(config | {"attention_bias": True}, "Use torch.")
