import pytest
import torch
import transformers

from prime_common.errors import PrimeError
from prime_common.policy.families import FAMILIES
from prime_common.policy.hardware.sizes import GIB, Shape, validator_bytes, worker_bytes
from tests.support.shapes import CONFIGS

QWQ = Shape.from_config(CONFIGS["Qwen/QwQ-32B"])
H100_BYTES = 81_559 * 2**20
SIZES = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 4}


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 2, "head_dim": 20, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    ],
)
def test_the_counts_are_those_of_the_model_that_transformers_builds(kind, options):
    family = FAMILIES[kind]
    config = SIZES | (family.debug_options if family.experts else {}) | options
    config |= {"sliding_window": None} if family.experts else {}
    architecture = getattr(transformers, family.architecture)
    model, shape = (
        architecture(architecture.config_class(**config, pad_token_id=None)),
        Shape.from_config({"model_type": kind} | config),
    )
    assert shape.parameters == sum(weight.numel() for weight in model.parameters())
    assert shape.layer_parameters == max(sum(map(torch.numel, each.parameters())) for each in model.model.layers)
    stacks = [weight for weight in model.parameters() if weight.dim() == 3]  # transformers' experts
    idle = sum(stack[config["num_experts_per_tok"] :].numel() for stack in stacks)
    assert shape.active_parameters == shape.parameters - idle and bool(idle) == bool(family.experts)
    cache = model(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values
    assert 5 * shape.cache_bytes_per_token("cpu") == sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)


def test_glm_air_has_its_published_sizes():
    air = Shape.from_config(CONFIGS["zai-org/GLM-4.5-Air-Base"])
    inside = air.active_parameters - 2 * air.head_parameters  # as its makers count them
    assert (air.parameters // 10**9, inside // 10**9) == (106, 12)
    with pytest.raises(PrimeError, match="num_hidden_layers"):
        Shape.from_config(CONFIGS["zai-org/GLM-4.5-Air-Base"] | {"num_hidden_layers": 2**30})


def test_one_h100_holds_the_weights_of_qwq_but_not_a_group():
    assert round(QWQ.weight_bytes() / GIB) == 61 and QWQ.cache_bytes_per_token() == 256 * 2**10
    assert worker_bytes(QWQ, 2048, 8192, rows=1) < H100_BYTES < worker_bytes(QWQ, 2048, 8192, rows=16)


def test_a_larger_group_costs_a_validator_only_the_hosts_memory():
    assert validator_bytes(QWQ, 2048, 8192, 16) == validator_bytes(QWQ, 2048, 8192, 2)
    assert validator_bytes(QWQ, 2048, 8192, 16, "cpu") > validator_bytes(QWQ, 2048, 8192, 2, "cpu")


@pytest.mark.parametrize("value", [None, 0, -1, 1.5, "48", True, 10**400])
def test_a_size_that_is_missing_or_absurd_is_named(value):
    with pytest.raises(PrimeError, match="intermediate_size"):
        Shape.from_config(SIZES | {"intermediate_size": value})
