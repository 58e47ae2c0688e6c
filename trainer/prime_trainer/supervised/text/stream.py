"""One source as an endless run of tokens, from any place in it."""

from collections.abc import Container, Iterable, Iterator
from hashlib import blake2b
from itertools import count

import structlog

from prime_common.errors import PrimeError
from prime_trainer.supervised.text.corpus import Corpus, TextPlace
from prime_trainer.supervised.text.tokenizer import TextEncoder

log = structlog.get_logger()

_ENCODED_CHARACTERS = 2**16  # at once, so that the tokenizer can use several cores


def fingerprint(text: str) -> bytes:
    return blake2b(text.strip().encode(), digest_size=16).digest()


class TokenStream:
    """`place` and `taken` say where it stands: in which document, and after how many of its tokens."""

    def __init__(
        self, corpus: Corpus, encoder: TextEncoder, held_out: Container[bytes], place: TextPlace, taken: int
    ) -> None:
        self.place, self.taken = place, taken
        self._corpus, self._encoder, self._held_out = corpus, encoder, held_out
        self._documents = self._read(place)
        self._tokens: list[int] = []
        if taken:
            _, self._tokens = next(self._documents)

    def take(self, wanted: int) -> list[int]:
        tokens: list[int] = []
        while len(tokens) < wanted:
            if self.taken >= len(self._tokens):
                (self.place, self._tokens), self.taken = next(self._documents), 0
            more = self._tokens[self.taken : self.taken + wanted - len(tokens)]
            self.taken += len(more)
            tokens += more
        return tokens

    def _read(self, start: TextPlace) -> Iterator[tuple[TextPlace, list[int]]]:
        name = self._corpus.source.name
        for passes in count(start.passes + 1):
            kept = (each for each in self._corpus.read_pass(start) if fingerprint(each[1]) not in self._held_out)
            empty = True
            for group in _group(kept):
                empty = False
                yield from zip(group, self._encoder.encode(list(group.values())), strict=True)
            if empty:
                raise PrimeError(f"The source {name} has no text to train on, apart from any that is held out.")
            log.warning("a source has run out, and is read again", source=name, passes_done=passes)
            start = TextPlace(passes)


def _group(documents: Iterable[tuple[TextPlace, str]]) -> Iterator[dict[TextPlace, str]]:
    group: dict[TextPlace, str] = {}
    characters = 0
    for place, text in documents:
        group[place] = text
        characters += len(text)
        if characters >= _ENCODED_CHARACTERS:
            yield group
            group, characters = {}, 0
    if group:
        yield group
