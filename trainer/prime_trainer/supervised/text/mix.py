"""Batches from several sources. Each sequence comes from one, so a source's share of them is its share of tokens."""

import math
import re
from collections.abc import Sequence
from itertools import islice

import structlog
import torch

from prime_common.errors import PrimeError
from prime_trainer.learning.packing import TrainingSample
from prime_trainer.supervised.text.corpus import Corpus, TextPlace
from prime_trainer.supervised.text.settings import PretrainSettings
from prime_trainer.supervised.text.stream import TokenStream, fingerprint
from prime_trainer.supervised.text.tokenizer import TextEncoder

log = structlog.get_logger()

_HELD_OUT_EVERY = 20  # documents of a training source, so a small one gives up no more than that share
_MARK_CHARACTERS = 8  # of the digest, with which a cursor begins


class TextBatches:
    """A cursor has six numbers for each source: its sequences so far, its `TextPlace`, and the tokens taken there."""

    def __init__(
        self,
        settings: PretrainSettings,
        corpora: Sequence[Corpus],
        held_out: Sequence[Corpus],
        encoder: TextEncoder,
        digest: str,
    ) -> None:
        self.digest = digest
        self._settings, self._corpora, self._encoder = settings, corpora, encoder
        self._streams: dict[int, TokenStream] = {}
        self._fingerprints: set[bytes] = set()
        self._held_out: list[TrainingSample] = []
        counts = [0] * len(givers := held_out or corpora)
        for _ in range(settings.held_out_sequences):
            counts[_next_source(givers, counts)] += 1
        for corpus, sequences in zip(givers, counts, strict=True):
            self._hold_out(corpus, sequences, 1 if held_out else _HELD_OUT_EVERY)
        if held_out and settings.held_out_sequences and not self._held_out:
            raise PrimeError("The sources in [pretrain] held_out have no text.")
        if settings.held_out_sequences and not self._held_out:
            log.warning(f"no text is held out, as no source has {_HELD_OUT_EVERY} documents; set [pretrain] held_out")

    def held_out(self) -> Sequence[TrainingSample]:
        return self._held_out

    def batch(self, step: int, cursor: str | None) -> tuple[Sequence[TrainingSample], str | None]:
        states = self._parse(step, cursor)
        counts, samples = [state[0] for state in states], []
        # They are put back only after a whole batch: a stream that has raised cannot go on.
        earlier, self._streams = self._streams, {}
        streams = {}
        for index, (_, *numbers, taken) in enumerate(states):
            place, stream = TextPlace(*numbers), earlier.get(index)
            if not stream or (stream.place, stream.taken) != (place, taken):
                stream = TokenStream(self._corpora[index], self._encoder, self._fingerprints, place, taken)
            streams[index] = stream
        for _ in range(self._settings.batch_size):
            counts[index := _next_source(self._corpora, counts)] += 1
            samples.append(_make_sample(streams[index].take(self._settings.sequence_tokens)))
        self._streams = streams
        parts = (".".join(map(str, (counts[index], *each.place, each.taken))) for index, each in streams.items())
        return samples, "/".join([self.digest[:_MARK_CHARACTERS], *parts])

    def _parse(self, step: int, cursor: str | None) -> list[list[int]]:
        form = self.digest[:_MARK_CHARACTERS] + r"/\d{1,18}(?:\.\d{1,18}){5}" * len(self._corpora)
        if cursor is None and step == 1:
            return [[0] * 6 for _ in self._corpora]
        if cursor is None or not re.fullmatch(form, cursor):
            raise PrimeError(
                f"The run's place in its text at step {step} does not fit these sources and settings. "
                "Put [pretrain] and its files back as they were, or choose a new [run] dir."
            )
        return [[int(number) for number in part.split(".")] for part in cursor.split("/")[1:]]

    def _hold_out(self, corpus: Corpus, sequences: int, every: int) -> None:
        """By content, so that a copy of a held-out document, in any source, is not trained on either."""
        length, tokens = self._settings.sequence_tokens, list[int]()
        texts = (text for _, text in islice(corpus.read_pass(TextPlace()), every - 1, None, every))
        while len(tokens) < sequences * length and (text := next(texts, None)):
            self._fingerprints.add(fingerprint(text))
            tokens += self._encoder.encode([text])[0]
        starts = range(0, min(len(tokens) - 1, sequences * length), length)
        self._held_out += [_make_sample(tokens[start : start + length]) for start in starts]


def _next_source(corpora: Sequence[Corpus], counts: Sequence[int]) -> int:
    """The one that is furthest behind its share."""
    return min(range(len(corpora)), key=lambda index: (counts[index] + 0.5) / corpora[index].source.weight)


def _make_sample(tokens: list[int]) -> TrainingSample:
    return TrainingSample((tokens[0],), tokens[1:], 1.0, torch.full((len(tokens) - 1,), math.nan), replayed=False)
