"""transformers' own model, built and run in one way for inference and for training."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from prime_common.errors import PrimeError
from prime_common.policy.attention import KERNELS, Attend, soft_cap
from prime_common.policy.families import FAMILIES
from prime_common.policy.loading.folder import check_weights, read_config, stored_tensors
from prime_common.policy.mixture.layers import install_experts
from prime_common.policy.mixture.routing import Routing

_OUTPUTS = {"use_cache": False, "return_dict": True, "output_attentions": False, "output_hidden_states": False}
_OUTPUTS |= {"output_router_logits": False}


def build_empty_model(
    config: dict[str, Any], path: Path, attention: str = "sdpa", dtype: torch.dtype | None = None
) -> Any:
    """The modules that a config describes, with the weights' names and shapes only. `path` is the config's file."""
    if attention not in KERNELS:
        raise PrimeError(f"There is no attention kernel {attention!r}. Use one of: {', '.join(KERNELS)}.")
    architecture = getattr(transformers, FAMILIES[config["model_type"]].architecture)
    try:
        settings = architecture.config_class(**config | _OUTPUTS, attn_implementation=KERNELS[attention])
        with torch.device("meta"):
            model = architecture(settings).to(dtype or torch.float32)
    except Exception as error:  # transformers refuses a bad config with many kinds of exception
        raise PrimeError(f"{path} does not describe a model: {str(error)!r:.300}") from None
    install_experts(model, config)
    return model


def outline_model(folder: Path, device: torch.device, attention: str = "sdpa", dtype: torch.dtype | None = None) -> Any:
    """The model with weights that take no memory yet. Refuses a folder whose weights are not exactly the model's."""
    model = build_empty_model(read_config(folder), folder / "config.json", attention, dtype)
    check_weights(folder, {name: weight.shape for name, weight in stored_tensors(model).items()})
    # Its frequencies are computed, not stored, and must stay in fp32.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    if hasattr(embeddings := model.model.embed_tokens, "embed_scale"):
        # Gemma's would be scaled in the type that they are held in. `final_states` does it in the pass's own.
        embeddings.forward, embeddings.embed_scale = partial(nn.Embedding.forward, embeddings), None
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0  # it would train another policy than the one that sampled
    return model


def final_states(
    model: Any,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    dtype: torch.dtype | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """The hidden states after the last norm, for [batch, tokens] inputs. The embeddings are cast to any `dtype`."""
    inputs = model.model.embed_tokens(tokens).to(dtype=dtype)
    if hasattr(model.model.embed_tokens, "embed_scale"):
        inputs = inputs * torch.tensor(model.config.hidden_size**0.5, dtype=inputs.dtype)
    hooks = {"attend": attend} | ({"routing": routing} if routing else {})
    states: Tensor = model.model(inputs_embeds=inputs, position_ids=positions, **hooks).last_hidden_state
    return states


def finish_logits(settings: Any, logits: Tensor) -> Tensor:
    """What the model with these settings does to its head's product. It keeps the type, as bf16 engines do."""
    family = FAMILIES[settings.model_type]
    if family.logit_divisor:
        logits = logits / getattr(settings, family.logit_divisor)
    return soft_cap(logits, getattr(settings, family.logit_cap)) if family.logit_cap else logits
