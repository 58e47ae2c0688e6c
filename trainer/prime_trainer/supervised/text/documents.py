"""A file's documents, in blocks that can each be read without those before it."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

import pyarrow
import pyarrow.parquet

from prime_common.environments.data.json_objects import scan_objects
from prime_common.environments.data.rows import fold_name, list_names, refuse_other_formats
from prime_common.errors import PrimeError
from prime_common.runtime.config import detect_encoding
from prime_trainer.supervised.text.files import TextFile
from prime_trainer.supervised.text.formats import choose_format
from prime_trainer.supervised.text.sequences import read_fasta, read_fastq
from prime_trainer.supervised.text.settings import TextFormat, TextSource

BLOCK_BYTES = 2**20
_HEAD_BYTES = 2**16
_MAX_DOCUMENT_CHARACTERS = 2**20  # a longer one is cut up, which bounds the tokenizer's memory
_MAX_READ_CHARACTERS = 2**26
_PARQUET_ROWS = 64
# Each matches at the line break before a document, wherever in the file the search begins.
_BOUNDARIES: dict[TextFormat, re.Pattern[bytes]] = {
    "text": re.compile(rb"\n"),
    "lines": re.compile(rb"\n"),
    "paragraphs": re.compile(rb"\n[ \t\r]*\n"),
    "json": re.compile(rb"(?<=\})\r?\n\{"),
    "fasta": re.compile(rb"\n>"),
    "fastq": re.compile(rb"\n@.*\n[A-Za-z.]+\r?\n\+.*\n.*\n@"),
}


class FileDocuments:
    """A block is a row group of Parquet, about 1 MiB of UTF-8 text, or all of any other file."""

    def __init__(self, file: TextFile, source: TextSource, passage_characters: int) -> None:
        self._file, self._columns, self._passage_characters = file, source.column, passage_characters
        self._size, self._encoding, self._parquet = file.measure(), "utf-8", None
        head = file.fetch(0, min(self._size, _HEAD_BYTES)) if self._size else b""
        self._packed = head.startswith(b"\x1f\x8b")
        with self._explaining(file.name):
            head = self._open(0, self._size).read(_HEAD_BYTES) if self._packed else head
            refuse_other_formats(head, file.name)
            if head.startswith(b"PAR1"):
                self._format: TextFormat = "parquet"
            else:
                self._encoding = _choose_encoding(source.encoding, head)
                start = head.decode(self._encoding, errors="ignore")
                if "\0" in start:
                    raise PrimeError(f"{file.name} is not text. Leave it out, with a glob such as 'data/*.txt'.")
                self._format = source.format or choose_format(file.name, start)
                self._is_array = self._format == "json" and start.lstrip("\ufeff \t\r\n").startswith("[")
            if self._format == "parquet":
                raw = self._open(0, self._size)
                self._parquet = pyarrow.parquet.ParquetFile(raw, buffer_size=2**23, pre_buffer=False)
                self.blocks: int = self._parquet.num_row_groups
            elif self._packed or self._is_array or self._encoding != "utf-8-sig":
                self.blocks = 1
            else:
                self.blocks = -(-self._size // BLOCK_BYTES)

    def read(self, block: int) -> Iterator[str]:
        """None of them is blank."""
        start, end = 0, self._size
        if self.blocks > 1 and not self._parquet:
            if (start := self._find_boundary(block, block + 1) if block else 0) == self._size:
                return
            end = self._find_boundary(block + 1, self.blocks)
        where = f"{self._file.name} after byte {start:,}" if start else self._file.name
        limit = self._passage_characters if self._format in ("text", "fasta") else _MAX_DOCUMENT_CHARACTERS
        with self._explaining(where):
            pieces = self._read_parquet(block) if self._parquet else self._read_text(start, end, where)
            yield from (text for text in _join(pieces, limit) if text.strip())

    def _open(self, start: int, end: int) -> IO[bytes]:
        raw = self._file.open(start, end)
        return cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if self._packed else raw

    def _find_boundary(self, first_block: int, end_block: int) -> int:
        """Where the first document that begins in these blocks does, or else the file's end."""
        for start in range(first_block * BLOCK_BYTES, end_block * BLOCK_BYTES, BLOCK_BYTES):
            data = self._file.fetch(start, min(self._size, start + BLOCK_BYTES))
            if found := _BOUNDARIES[self._format].search(data):
                return start + data.index(b"\n", found.start()) + 1
        return self._size

    def _read_text(self, start: int, end: int, where: str) -> Iterator[str | None]:
        text = io.TextIOWrapper(self._open(start, end), self._encoding)
        if self._format == "json":
            for line, row in scan_objects(text, Path(where)):
                joined = self._take_text(row, f"{where}, line {line}")
                yield from (joined.encode(errors="replace").decode(), None)  # JSON can spell half a surrogate pair
        elif self._format == "fastq":
            yield from read_fastq(iter(partial(text.readline, _MAX_READ_CHARACTERS), ""), where)
        elif self._format == "fasta":
            yield from read_fasta(iter(partial(text.readline, _MAX_DOCUMENT_CHARACTERS), ""), where)
        else:
            for piece in iter(partial(text.readline, _MAX_DOCUMENT_CHARACTERS), ""):
                piece = piece.removeprefix("\ufeff")
                if self._format == "lines" and piece.endswith("\n"):
                    yield from (piece[:-1], None)
                else:
                    yield None if self._format == "paragraphs" and piece.isspace() else piece

    def _read_parquet(self, group: int) -> Iterator[str | None]:
        assert self._parquet
        names = self._find_columns(self._parquet.schema_arrow.names, self._file.name)
        for batch in self._parquet.iter_batches(_PARQUET_ROWS, [group], names, use_threads=False):
            for row in batch.to_pylist():
                yield from (self._take_text(row, self._file.name), None)

    def _find_columns(self, names: Iterable[str], where: str) -> Sequence[str]:
        spellings = {fold_name(name): name for name in names} | {name: name for name in names}
        found = [spellings.get(name) or spellings.get(fold_name(name), "") for name in self._columns]
        if not all(found):
            raise PrimeError(
                f"{where}: there is no column {self._columns[found.index('')]!r}, only {list_names(names)}. "
                "Give the source the `column` that holds its text."
            )
        return found

    def _take_text(self, row: Mapping[str, Any], where: str) -> str:
        cells = {name: row[name] for name in self._find_columns(row, where) if row[name] is not None}
        for name, cell in cells.items():
            if not isinstance(cell, str):
                raise PrimeError(f"{where}: the column {name!r} holds {cell!r:.40}, which is not text.")
        return "\n".join(cells.values())

    @contextmanager
    def _explaining(self, where: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise PrimeError(f"{where} is a damaged gzip file ({error}). Download or compress it again.") from None
        except UnicodeError:
            name = self._encoding.removesuffix("-sig")
            raise PrimeError(f"{where} is not {name} text. Save it as UTF-8, or give the source `encoding`.") from None
        except MemoryError:  # Arrow's kind is an ArrowException too, but does not show damage
            raise
        except (pyarrow.ArrowException, OSError) as error:
            raise PrimeError(f"{where} is a damaged Parquet file ({str(error)!r:.200}). Get it again.") from None


def _choose_encoding(named: str | None, head: bytes) -> str:
    """A code page must be named: a guess from the start of a file could misread the rest, or differ between hosts."""
    found = named or detect_encoding(head)
    return found if found.startswith(("utf-16", "utf-32")) or named not in (None, "utf-8") else "utf-8-sig"


def _join(pieces: Iterable[str | None], limit: int) -> Iterator[str]:
    """None ends a document. So does the limit on its characters, between two pieces where that is possible."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        if piece is None or size + len(piece) > limit:
            yield "".join(held)
            held, size = [], 0
        if piece:
            *whole, rest = (piece[start : start + limit] for start in range(0, len(piece), limit))
            yield from whole
            held.append(rest)
            size += len(rest)
    yield "".join(held)
