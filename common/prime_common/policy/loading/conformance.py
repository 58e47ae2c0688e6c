"""Whether this stack computes from a model's real weights what transformers' own forward pass does."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.attention import Kernel, additive_mask
from prime_common.policy.families import FAMILIES
from prime_common.policy.hardware.devices import reporting_memory
from prime_common.policy.loading.decoder import outline_model
from prime_common.policy.loading.folder import EMBEDDINGS, HEAD, is_derived, read_config, read_weights
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import shortfalls
from prime_common.policy.packing import Pack

MAX_ERROR = 1e-3  # of a token's logits, relative to their spread; and of a router's score
_TOKENS, _WINDOW, _VOCABULARY = 48, 16, 8192
_LAYER_PARAMETERS = 2**28  # in the excerpt, unless it needs more to hold each kind of layer
_KIND_LAYERS = 8  # how far it looks for another kind
_BY_LAYER = ("layer_types", "no_rope_layers")


@torch.no_grad()
def check_conformance(folder: Path, scratch: Path) -> float:
    """The largest error, if it is within the limit. Both sides run an excerpt, one after the other, in fp32 on the CPU.

    A mixture takes transformers' experts and must find each among its own best, so a near tie may fall either way.
    """
    with (
        tempfile.TemporaryDirectory(dir=scratch, prefix=".excerpt.") as name,
        reporting_memory("comparing the model with transformers", "Free some memory."),
    ):
        config = _write_excerpt(folder, excerpt := Path(name))
        tokens = torch.randint(config["vocab_size"], (1, _TOKENS), generator=torch.Generator().manual_seed(0))
        theirs, experts = _run_transformers(excerpt, FAMILIES[config["model_type"]].architecture, tokens)
        ours, shortfall = _run_policy(Policy(excerpt), tokens, experts)
    error = ((ours - theirs).std(dim=1) / theirs.std(dim=1).clamp(min=1e-6)).max().item()
    for what, figure in {"logits": error, "choices of experts": shortfall}.items():
        if not figure <= MAX_ERROR:
            raise PrimeError(
                f"For the model in {folder}, prime-swarm's {what} are not those of transformers "
                f"{transformers.__version__} (error {figure:.2g}, limit {MAX_ERROR}), so a run would train another "
                "model than its files describe. Use another model, or upgrade prime-swarm."
            )
    return error


def _write_excerpt(folder: Path, excerpt: Path) -> dict[str, Any]:
    """The first layers and the first token ids, with a window that a short sequence outgrows. Gives its config."""
    model, config = outline_model(folder, torch.device("cpu")), read_config(folder)
    layers, vocabulary = _count_layers(model), min(model.config.vocab_size, _VOCABULARY)
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary}
    config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config |= {key: config[key][:layers] for key in _BY_LAYER if config.get(key)}
    if window := getattr(model.config, "sliding_window", None):
        config["sliding_window"] = min(window, _WINDOW)
    (excerpt / "config.json").write_text(json.dumps(config))
    weights = {
        name: weight[:vocabulary] if name in (EMBEDDINGS, HEAD) else weight
        for name, weight in read_weights(folder)
        if not is_derived(name) and not (name.startswith("model.layers.") and int(name.split(".")[2]) >= layers)
    }
    save_file(weights, excerpt / "model.safetensors", {"format": "pt"})
    return config


def _count_layers(model: Any) -> int:
    sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in model.model.layers]
    lists = [each for key in _BY_LAYER if (each := getattr(model.config, key, None))]
    kinds = [*zip(sizes, *lists, strict=False)][:_KIND_LAYERS]
    return max(max(map(kinds.index, kinds)) + 1, int((torch.tensor(sizes).cumsum(0) <= _LAYER_PARAMETERS).sum()))


def _run_transformers(folder: Path, architecture: str, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """The logits, and a mixture's experts as [tokens, layers, chosen]. Only its eager attention has every option."""
    transformers.utils.logging.disable_progress_bar()
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    try:
        model, chosen = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32, **kernels), []
    except Exception as error:  # transformers raises many kinds
        raise PrimeError(f"transformers cannot load the model's first layers: {str(error)!r:.300}") from None
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
    logits = model(tokens, use_cache=False, return_dict=True).logits[0]
    return logits, torch.stack(chosen, dim=1) if chosen else None


def _run_policy(policy: Policy, tokens: Tensor, experts: Tensor | None) -> tuple[Tensor, float]:
    """The logits with those experts, and the most that one of them lies below this stack's own choice."""
    pack, routing = Pack(tokens.tolist(), [0], policy.device), policy.routing(experts)

    def attend(queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
        visible = pack.visible(pack.paths[0], pack.paths[0], kernel.window)
        return kernel.single(queries, keys, values, additive_mask(visible, queries))

    logits = policy.logits(policy.forward(tokens, pack.positions[None], attend, routing)[0])
    return logits, shortfalls(routing.mixture, routing.scores, routing.used).max().item() if routing else 0
