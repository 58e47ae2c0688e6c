"""The settings in a config.json that vLLM's own models read otherwise than transformers does."""

from collections.abc import Mapping
from typing import Any

from prime_common.errors import PrimeError
from prime_common.policy.families import read_positions

_SILU = {"hidden_act": "silu"}
_GRANITE = _SILU | {"layer_types": None, "layer_rope_theta": None, "attention_sinks": False}
# By model type, the only value of each setting on which both agree.
_AGREED: dict[str, Mapping[str, Any]] = {
    "gemma2": {"tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"},
    "granite": _GRANITE | {"logit_scale": 1, "bias": False},
    "granitemoe": _GRANITE | {"attention_bias": False},
    "glm4_moe": _SILU | {"tie_word_embeddings": False},
    "mixtral": _SILU,
    "qwen3_moe": _SILU | {"attention_bias": False, "shared_expert_intermediate_size": 0},
}


def check_vllm_model(config: Mapping[str, Any], fix: str, sequence_tokens: int | None = None) -> None:
    """vLLM would load some of these without an error, and compute another model."""
    kind, positions = config["model_type"], read_positions(config)
    if sequence_tokens and positions and sequence_tokens > positions:
        raise PrimeError(
            f"vLLM cannot go past this model's {positions:,} positions, and a prompt with its reply may take "
            f"{sequence_tokens:,}. {fix}"
        )
    for name, agreed in _AGREED.get(kind, {}).items():
        if config.get(name) not in (None, agreed):
            raise PrimeError(f"vLLM cannot run a {kind} model whose `{name}` is {config[name]!r:.40}. {fix}")
