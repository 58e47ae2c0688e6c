"""Whether each weight means the same in every model of a merge."""

import json
from collections.abc import Sequence
from typing import Any

import structlog

from prime_common.environments.prompter import load_tokenizer
from prime_common.errors import PrimeError
from prime_trainer.merging.parent import Parent

log = structlog.get_logger()

_FIX = "Merge only models that were trained from one base."
# Fine-tuning often changes these, and none changes what the weights compute.
_FREE_SETTINGS = (
    *("_token_id", "dropout", "_pdrop", "_loss_coef", "jitter_noise", "initializer_range", "dtype", "architectures"),
    *("max_position_embeddings", "num_nextn_predict_layers", "num_mtp_layers", "id2label", "label2id"),
)
# Each release of transformers saves the same splitting rules in its own way, so they are compared by their effect.
_SAMPLE_TEXT = "It's 1234.56  km to Zürich,\n\n\tand  x_1 += f(-7); 你好 🙂"


def check_match(models: Sequence[Parent], base: Parent | None) -> None:
    first, *others = models
    tokenizer = _describe_tokenizer(first)
    for other in (*others, *filter(None, [base])):
        _compare("weight", first, other, _shapes(first), _shapes(other))
        _compare("setting", first, other, _settings(first), _settings(other))
        if bool(own := _describe_tokenizer(other)) != bool(tokenizer):
            having, lacking = (other, first) if own else (first, other)
            raise PrimeError(f"{having.name} has a tokenizer.json, and {lacking.name} has none. Save its own there.")
        if part := next((part for part in own if own[part] != tokenizer[part]), None):
            raise PrimeError(f"The tokenizers of {first.name} and {other.name} differ in their {part}. {_FIX}")
    for other in others:
        for name, place in first.weights.items():
            if (kind := other.weights[name].dtype) != place.dtype:
                raise PrimeError(
                    f"{name} is {place.dtype} in {first.name} and {kind} in {other.name}. Save them in one type."
                )
    if not tokenizer:
        log.warning("no model has a tokenizer.json, so their tokenizers were not compared")


def _compare(kind: str, first: Parent, other: Parent, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for name in ours | theirs:
        if (one := ours.get(name, "missing")) != (two := theirs.get(name, "missing")):
            raise PrimeError(
                f"The architectures differ: the {kind} {name} is {one!s:.200} in {first.name} "
                f"and {two!s:.200} in {other.name}. {_FIX}"
            )


def _shapes(model: Parent) -> dict[str, str]:
    return {name: f"of shape {place.shape}" for name, place in model.weights.items()}


def _settings(model: Parent) -> dict[str, Any]:
    """With their defaults, and without the notes that tools leave in a config.json."""
    known = ("model_type", *type(model.config)().to_dict())
    stated = model.config.to_dict()
    return {name: stated.get(name) for name in known if not name.endswith(_FREE_SETTINGS)}


def _describe_tokenizer(model: Parent) -> dict[str, object]:
    if not (model.folder / "tokenizer.json").exists():
        return {}
    tokenizer = load_tokenizer(model.folder)
    return {
        "vocabulary": tokenizer.get_vocab(),
        "merges": json.loads(tokenizer.to_str())["model"].get("merges"),
        "splitting of text": tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False).ids,
    }
