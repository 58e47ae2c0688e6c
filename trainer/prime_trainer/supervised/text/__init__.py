"""Pre-training's own parts: a stream of packed text, and the model that it starts from."""

import json
import threading
from collections.abc import Container
from hashlib import sha256
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.policy.families import read_positions
from prime_common.policy.loading.folder import read_config
from prime_common.runtime.run import RunSettings
from prime_trainer.supervised.batches import Batches
from prime_trainer.supervised.text.corpus import Corpus
from prime_trainer.supervised.text.files import find_paths, open_paths
from prime_trainer.supervised.text.hub import open_dataset
from prime_trainer.supervised.text.mix import TextBatches
from prime_trainer.supervised.text.model import check_config_unchanged
from prime_trainer.supervised.text.settings import TextSource, read_pretrain
from prime_trainer.supervised.text.tokenizer import TextEncoder

_ORDER_VERSION = 1  # a change to the order of the text must raise it, or old cursors would point elsewhere
_PASSAGE_CHARACTERS_PER_TOKEN = 32  # of a sequence, so a passage of a long text fills about eight


def open_text(config: Path, run: RunSettings, stop: threading.Event | None = None) -> Batches:
    """`run.base_model_path` must exist. `stop` ends a wait for the Hub."""
    settings, model = read_pretrain(config), read_config(run.base_model_path)
    check_config_unchanged(config, run)
    encoder = TextEncoder(run.base_model_path, settings.end_of_text)
    encoder.check_fits(model, run.base_model_path / "config.json")
    if (most := read_positions(model)) and settings.sequence_tokens > most:
        raise PrimeError(f"The model has {most:,} positions. Set [pretrain] sequence_tokens to no more than that.")
    corpora, held_out = open_corpora(config, run, stop)
    sizes = [settings.sequence_tokens, settings.batch_size, settings.held_out_sequences]
    facts = [_ORDER_VERSION, encoder.digest, sizes, [[each.facts for each in side] for side in (corpora, held_out)]]
    return TextBatches(settings, corpora, held_out, encoder, sha256(json.dumps(facts).encode()).hexdigest())


def open_corpora(
    config: Path, run: RunSettings, stop: threading.Event | None = None
) -> tuple[list[Corpus], list[Corpus]]:
    """Those to train on, and those that are held out. No file is in both."""
    settings = read_pretrain(config)

    def open_corpus(source: TextSource, name: str, left_out: Container[str] = ()) -> Corpus:
        if source.path:
            found = open_paths(find_paths(source.path, config.resolve().parent))
        else:
            found = open_dataset(source, run.dir / "trainer" / "dataset-commits", stop or threading.Event())
        files = [file for file in found.files if file.name not in left_out]
        passage_characters = _PASSAGE_CHARACTERS_PER_TOKEN * settings.sequence_tokens
        return Corpus(source, files, found.digest, f"{run.seed}/{name}", passage_characters)

    held_out = [open_corpus(source, f"held-out/{number}") for number, source in enumerate(settings.held_out)]
    names = {file.name for corpus in held_out for file in corpus.files}
    return [open_corpus(source, str(number), names) for number, source in enumerate(settings.sources)], held_out
