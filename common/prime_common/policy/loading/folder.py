"""A model folder, read as data only: JSON and safetensors. Nothing in it is imported, unpickled or fetched."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from prime_common.errors import PrimeError
from prime_common.policy.families import FAMILIES
from prime_common.policy.hardware.sizes import MAX_LAYERS

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MAX_JSON_BYTES = 8 * 2**20
# transformers follows these to code, or to kernels on a hub.
_CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    path = folder / name
    config = read_json(path)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise PrimeError(f"{path} has the model type {kind!r:.40}. Use one of: {', '.join(FAMILIES)}.")
    if config.get("quantization_config"):
        raise PrimeError(f"{folder} holds a quantised model. Use its bf16 release.")
    layers = config.get("num_hidden_layers")
    if not isinstance(layers, int) or not 1 <= layers <= MAX_LAYERS:
        raise PrimeError(f"{path} must give num_hidden_layers from 1 to {MAX_LAYERS}.")
    ropes = [rope for key in ("rope_parameters", "rope_scaling") if isinstance(rope := config.get(key), dict)]
    ropes += [by_layer for rope in ropes for by_layer in rope.values() if isinstance(by_layer, dict)]
    if any(rope.get("rope_type", rope.get("type")) == "dynamic" or "long_factor" in rope for rope in ropes):
        raise PrimeError(
            f"{path} scales positions by the longest sequence in a batch, which a replay cannot reproduce. "
            "Use a fixed scaling, such as yarn or llama3."
        )
    return {key: value for key, value in config.items() if key not in _CODE_KEYS and not key.startswith("_")}


def read_weights(folder: Path, drafts: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, mapped from its file: reading only the shapes costs almost nothing. Draft layers only if asked."""
    left_out = () if drafts else draft_prefixes(folder)
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    if not name.startswith(left_out):
                        yield name, file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise PrimeError(f"Cannot read {path}: {error!s:.200}. Fetch the model again.") from None


def is_derived(name: str) -> bool:
    """Older releases of transformers also stored the position frequencies, which a model computes from its config."""
    return name.endswith(".rotary_emb.inv_freq")


def is_fixed(name: str) -> bool:
    """A router's bias is neither trained nor rounded to bf16."""
    return name.endswith(".e_score_correction_bias")


def draft_prefixes(folder: Path) -> tuple[str, ...]:
    """GLM's files hold layers after the last, which only speculative decoding uses."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    layers, drafts = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if not isinstance(layers, int) or not isinstance(drafts, int):
        return ()
    return tuple(f"model.layers.{layers + index}." for index in range(min(drafts, MAX_LAYERS)))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a model's files hold, by name. A tied weight appears once."""
    return dict(model.named_parameters()) | {name: each for name, each in model.named_buffers() if is_fixed(name)}


def check_weights(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """The folder must hold these weights and no others, but for a tied head's copy of the embeddings."""
    stored = {name: weight for name, weight in read_weights(folder) if not is_derived(name)}
    for name, shape in shapes.items():
        if name not in stored or stored[name].shape != shape or not stored[name].is_floating_point():
            raise PrimeError(
                f"{folder} has no floating-point weight {name} of shape {list(shape)}, "
                "which its config.json calls for. Fetch the model again."
            )
    for name in sorted(stored.keys() - shapes.keys()):
        if name != HEAD or not stored[HEAD].equal(stored[EMBEDDINGS]):
            raise PrimeError(
                f"{folder} has a weight {name!r:.200} that its config.json has no place for. "
                "Correct the config, or save the model without that weight."
            )


def weight_files(folder: Path) -> list[Path]:
    """A single file wins over shards."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise PrimeError(f"{folder} has no model.safetensors or {index.name}. Only safetensors weights are loaded.")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(n, str) and Path(n).name == n for n in files.values()):
        raise PrimeError(f"{index} must have a weight_map that names files in its own folder.")
    return [folder / name for name in sorted(set(files.values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise PrimeError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MiB, so it does not describe a model.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise PrimeError(f"Cannot read {path}: {error.strerror}. Name a folder that holds a model.") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise PrimeError(f"{path} is not a JSON object. Fetch the model again.")
    return content
