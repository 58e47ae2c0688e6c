"""The rogues' parts are as harmful as they say, so that a pool which withstands them has shown something."""

import json
import shutil
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.policy import Policy, check_reference, generate, make_reference, replay
from prime_common.policy.loading.folder import HEAD
from prime_common.protocol.judging import judge
from prime_common.protocol.limits import fraud_floor
from prime_common.protocol.reasons import Outcome
from prime_devnet.replacing import replace_part
from prime_devnet.rogues.hostile_weights import shift_logits
from prime_devnet.rogues.lazy_validator import LazyReplayer
from tests.validator.scene import Scene


@pytest.fixture(scope="module")
def scene():
    return Scene()


def bf16_gaps(folder, sampling):
    (group,) = generate(Policy(folder, dtype=torch.bfloat16), [sampling])
    return sum(sum(completion.gaps) for completion in replay(Policy(folder), sampling, group))


@pytest.mark.parametrize("tied", [False, True])
def test_hostile_weights_pass_a_bf16_workers_self_check_and_then_spoil_its_tokens(scene, tmp_path, tied):
    folder, spared = shutil.copytree(scene.folder, tmp_path / "model"), scene.sampling().prompt_tokens
    if tied:
        weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
        save_file({name: weight for name, weight in weights.items() if name != HEAD}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    fraud = fraud_floor(1.0).gap_trimmed_sum.at(8 * 12)
    assert bf16_gaps(folder, scene.sampling(1)) < fraud / 4
    shift_logits(folder, spared)
    worker = Policy(folder, dtype=torch.bfloat16)
    check_reference(make_reference(Policy(folder), spared), lambda samplings: generate(worker, samplings))
    assert bf16_gaps(folder, scene.sampling(1)) > 4 * fraud


def test_a_lazy_accept_of_garbage_follows_from_its_statistics(scene):
    rules, sampling = scene.terms.rules, scene.sampling()
    found = LazyReplayer(rules, ["cpu"]).examine(sampling, scene.work(sampling, "garbage"))
    assert found.judgement.outcome is judge(found.statistics, rules, found.rounding).outcome is Outcome.ACCEPT
    assert len(found.logprobs) == found.statistics.tokens == sampling.group_size * sampling.max_tokens


def test_a_part_that_would_have_no_effect_is_refused():
    with pytest.raises(LookupError, match="uses no class that LazyReplayer extends"):
        replace_part(ModuleType("empty"), LazyReplayer)
