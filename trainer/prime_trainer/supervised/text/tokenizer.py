"""The tokenizer of a model that is pre-trained, and the token that ends a document."""

import json
import re
import shutil
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

import structlog
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from prime_common.environments.prompter import load_tokenizer
from prime_common.errors import PrimeError
from prime_common.policy.loading.base_model import find_model
from prime_common.policy.loading.folder import read_config, read_json
from prime_common.runtime.config import decode_text

log = structlog.get_logger()

BYTES = "bytes"
_TOKENIZER, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_FILES = (_TOKENIZER, _SETTINGS, "special_tokens_map.json", "chat_template.jinja")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


class TextEncoder:
    """A document's tokens, with the model's own first token if it has one, and then the end of text."""

    def __init__(self, folder: Path, end_of_text: str | None) -> None:
        self._tokenizer = tokenizer = load_tokenizer(folder)
        vocabulary, end = tokenizer.get_vocab(), _find_end(folder, tokenizer, end_of_text)
        self.end: int = vocabulary[end]
        self.digest = sha256((folder / _TOKENIZER).read_bytes() + end.encode()).hexdigest()
        self.size = max(vocabulary.values()) + 1
        tokenizer.add_special_tokens([end])
        tokenizer.encode_special_tokens = True  # which makes their spellings ordinary text
        self._cuts: re.Pattern[str] | None = None
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None  # it draws from no seed
        else:  # these would still find a special token in their vocabulary, unless its spelling is cut in two
            names = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
            self._cuts = re.compile("|".join(f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})" for name in names))
        # A vocabulary of whole words has no letters to check.
        self._checked: set[str] | None = None if isinstance(tokenizer.model, models.WordLevel) else set()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        inputs = [self._cuts.split(text) for text in texts] if self._cuts else texts
        try:
            documents = [each.ids for each in self._tokenizer.encode_batch_fast(inputs, bool(self._cuts))]
            self._warn_of_lost_characters(texts)
        except Exception as error:  # the library raises the base class
            raise PrimeError(f"The tokenizer cannot encode the text ({error}). Use one that covers it.") from None
        return [tokens if tokens[-1:] == [self.end] else [*tokens, self.end] for tokens in documents]

    def _warn_of_lost_characters(self, texts: Sequence[str]) -> None:
        """Once. A tokenizer drops what it was not trained on, or calls it unknown, and says nothing."""
        if self._checked is None:
            return
        new, tokenizer = set().union(*texts) - self._checked, self._tokenizer
        self._checked |= new
        if lost := sorted(c for c in new if c.isalnum() and not tokenizer.decode(tokenizer.encode(c).ids).strip()):
            log.warning("the tokenizer has no token for some characters of the text", such_as="".join(lost[:40]))
            self._checked = None

    def check_fits(self, config: dict[str, Any], path: Path) -> None:
        if not isinstance(size := config.get("vocab_size"), int) or size < self.size:
            raise PrimeError(
                f"The tokenizer has {self.size} tokens, but {path} has vocab_size {size}. "
                f"A new model needs at least {self.size}."
            )


def write_tokenizer(name: str, folder: Path, end_of_text: str | None) -> None:
    """`name` is "bytes", a tokenizer.json, a folder or a model on the Hub."""
    if name == BYTES:
        _byte_tokenizer().save(str(folder / _TOKENIZER))
    else:
        source = Path(name) if Path(name).is_file() else find_model(name, _FILES) / _TOKENIZER
        try:
            (folder / _TOKENIZER).write_text(text := decode_text(source.read_bytes()), encoding="utf-8")
            Tokenizer.from_str(text)
        except Exception as error:  # the library raises the base class
            raise PrimeError(f"Cannot load {source} as a tokenizer: {error}. Save one with save_pretrained.") from None
        for other in _FILES[1:] if source.name == _TOKENIZER else ():
            if source.with_name(other).is_file():
                shutil.copyfile(source.with_name(other), folder / other)
    # Under the name of a family's class, transformers would build that family's tokenizer in place of this one.
    fixed = {"tokenizer_class": "PreTrainedTokenizerFast"}
    fixed["eos_token"] = _find_end(folder, load_tokenizer(folder), end_of_text)
    (folder / _SETTINGS).write_text(json.dumps(_read_settings(folder) | fixed, indent=2), encoding="utf-8")


def _byte_tokenizer() -> Tokenizer:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_USUAL_ENDS[0]])
    return tokenizer


def _read_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / _SETTINGS) if (folder / _SETTINGS).is_file() else {}


def _find_end(folder: Path, tokenizer: Tokenizer, chosen: str | None) -> str:
    named = _read_settings(folder).get("eos_token")
    number = read_config(folder).get("eos_token_id") if (folder / "config.json").is_file() else None
    numbered = tokenizer.id_to_token(number) if isinstance(number, int) and 0 <= number < 2**32 else None
    found = [named.get("content") if isinstance(named, dict) else named, numbered, *_USUAL_ENDS]
    for token in [chosen] if chosen else found:
        if isinstance(token, str) and tokenizer.token_to_id(token) is not None:
            return token
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    raise PrimeError(
        f"The tokenizer has no {f'token {chosen!r}' if chosen else 'known end-of-text token'}. "
        f"Set [pretrain] end_of_text to one of its special tokens: {', '.join(special[:20]) or 'it has none'}."
    )
