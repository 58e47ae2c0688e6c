"""Our engine on the real vLLM wheel, judged by the validator's own code. `make test-vllm` runs it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from prime_common.policy import Policy, make_reference, read_weights
from prime_common.protocol.group import Completion
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.replayer import Replayer
from prime_common.shardcast import content_hash
from tests.support.tiny import cached_tiny_model, tiny_sampling

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("PRIME_VLLM_PYTHON")
needs_vllm = pytest.mark.skipif(not PYTHON, reason="needs vLLM in an environment of its own: make test-vllm")
pytestmark = needs_vllm
VARIABLES = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in (".", "common", "contracts", "node")),
    "PRIME_TEST_SITE_PACKAGES": str(Path(torch.__file__).parents[1]),
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
}
ENVIRONMENT = os.environ | VARIABLES


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The second differs in its first layer's values, which a stale prefix cache would keep."""
    first, second = cached_tiny_model(), tmp_path_factory.mktemp("policy") / "1"
    shutil.copytree(first, second)
    weights = {name: weight * 0.2 if "0.self_attn.v_proj" in name else weight for name, weight in read_weights(first)}
    save_file(weights, second / "model.safetensors")
    return first, second


@pytest.fixture(scope="module")
def samplings(versions):
    folder, long_prompt = versions[0], "be brief . " * 13 + "say digit 7 now"
    return [
        tiny_sampling(folder, 1, long_prompt, group_size=3, max_tokens=35, stop_tokens=()),
        tiny_sampling(folder, 2, group_size=3, max_tokens=35, stop_tokens=()),
        tiny_sampling(folder, 3, group_size=4),
        tiny_sampling(folder, 4, group_size=2, max_tokens=3, temperature=0.6),
    ]


@pytest.fixture(scope="module")
def short(samplings):
    """The first's prompt, whose first page is in the prefix cache by the time of the reload."""
    return [samplings[0].model_copy(update={"max_tokens": 8, "group_size": 4}), samplings[2]]


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)], ids=["one_rank", "two_ranks"])
def results(request, versions, samplings, short, tmp_path_factory):
    def generating(batch, **more):
        return {"samplings": [sampling.encode().decode() for sampling in batch], **more}

    old, new = (make_reference(Policy(folder), samplings[2].prompt_tokens).encode().decode() for folder in versions)
    plan = {
        "start": {"load": str(versions[0])},
        "reference": {"reference": old},
        "before": generating(samplings, join_every=3),
        "overlong": generating([samplings[2].model_copy(update={"max_tokens": 500})]),
        "cancelled": generating(short, cancel_after=3),
        "reload": {"load": str(versions[1])},
        "after": generating(short),
        "new reference": {"reference": new},
        "old reference": {"reference": old},
        "out of memory": generating(short, join_every=3, exhaust_memory_at=6),
        "damage": {"touch": str(versions[1] / "model.safetensors")},
        "damaged": generating(short, join_every=1, exhaust_memory_at=1),
    }
    return drive(plan, tmp_path_factory.mktemp("vllm"), request.param)


def drive(plan, scratch, ranks=1):
    (scratch / "plan.json").write_text(json.dumps(plan))
    environment = ENVIRONMENT | {"VLLM_CACHE_ROOT": str(scratch / "cache")}
    command = [PYTHON, "-m", "tests.vllm.drive", scratch / "plan.json", scratch / "results.json", str(ranks)]
    subprocess.run(command, env=environment, cwd=ROOT, check=True)
    return json.loads((scratch / "results.json").read_text())


@pytest.fixture(scope="module")
def judge(versions, samplings):
    return make_judge(versions, samplings[2].stop_tokens)


def make_judge(versions, stop_tokens):
    """Gives the validator's outcomes, under limits calibrated on the torch engine alone."""
    folder = versions[0]
    policy = Policy(folder)
    model = ModelFacts(
        name="tiny",
        hash=content_hash(folder),
        parameters=sum(weight.numel() for _, weight in read_weights(folder)),
        vocabulary_size=policy.vocabulary_size,
        hidden_size=policy.hidden_size,
        stop_tokens=stop_tokens,
        experts=policy.experts,
    )
    sizes = {"temperature": 1.0, "group_size": 4, "max_tokens": 35}
    rules = Rules(
        model=model,
        publisher="0x" + "00" * 20,
        max_prompt_tokens=64,
        max_lag=1,
        length_penalty=0,
        engines=("vllm",),
        device_classes=("cpu",),
        # So that the limits are not the wide ones.
        limits=SHIPPED_LIMITS.model_copy(update=dict.fromkeys(("platforms", "mixture_platforms"), ("vllm/cpu",))),
        price_per_token=1,
        slash_bps=0,
        **sizes,
    )
    replayer = Replayer(rules, ["cpu"])

    def outcomes(version, batch, result):
        assert "value" in result, result
        replayer.load(versions[version], content_hash(versions[version]))
        found = []
        for sampling, group in zip(batch, result["value"], strict=True):
            payload = encode_payload([Completion.decode(completion) for completion in group], model.experts)
            finding = replayer.examine(sampling, decode_payload(payload, sampling, model))
            print(version, finding.judgement, finding.statistics)
            found.append(finding.judgement.outcome)
        return set(found)

    return outcomes


def test_the_validator_accepts_groups_that_joined_late_and_were_preempted_and_chunked(results, samplings, judge):
    assert judge(0, samplings, results["before"]) == {Outcome.ACCEPT}
    assert min(results["before"][event] for event in ("preempted", "chunked", "prefix_hits")) > 0


def test_after_a_reload_it_accepts_them_for_the_new_weights_only(results, short, judge):
    assert "error" not in results["reload"]
    assert judge(1, short, results["after"]) == {Outcome.ACCEPT}
    assert judge(0, short, results["after"]) == {Outcome.REJECT}


def test_the_reference_check_tells_the_versions_apart(results):
    errors = [results[step].get("error") for step in ("reference", "new reference", "old reference")]
    assert errors == [None, None, "ReferenceMismatch"]


def test_the_engine_outlives_refusals_cancelling_and_a_failed_allocation(results, short, judge):
    errors = [results[step].get("error") for step in ("overlong", "cancelled", "out of memory")]
    assert errors == ["PrimeError", "Cancelled", None]
    assert results["out of memory"]["memory_failures"] == 1
    assert judge(1, short, results["out of memory"]) == {Outcome.ACCEPT}


def test_it_does_not_start_again_from_files_that_have_changed_since_they_were_loaded(results):
    assert "has changed or gone" in results["damaged"]["message"]


def test_the_fused_noise_is_exact_in_tritons_interpreter_and_compiles_for_a_gpu():
    subprocess.run([PYTHON, "-m", "tests.vllm.fused_noise", "interpret"], env=ENVIRONMENT, cwd=ROOT, check=True)
    compiling = {name: value for name, value in ENVIRONMENT.items() if name != "TRITON_INTERPRET"}
    subprocess.run([PYTHON, "-m", "tests.vllm.fused_noise", "compile"], env=compiling, cwd=ROOT, check=True)
