"""A patched vLLM must hold, bit for bit and on every rank, what its own loader makes of a whole folder."""

import json
import subprocess

import pytest

from prime_common.shardcast import serve
from tests.common.shardcast.test_follower import Training
from tests.support.models import random_model, random_sampling
from tests.support.shardcast import PUBLISHER
from tests.vllm.test_real_wheel import ENVIRONMENT, PYTHON, ROOT, needs_vllm

pytestmark = [needs_vllm, pytest.mark.timeout(1200)]

# vLLM runs the first two through transformers, and has its own code for the others. It pads the vocabulary.
# With one key head, two ranks each hold a copy of it.
MODELS = [
    pytest.param(("qwen2", 1, {"tie_word_embeddings": True}), id="qwen2_tied"),
    pytest.param(("llama", 2, {"tie_word_embeddings": False}), id="llama_two_ranks", marks=pytest.mark.slow),
    pytest.param(("mistral", 1, {"sliding_window": None}), id="mistral", marks=pytest.mark.slow),
    pytest.param(("qwen3", 2, {"num_key_value_heads": 1}), id="qwen3_two_ranks", marks=pytest.mark.slow),
]


def follow(folder, kind, ranks, options, **variables):
    random_model(folder / "base", kind, shard_size="300KB", **options)
    training = Training(folder, folder / "base")
    training.step(4, share=0.05)
    with serve(training.store.path) as origin:
        plan = {
            "url": origin.url,
            "publisher": PUBLISHER.address,
            "hashes": training.hashes,
            "folders": [str(training.copy(version)) for version in range(5)],
            "ranks": ranks,
            # Its first page stays in the prefix cache, unless a patch empties that.
            "sampling": random_sampling(0, prompt_length=40, group_size=1, max_tokens=2).encode().decode(),
        }
        (folder / "plan.json").write_text(json.dumps(plan))
        command = [PYTHON, "-m", "tests.vllm.follow", folder / "plan.json", folder / "results.json"]
        variables |= {"VLLM_CACHE_ROOT": str(folder / "cache")}
        subprocess.run(command, env=ENVIRONMENT | variables, cwd=ROOT, check=True)
    return json.loads((folder / "results.json").read_text()) | {"hashes": training.hashes}


@pytest.fixture(scope="module", params=MODELS)
def results(request, tmp_path_factory):
    return follow(tmp_path_factory.mktemp("patching"), *request.param)


def states(results, way):
    return [results[f"{way} {number}"]["state"] for number in range(4)]


def test_patches_both_ways_give_the_weights_and_proofs_of_a_whole_load(results):
    assert states(results, "followed") == states(results, "loaded")
    assert len({str(completions) for _, completions in states(results, "loaded")}) == 4


def test_a_patch_writes_no_folder_and_moves_no_tensor(results):
    first, last = results["followed 0"], results["followed 2"]
    assert (last["loads"], last["copies"], last["addresses"]) == (1, results["hashes"][:1], first["addresses"])


def test_after_a_failed_allocation_it_starts_again_with_the_patched_version(results):
    assert results["started again"]["state"] == results["loaded 2"]["state"]
    assert results["started again"]["copies"] == [results["hashes"][2]]


def test_a_wrong_weight_on_one_rank_stops_it_until_it_has_loaded_the_whole_version(results):
    damaged = results["damaged"]
    assert (damaged["loads"], damaged["ran_before_load"]) == (2, False)
    assert damaged["state"] == results["loaded 4"]["state"]


@pytest.mark.slow
def test_without_a_load_plan_each_version_is_loaded_whole(tmp_path, capfd):
    results = follow(tmp_path, "qwen3", 1, {}, VLLM_RELOAD_MODE="layerwise")
    assert states(results, "followed") == states(results, "loaded")
    assert results["followed 2"]["loads"] == 4
    assert "vLLM cannot be patched" in capfd.readouterr().err
