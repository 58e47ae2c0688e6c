"""Small random models of each supported architecture, and the default model for benchmarks."""

from copy import deepcopy
from pathlib import Path

import torch
import transformers

from prime_common.policy.families import FAMILIES
from prime_common.policy.loading.folder import is_fixed
from prime_common.protocol.group import Sampling

VOCABULARY = 96
MIXTURES = [kind for kind, family in FAMILIES.items() if family.experts]
_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def random_model(folder, kind="llama", seed=0, shard_size="1GB", **overrides):
    """Saves a model in bf16, and gives transformers' own fp32 run of it: the plain twin of our fast paths."""
    architecture = getattr(transformers, FAMILIES[kind].architecture)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "pad_token_id": None,
    }
    if kind in MIXTURES:  # by default, they have up to 128 large experts
        settings |= FAMILIES[kind].debug_options
    torch.manual_seed(seed)
    model = architecture(architecture.config_class(**deepcopy(settings | overrides))).eval()
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # transformers' default kernel drops the cap
    for name, parameter in model.named_parameters():
        parameter.data = (0.1 * torch.randn_like(parameter) + ("norm" in name)).bfloat16()
    for name, bias in model.named_buffers():
        if is_fixed(name):
            bias.copy_(3 + 0.05 * torch.randn_like(bias))  # as in GLM's files, too fine for bf16
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.float()


def random_sampling(seed, prompt_length=5, **overrides):
    """For a random model. About one token in twelve stops it, so a group's lengths differ."""
    prompt = torch.randint(VOCABULARY, (prompt_length,), generator=torch.Generator().manual_seed(seed))
    fields = {
        "prompt_tokens": tuple(prompt.tolist()),
        "group_size": 4,
        "temperature": 0.8,
        "max_tokens": 40,
        "stop_tokens": tuple(range(8)),
        "seed": f"0x{seed:064x}",
    }
    return Sampling(**fields | overrides)


def default_model():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=_FILES))
