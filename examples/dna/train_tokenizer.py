"""Trains the BPE tokenizer that a run's config names, on a sample of the run's own sources.

python examples/dna/train_tokenizer.py [RUN.toml]
"""

import sys
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from prime_common.errors import PrimeError
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.supervised.text import open_corpora
from prime_trainer.supervised.text.corpus import TextPlace
from prime_trainer.supervised.text.model import read_first_config
from prime_trainer.supervised.text.settings import read_pretrain

READS_PER_SOURCE = 10_000


def train(config: Path) -> Path:
    run, settings = load_section(config, "run", RunSettings), read_pretrain(config)
    if not (settings.tokenizer or "").endswith(".json") or (path := config.parent / settings.tokenizer).exists():
        raise PrimeError("Set [pretrain] tokenizer to a .json file that does not exist yet, or delete the one there.")
    corpora, _ = open_corpora(config, run)
    reads = [text for each in corpora for _, text in islice(each.read_pass(TextPlace()), READS_PER_SOURCE)]
    # With a token for each byte, no letter is ever dropped, however rare.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=read_first_config(config, run)["vocab_size"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(reads, trainer)
    tokenizer.save(str(path))
    return path


if __name__ == "__main__":
    try:
        print("Wrote", train(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("run.toml")))
    except PrimeError as error:
        sys.exit(str(error))
