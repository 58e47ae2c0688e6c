"""The model that pre-training starts from: a checkpoint, or random weights for a config.json."""

import json
import tempfile
from pathlib import Path
from typing import Any

import structlog

from prime_common.errors import PrimeError
from prime_common.policy.families import FAMILIES
from prime_common.policy.hardware.sizes import GIB, Shape
from prime_common.policy.loading.base_model import fetch_config, write_base_model
from prime_common.policy.loading.decoder import build_empty_model
from prime_common.policy.loading.folder import read_config
from prime_common.runtime.machine import free_disk_bytes
from prime_common.runtime.run import RunSettings
from prime_trainer.supervised.text.settings import PretrainSettings, read_pretrain
from prime_trainer.supervised.text.tokenizer import BYTES, TextEncoder, write_tokenizer
from prime_trainer.supervised.text.weights import write_random_weights

log = structlog.get_logger()


def write_first_model(config: Path, run: RunSettings) -> None:
    """Makes `run.base_model_path` if it is missing."""
    if run.base_model_path.exists():
        return
    settings, model = read_pretrain(config), _locate(run.model, config)
    if model.endswith(".json"):
        described, tokenizer = read_first_config(config, run), _choose_tokenizer(settings, config, Path(model))
        _write_random_model(described, Path(model), tokenizer, settings.end_of_text, run.seed, run.base_model_path)
    elif settings.tokenizer:
        raise PrimeError(
            f"{run.model} is read as a checkpoint, which keeps its own tokenizer. Leave out [pretrain] tokenizer, "
            "or name a config.json in [run] model to start from random weights."
        )
    else:
        write_base_model(model, run.base_model_path)


def check_config_unchanged(config: Path, run: RunSettings) -> None:
    """A run goes on with the model that it has, so an edit of the config.json would be ignored in silence."""
    if run.model.endswith(".json"):
        kept = read_config(run.base_model_path)
        wanted = _complete(read_first_config(config, run), kept.get("eos_token_id"))
        if changed := sorted(key for key in kept | wanted if kept.get(key) != wanted.get(key)):
            raise PrimeError(
                f"{run.model} has another {changed[0]} than when {run.base_model_path} was made from it. "
                "Undo the change, or choose a new [run] dir."
            )


def read_first_config(config: Path, run: RunSettings) -> dict[str, Any]:
    """The config.json that `[run] model` names or has."""
    path = Path(model := _locate(run.model, config))
    return read_config(path.parent, path.name) if model.endswith(".json") else fetch_config(model)


def _locate(name: str, config: Path) -> str:
    """A path counts from the config's folder, or else from the working one. Any other name is left for the Hub."""
    paths = [(folder / Path(name).expanduser()).absolute() for folder in (config.parent, Path.cwd())]
    return str(next((path for path in paths if path.exists()), paths[0] if name.endswith(".json") else name))


def _choose_tokenizer(settings: PretrainSettings, config: Path, model: Path) -> str:
    if settings.tokenizer:
        return BYTES if settings.tokenizer == BYTES else _locate(settings.tokenizer, config)
    if model.with_name("tokenizer.json").is_file():
        return str(model.parent)
    raise PrimeError(
        f'A new model needs a tokenizer. Set [pretrain] tokenizer: "{BYTES}", a .json file, a folder or a Hub name.'
    )


def _write_random_model(
    config: dict[str, Any], path: Path, tokenizer: str, end_of_text: str | None, seed: int, folder: Path
) -> None:
    if tokenizer.endswith(".json") and not Path(tokenizer).is_file():
        raise PrimeError(f"{tokenizer} does not exist. Train a tokenizer, or correct [pretrain] tokenizer.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        (draft := Path(scratch) / "model").mkdir()
        write_tokenizer(tokenizer, draft, end_of_text)
        (encoder := TextEncoder(draft, None)).check_fits(config, path)
        if config["vocab_size"] > 2 * encoder.size:
            log.warning("most of the model's vocabulary is unused", vocab_size=config["vocab_size"], used=encoder.size)
        parameters = Shape.from_config(config).parameters
        if 2 * parameters > free_disk_bytes(draft):
            raise PrimeError(f"{folder.parent} has no room for {2 * parameters / GIB:,.1f} GiB of weights.")
        config = _complete(config, encoder.end)
        model = build_empty_model(config, path)
        (draft / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")
        log.info("drawing random weights", parameters=parameters, seed=seed)
        write_random_weights(model, draft, seed)
        draft.rename(folder)


def _complete(config: dict[str, Any], end: int | None) -> dict[str, Any]:
    """A family's default token ids are those of its own tokenizer. Draft layers would not be trained."""
    config = {"bos_token_id": None, "pad_token_id": None} | config | {"eos_token_id": end, "dtype": "bfloat16"}
    config["architectures"] = [FAMILIES[config["model_type"]].architecture]
    return {key: value for key, value in config.items() if key not in ("torch_dtype", "num_nextn_predict_layers")}
