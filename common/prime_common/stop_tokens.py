"""The tokens that end a model's reply. Its files name them in three places, which often disagree."""

from pathlib import Path

from prime_common.environments import Prompter
from prime_common.policy.loading.base_model import read_stop_tokens
from prime_common.policy.loading.folder import read_config


def settle_stop_tokens(folder: Path) -> tuple[int, ...]:
    """Those of the generation config, the tokenizer's end of sequence, and those that end a turn in the template."""
    declared = read_stop_tokens(folder)
    # A tokenizer may know more tokens than the model can sample.
    size = read_config(folder).get("vocab_size")
    found = {token for token in Prompter(folder).find_stop_tokens(declared) if not size or token < size}
    return tuple(sorted({*declared, *found}))
