"""A random model of each family on the real vLLM wheel, with its unusual options on, judged by the validator's code."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.policy import Policy, make_reference
from prime_common.policy.families import FAMILIES
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.reasons import Outcome
from tests.support.models import random_model, random_sampling
from tests.vllm.test_real_wheel import drive, make_judge, needs_vllm

pytestmark = [needs_vllm, pytest.mark.timeout(1200)]

# vLLM's CPU code takes no smaller heads or experts. With a window, a mixture would leave its prefix cache unused.
_OPTIONS = {"head_dim": 32}
_MIXTURE_OPTIONS = {"moe_intermediate_size": 32, "num_hidden_layers": 3, "sliding_window": None}
_QUICK = ("qwen3_moe", "gemma2")
KINDS = [pytest.param(kind, marks=() if kind in _QUICK else pytest.mark.slow) for kind in FAMILIES]
# These do not fit in the cache together, and the first prompt is longer than a page and than a step.
CROWD = [
    random_sampling(1, prompt_length=40, group_size=3, max_tokens=35, stop_tokens=()),
    random_sampling(2, prompt_length=20, group_size=3, max_tokens=20, stop_tokens=()),
    random_sampling(3),
]
SHORT = [CROWD[0].model_copy(update={"max_tokens": 8})]


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def versions(kind, tmp_path_factory):
    """Every weight differs in the second."""
    first, second = (tmp_path_factory.mktemp(kind) / "model" for _ in range(2))
    family = FAMILIES[kind]
    random_model(first, kind, **family.debug_options | _OPTIONS | (_MIXTURE_OPTIONS if family.experts else {}))
    path = shutil.copytree(first, second) / "model.safetensors"
    save_file({name: weight + 0.03 * torch.randn_like(weight) for name, weight in load_file(path).items()}, path)
    return first, second


@pytest.fixture(scope="module")
def results(versions, tmp_path_factory):
    def generating(batch, **more):
        return {"samplings": [sampling.encode().decode() for sampling in batch], **more}

    plan = {
        "start": {"load": str(versions[0])},
        "crowd": generating(CROWD, join_every=2),
        "turns": {"episode": random_sampling(4, 20, group_size=2, max_tokens=16).encode().decode(), "turns": 3},
        "cached": generating(SHORT),
        "lose": {"call": "lose_routes"},
        "strayed": generating(SHORT),
        "update": {"update": [str(folder) for folder in versions]},
        "after": generating(SHORT),
        "reference": {"reference": make_reference(Policy(versions[1]), CROWD[0].prompt_tokens).encode().decode()},
    }
    return drive(plan, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def judge(versions):
    return make_judge(versions, tuple(range(8)))


@pytest.fixture
def mixture(kind, versions):
    if not FAMILIES[kind].experts:
        pytest.skip("a dense model has no routes")
    return Policy(versions[0]).mixture


def test_the_validator_accepts_rows_that_were_preempted_chunked_and_cached(kind, results, judge):
    crowd = results["crowd"]
    assert judge(0, CROWD, crowd) == {Outcome.ACCEPT}
    assert min(crowd[event] for event in ("preempted", "chunked", "prefix_hits")) > 0
    assert bool(crowd["resumed"]) == (not FAMILIES[kind].experts)


def test_it_accepts_turns(results, judge):
    samplings, groups = zip(*results["turns"]["value"], strict=True)
    assert judge(0, map(Sampling.decode, samplings), {"value": groups}) == {Outcome.ACCEPT}
    assert results["turns"]["prefix_hits"] > 0


def test_after_an_update_it_accepts_work_for_the_new_weights_only(kind, results, judge):
    assert (results["update"].get("message"), results["reference"].get("message")) == (None, None)
    assert results["update"]["can_patch"] == (kind != "glm4_moe")  # vLLM holds that one's routers in fp32
    assert judge(1, SHORT, results["after"]) == {Outcome.ACCEPT}
    assert judge(0, SHORT, results["after"]) == {Outcome.REJECT}


def test_rows_on_pages_whose_routes_are_unknown_start_again_without_the_cache(mixture, results, judge):
    assert (results["cached"]["uncached"], results["strayed"]["uncached"]) == (0, SHORT[0].group_size)
    assert judge(0, SHORT, results["strayed"]) == {Outcome.ACCEPT}


def test_routes_that_are_one_position_late_are_refused(mixture, results, judge):
    def late(encoded):
        completion, size = Completion.decode(encoded), mixture.position_bytes
        return completion.model_copy(update={"routes": completion.routes[:size] + completion.routes[:-size]}).encode()

    assert judge(0, SHORT, {"value": [map(late, group) for group in results["cached"]["value"]]}) == {Outcome.REJECT}
