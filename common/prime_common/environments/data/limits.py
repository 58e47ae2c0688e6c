"""How large a file of problems may grow as it is read."""

from pathlib import Path
from typing import IO

from prime_common.errors import PrimeError

MAX_COLUMNS = 4096
MAX_LINE_BYTES = 2**29
MAX_PROMPT_CHARACTERS = 2**24
MAX_NESTING = 100
BYTES_PER_CELL = 8  # the least that a value takes in memory, even a null
# Real data unpacks to about ten times its size, and spends several bytes on each row.
_FREE_BYTES, _MAX_RATIO = 2**27, 100
_FREE_LINES = 2**20  # a spreadsheet may save this many empty rows

_CHUNK_BYTES, _BLOCK_BYTES, _SAMPLE_BYTES = 2**20, 2**10, 2**17


class Allowance:
    """What a file of this size may unpack to."""

    def __init__(self, path: Path, file_bytes: int) -> None:
        self._path = path
        self.max_bytes = _FREE_BYTES + _MAX_RATIO * file_bytes
        self._max_lines = _FREE_LINES + file_bytes

    def check(self, unpacked_bytes: int, lines: int) -> None:
        if unpacked_bytes > self.max_bytes or lines > self._max_lines:
            limit = f"{self._max_lines:,} lines" if lines > self._max_lines else f"{self.max_bytes // 2**20:,} MiB"
            raise PrimeError(
                f"{self._path} unpacks to over {limit}, the limit for a file of its size. "
                "If it really is data, save it as uncompressed JSON Lines."
            )


def check_column_count(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise PrimeError(f"{where}: there are over {MAX_COLUMNS} columns. Give each problem a row of its own.")


def survey_text(raw: IO[bytes], path: Path, allowance: Allowance) -> bytes:
    """Checks the limits in constant memory, before any row is parsed, and returns a sample for `detect_encoding`.

    The sample is the first block and the blocks that are not ASCII, however late they come. A UTF-8 character that
    spans two blocks keeps both of its parts, and UTF-16 keeps its alignment.
    """
    sample = bytearray()
    total_bytes = lines = line_bytes = 0
    while chunk := raw.read(_CHUNK_BYTES):
        if not sample or (len(sample) < _SAMPLE_BYTES and not chunk.isascii()):
            for start in range(0, len(chunk), _BLOCK_BYTES):
                block = chunk[start : start + _BLOCK_BYTES]
                if not sample or (len(sample) < _SAMPLE_BYTES and not block.isascii()):
                    sample += block
        total_bytes += len(chunk)
        breaks = max(chunk.count(mark) if mark in chunk else 0 for mark in (b"\n", b"\r"))  # `in` is far faster
        lines += breaks
        line_bytes = 0 if breaks else line_bytes + len(chunk)
        if line_bytes >= MAX_LINE_BYTES:
            raise PrimeError(f"{path}, line {lines + 1}: the line is over 512 MiB. Use JSON Lines, one problem a line.")
        allowance.check(total_bytes, lines)
    raw.seek(0)
    return bytes(sample)
