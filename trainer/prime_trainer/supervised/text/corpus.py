"""One source's documents, in a shuffled order that a few numbers can point into."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_trainer.supervised.text.documents import FileDocuments
from prime_trainer.supervised.text.files import TextFile, TextUnavailable
from prime_trainer.supervised.text.settings import TextSource

log = structlog.get_logger()

# What is shuffled at once, within a block.
_WINDOW_CHARACTERS, _WINDOW_DOCUMENTS = 2**23, 2**16


class TextPlace(NamedTuple):
    """Each counts from 0, in the shuffled order."""

    passes: int = 0
    file: int = 0
    block: int = 0
    document: int = 0


@dataclass(frozen=True)
class Corpus:
    source: TextSource
    files: Sequence[TextFile]
    digest: str  # of the files
    seed: str
    passage_characters: int

    @property
    def facts(self) -> list[object]:
        """All that fixes its part in the batches. `skip_damaged` changes none that could be made without it."""
        source = self.source
        reading = [source.column, source.format, source.encoding, self.passage_characters]
        return [self.digest, len(self.files), self.seed, float(source.weight), *reading]

    def read_pass(self, start: TextPlace) -> Iterator[tuple[TextPlace, str]]:
        """From that document to the end of its pass."""
        passes, first_file, first_block, first_document = start
        for file, index in islice(enumerate(self._shuffle(len(self.files), passes)), first_file, None):
            blocks = []
            with self._skipping_damage():
                documents = FileDocuments(self.files[index], self.source, self.passage_characters)
                blocks = self._shuffle(documents.blocks, passes, file)
            for block in range(first_block, len(blocks)):
                texts = self._mix(documents.read(blocks[block]), passes, file, block)
                with self._skipping_damage():
                    for document, text in islice(enumerate(texts), first_document, None):
                        yield TextPlace(passes, file, block, document), text
                first_document = 0
            first_block = first_document = 0

    def _mix(self, texts: Iterable[str], *key: int) -> Iterator[str]:
        for number, window in enumerate(_gather(texts)):
            yield from (window[index] for index in self._shuffle(len(window), *key, number))

    def _shuffle(self, count: int, *key: int) -> list[int]:
        """By hashes, because no library promises the same permutation in its next release."""
        prefix = "/".join(map(str, (self.seed, *key)))
        return sorted(range(count), key=lambda index: blake2b(f"{prefix}:{index}".encode(), digest_size=8).digest())

    @contextmanager
    def _skipping_damage(self) -> Iterator[None]:
        try:
            yield
        except (TextUnavailable, Cancelled):
            raise
        except PrimeError as error:
            if not self.source.skip_damaged:
                raise PrimeError(f"{error} To pass over such text, give the source skip_damaged = true.") from None
            log.warning("a damaged block of text is left out", cause=str(error))


def _gather(texts: Iterable[str]) -> Iterator[list[str]]:
    window: list[str] = []
    characters = 0
    for text in texts:
        window.append(text)
        characters += len(text)
        if characters >= _WINDOW_CHARACTERS or len(window) == _WINDOW_DOCUMENTS:
            yield window
            window, characters = [], 0
    yield window
