"""Policy version 0: the folder whose content hash names a model in a run's rules and in its calibration."""

import shutil
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from prime_common.errors import PrimeError
from prime_common.policy.loading.folder import is_fixed, read_config, read_json, read_weights
from prime_common.policy.mixture.shape import read_mixture

# A fixed list, copied byte for byte, so that the hash depends on no library's version.
_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model*.safetensors",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def write_base_model(model: str, folder: Path) -> Path:
    """Copies a folder or a Hugging Face model to `folder`, which must not exist. Weights are rounded to bf16."""
    source = fetch_model(model)
    rounding = any(_needs_rounding(*each) for each in read_weights(source))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        (draft := Path(scratch) / "model").mkdir()
        for path in model_files(source):
            if rounding and path.suffix == ".safetensors":
                weights = {name: w.bfloat16() if _needs_rounding(name, w) else w for name, w in load_file(path).items()}
                save_file(weights, draft / path.name, {"format": "pt"})
            else:
                shutil.copyfile(path, draft / path.name)
        draft.rename(folder)
    return folder


def fetch_model(model: str) -> Path:
    """The folder itself, or a Hugging Face model's in the download cache."""
    read_mixture(fetch_config(model))  # refuses what it can before the download
    return find_model(model, _FILES)


def model_files(folder: Path) -> list[Path]:
    """Its weights, config and tokenizer."""
    return [path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in _FILES)]


def fetch_config(model: str) -> dict[str, Any]:
    """The config.json of a folder or a Hugging Face model. Nothing else is downloaded."""
    return read_config(find_model(model, ["config.json"]))


def read_stop_tokens(folder: Path) -> tuple[int, ...]:
    """The end-of-sequence ids of the generation config, or else of the model's. A run settles on more."""
    path = folder / "generation_config.json"
    found = read_json(path).get("eos_token_id") if path.is_file() else None
    found = read_config(folder).get("eos_token_id") if found is None else found
    tokens: list[Any] = found if isinstance(found, list) else [found]
    if not tokens or not all(isinstance(token, int) and token >= 0 for token in tokens):
        raise PrimeError(f"{folder} names no end-of-sequence token. Set eos_token_id in its generation_config.json.")
    return tuple(sorted(set(tokens)))


def _needs_rounding(name: str, weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and weight.dtype != torch.bfloat16 and not is_fixed(name)


def find_model(name: str, files: Sequence[str]) -> Path:
    """The folder of that name, or one with these files of a Hugging Face model."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise PrimeError(
            f"{name!r} is not a folder, and cannot be fetched from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name and the network, and set HF_TOKEN if the model is private or gated."
        ) from None
