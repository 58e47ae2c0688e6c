import json

import pytest
import torch
from safetensors.torch import save_file

from prime_common.errors import PrimeError
from prime_common.policy import read_weights
from prime_common.policy.families import FAMILIES
from prime_common.policy.loading import conformance
from prime_common.policy.loading.conformance import check_conformance
from prime_common.policy.mixture import routing
from tests.support.models import random_model


def small_model(folder, kind, **overrides):
    sizes = {"hidden_size": 72, "intermediate_size": 48}
    random_model(folder, kind, **FAMILIES[kind].debug_options | sizes | overrides)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_conforms_and_nothing_is_left_behind(tmp_path, kind):
    small_model(tmp_path / "model", kind)
    assert check_conformance(tmp_path / "model", tmp_path) < conformance.MAX_ERROR / 10
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("kind", ["gemma2", "granite"])
def test_a_family_with_only_its_name_in_the_table_is_refused(tmp_path, monkeypatch, kind):
    small_model(tmp_path, kind)
    monkeypatch.setitem(FAMILIES, kind, FAMILIES[kind]._replace(logit_cap=None, logit_divisor=None))
    with pytest.raises(PrimeError, match="logits are not those of transformers"):
        check_conformance(tmp_path, tmp_path)


def test_a_window_that_only_transformers_applies_is_found_however_long_it_is(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": False}
    small_model(tmp_path, "smollm3", sliding_window=4096, **layers)
    with pytest.raises(PrimeError, match="logits are not those of transformers"):
        check_conformance(tmp_path, tmp_path)


def test_ties_of_a_router_may_fall_either_way_but_a_wrong_choice_is_refused(tmp_path, monkeypatch):
    small_model(tmp_path, "mixtral")
    weights = {name: weight.clone() for name, weight in read_weights(tmp_path)}
    for router in (weight for name, weight in weights.items() if name.endswith(".gate.weight")):
        router[1:4] = router[0]
    save_file(weights, tmp_path / "model.safetensors")
    choose = routing.choose
    monkeypatch.setattr(
        routing, "choose", lambda mixture, scores: choose(mixture, scores + 1e-6 * torch.rand_like(scores))
    )
    assert check_conformance(tmp_path, tmp_path) < conformance.MAX_ERROR / 10

    small_model(tmp_path, "glm4_moe")
    layout = FAMILIES["glm4_moe"].experts
    blind = layout._replace(options={name: each for name, each in layout.options.items() if "group" not in name})
    monkeypatch.setitem(FAMILIES, "glm4_moe", FAMILIES["glm4_moe"]._replace(experts=blind))
    with pytest.raises(PrimeError, match="choices of experts are not those of transformers"):
        check_conformance(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("kind", "options", "layers"),
    [
        ("llama", {}, 1),
        ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 3}, 3),
        ("smollm3", {"pad_token_id": 90}, 2),
        ("glm4_moe", {"first_k_dense_replace": 2}, 3),
    ],
)
def test_a_large_model_is_cut_to_its_first_layer_of_each_kind(tmp_path, monkeypatch, kind, options, layers):
    small_model(folder := tmp_path / "model", kind, num_hidden_layers=5, shard_size="100KB", **options)
    monkeypatch.setattr(conformance, "_LAYER_PARAMETERS", 1)
    monkeypatch.setattr(conformance, "_VOCABULARY", 40)
    conformance._write_excerpt(folder, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["num_hidden_layers"] == layers
    assert check_conformance(folder, tmp_path) < conformance.MAX_ERROR / 10
