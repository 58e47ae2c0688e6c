"""The kinds of model that can be sampled, replayed and trained."""

from collections.abc import Mapping
from typing import Any, NamedTuple

ALWAYS = ""


class ExpertLayout(NamedTuple):
    """How a family's files name a sparse layer's weights, and what its config.json can change."""

    block: str
    projections: tuple[str, ...]  # an expert's gate, up and down. With none, all experts are in two weights.
    width_key: str
    options: Mapping[str, Any] = {}  # with their defaults
    biased: bool = False  # it scores by sigmoid and chooses with a bias, where others use softmax


class Family(NamedTuple):
    """What transformers' own decoder does not tell us about a kind of model."""

    architecture: str  # the class's name in transformers and in vLLM
    debug_options: dict[str, Any]  # turn on all that is unusual, for the tests that compare it with transformers
    # A layer's biases and its norms beyond two, as `sizes.py` names them, by the switch in config.json that adds them.
    vectors: Mapping[str, str] = {}
    defaults: Mapping[str, Any] = {}  # for the sizes that a config.json may leave out
    logit_divisor: str | None = None  # the key in config.json of what the logits are divided by
    logit_cap: str | None = None  # and of the bound that tanh then holds them within
    experts: ExpertLayout | None = None


_ATTENTION_BIAS = {"attention_bias": "queries keys keys hidden"}
_BIASES = _ATTENTION_BIAS | {"mlp_bias": "mlp mlp hidden"}
_GEMMA_DEFAULTS = {"head_dim": 256, "num_key_value_heads": 4, "tie_word_embeddings": True}

_SECOND_LAYER_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_FIRST_LAYER_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_OPTIONS = _FIRST_LAYER_WINDOW | {"head_dim": 16, "query_pre_attn_scalar": 24, "final_logit_softcapping": 3.0}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_FEW_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GLM_OPTIONS = {
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}

# By the `model_type` in config.json.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"tie_word_embeddings": True}, _BIASES),
    "mistral": Family("MistralForCausalLM", {"sliding_window": 4}),
    "qwen2": Family("Qwen2ForCausalLM", _SECOND_LAYER_WINDOW, {ALWAYS: "queries keys keys"}),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _SECOND_LAYER_WINDOW | {"head_dim": 16},
        _ATTENTION_BIAS | {ALWAYS: "head_norms"},
        {"head_dim": 128},
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA_OPTIONS | {"attn_logit_softcapping": 1.5},
        _ATTENTION_BIAS | {ALWAYS: "norm norm"},
        _GEMMA_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        logit_cap="final_logit_softcapping",
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA_OPTIONS | {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        _ATTENTION_BIAS | {ALWAYS: "norm norm head_norms"},
        _GEMMA_DEFAULTS,
        logit_cap="final_logit_softcapping",
    ),
    "granite": Family("GraniteForCausalLM", _MULTIPLIERS, _BIASES, logit_divisor="logits_scaling"),
    "olmo2": Family("Olmo2ForCausalLM", {"attention_bias": True}, _ATTENTION_BIAS | {ALWAYS: "whole_norms"}),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"sliding_window": 4, "partial_rotary_factor": 0.5, "resid_pdrop": 0.3, "pad_token_id": None},
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": None},
        _BIASES,
        {"num_key_value_heads": 4, "tie_word_embeddings": True},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": False}
        | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 5},
        _ATTENTION_BIAS | {ALWAYS: "head_norms"},
        experts=ExpertLayout(
            "mlp",
            _PROJECTIONS,
            "moe_intermediate_size",
            {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": False},
        ),
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_shared_experts": 2}
        | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "attention_bias": True, "use_qk_norm": True},
        {"attention_bias": "queries keys keys", "use_qk_norm": "head_norms"},
        experts=ExpertLayout("mlp", _PROJECTIONS, "moe_intermediate_size", _GLM_OPTIONS, biased=True),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        _FEW_EXPERTS | _MULTIPLIERS,
        _ATTENTION_BIAS,
        logit_divisor="logits_scaling",
        experts=ExpertLayout("block_sparse_moe", (), "intermediate_size"),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _FEW_EXPERTS | {"router_jitter_noise": 0.3, "sliding_window": 4},
        experts=ExpertLayout("block_sparse_moe", ("w1", "w3", "w2"), "intermediate_size"),
    ),
}


def read_positions(config: Mapping[str, Any]) -> int | None:
    """The longest sequence that a model is made for, as vLLM reads it. None if its config does not say."""
    most, rope = config.get("max_position_embeddings"), config.get("rope_parameters") or config.get("rope_scaling")
    if type(most) is not int or not 0 < most < 2**31:
        return None
    # Other scalings, and Gemma 3's, are already in that number.
    if isinstance(rope, dict) and config.get("model_type") != "gemma3_text":
        kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
        if kind == "linear" and isinstance(factor, int | float) and 0 < factor < 2**20:
            return int(most * factor)
    return most
