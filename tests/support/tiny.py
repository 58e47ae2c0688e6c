"""The tiny model, made once for each version of its recipe, and samplings for it."""

import hashlib
import tempfile
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from prime_common.protocol.group import Sampling


def cached_tiny_model(seed=0, calculator=False, mixture=False):
    """The model's folder, shared by every test run of this checkout. Do not write to it."""
    recipe = files("prime_devnet").joinpath("tiny.py").read_bytes() + version("transformers").encode()
    recipe += files("prime_devnet").joinpath("tiny_calculator.py").read_bytes() if calculator else b""
    cache = Path(__file__).parents[2] / ".pytest_cache" / "tiny"
    folder = cache / f"{hashlib.sha256(recipe).hexdigest()[:16]}-{seed}{'-moe' if mixture else ''}"
    if not folder.is_dir():
        from prime_devnet.tiny import make_tiny_model
        from prime_devnet.tiny_calculator import make_tiny_calculator_model

        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            make = make_tiny_calculator_model if calculator else make_tiny_model
            draft = make(Path(scratch) / "model", seed, mixture)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another test run got there first
                    raise
    return folder


@pytest.fixture(scope="session")
def tiny_model():
    return cached_tiny_model()


def tiny_sampling(folder, seed=0, text=None, **overrides):
    """A group of 8 for the tiny task. Its completions have about 9 tokens."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    fields = {
        "prompt_tokens": tuple(tokenizer.encode(f"<user> {text or f'say digit {seed % 10} now'} <assistant>").ids),
        "group_size": 8,
        "temperature": 1.0,
        "max_tokens": 12,
        "stop_tokens": (tokenizer.token_to_id("<end>"),),
        "seed": f"0x{seed:064x}",
    }
    return Sampling(**fields | overrides)
