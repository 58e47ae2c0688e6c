"""The sequences of FASTA and FASTQ files, in capitals. Names and quality lines are not text to train on."""

import re
from collections.abc import Iterable, Iterator

from prime_common.errors import PrimeError

_LETTERS = re.compile(r"[A-Za-z*.-]*")


def read_fasta(pieces: Iterable[str], where: str) -> Iterator[str | None]:
    """Each sequence in pieces, with None between two. A piece of the input is a line, or a part of a long one."""
    at_start, in_name, line = True, False, 0
    for piece in pieces:
        if at_start:
            line, piece = line + 1, piece.lstrip("\ufeff \t")
            in_name = piece.startswith((">", ";"))
            if piece.startswith(">"):
                yield None
        if not in_name:
            yield _letters(piece, f"{where}, line {line}")
        at_start = piece.endswith("\n")


def read_fastq(lines: Iterable[str], where: str) -> Iterator[str | None]:
    """A quality line can begin with `@` or `+`, so only its length shows where it ends."""
    numbered = ((number, line.strip("\ufeff \t\n")) for number, line in enumerate(lines, 1))
    for number, name in numbered:
        if not name:
            continue
        if not name.startswith("@"):
            raise PrimeError(f"{where}, line {number}: a FASTQ record must begin with '@', but this is {name!r:.40}.")
        length, qualities = 0, -1
        for later, line in numbered:
            if qualities >= 0:
                qualities += len(line)
            elif line.startswith("+"):
                qualities = 0
            else:
                length += len(letters := _letters(line, f"{where}, line {later}"))
                yield letters
            if qualities >= length:
                break
        if qualities != length:
            raise PrimeError(f"{where}, line {number}: this read lacks one quality for each base. Was it cut short?")
        yield None


def _letters(line: str, where: str) -> str:
    if not _LETTERS.fullmatch(letters := "".join(line.split())):
        raise PrimeError(f'{where}: {line.strip()!r:.40} is not a sequence. If the file is prose, set format = "text".')
    return letters.upper()
