"""Rows from JSON Lines, JSON, CSV, TSV and Parquet files. The content decides the format, not the name."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import structlog
from pydantic_core import from_json

from prime_common.environments.data.json_objects import scan_objects
from prime_common.environments.data.limits import (
    BYTES_PER_CELL,
    MAX_COLUMNS,
    MAX_LINE_BYTES,
    Allowance,
    check_column_count,
    survey_text,
)
from prime_common.errors import PrimeError
from prime_common.runtime.config import detect_encoding

log = structlog.get_logger()

_MAX_TITLE_LINES = 30
_JSON_START = re.compile(rb"(?:\s+|(?://|#|```).*\n)*+(?:{|\[\s*[]{])")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file. Save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with: git lfs pull",
}

# How much some column names look like the expected ones. 0 is not at all, and 1 may be chance.
Recognizer = Callable[[Collection[str]], int]


class Row(NamedTuple):
    place: str  # "line 7" or "row 7", from 1
    values: dict[str, Any]  # by folded column name
    names: Collection[str]  # the same columns, as the file spells them
    delimiter: str = ""  # set if the row is from a table, where every cell is text
    width: int = 0  # how many cells a table's row was written with


@lru_cache(maxsize=8192)
def fold_name(name: str) -> str:
    """`Task Type`, `task-type` and `taskType` all name the column `task_type`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("\ufeff", "").strip())
    return re.sub(r"[\s_-]+", "_", name).casefold()


def list_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in islice(names, 20)) or "none"


def parse_json(text: str, what: str) -> Any:
    """JSON inside a cell. The slower parser allows raw line breaks in strings, and explains a fault better."""
    try:
        return from_json(text)
    except (ValueError, TypeError):
        try:
            return json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{what} is not valid JSON ({error})") from None


def read_rows(
    path: Path, recognizes: Recognizer, encoding: str | None = None, warn: Callable[[str], object] | None = None
) -> Iterator[Row]:
    """`recognizes` tells a header from a title above it, and a row from an object that holds the rows."""
    try:
        with path.open("rb") as file:
            raw: IO[bytes] = file if file.seekable() else io.BytesIO(file.read())
            allowance = Allowance(path, raw.seek(0, io.SEEK_END))
            raw.seek(0)
            if _peek(raw).startswith(b"\x1f\x8b"):
                raw = cast(IO[bytes], gzip.GzipFile(fileobj=raw))
            head = _peek(raw)
            refuse_other_formats(head, str(path))
            sample = survey_text(raw, path, allowance) if raw is not file or not head.startswith(b"PAR1") else b""
            if head.startswith(b"PAR1"):
                yield from _read_parquet(raw, path, allowance)
                return
            is_guess, encoding = not encoding, encoding or detect_encoding(sample)
            if is_guess and not encoding.startswith(("utf", "ascii")):
                advice = "If that is wrong, give the source `encoding`"
                (warn or log.warning)(f"{path} is not UTF-8, and is read as {encoding}. {advice}.")
            start = head.decode(encoding, errors="ignore").lstrip("\ufeff").replace("\r", "\n").encode()
            read = _read_json if _JSON_START.match(start) else _read_table
            cells = 0
            for number, row in enumerate(read(io.TextIOWrapper(raw, encoding), path, recognizes)):
                # One line may hold many rows, and a short row of a table is filled up to the header's width.
                cells += len(row.values)
                allowance.check(cells * BYTES_PER_CELL, number)
                yield row
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise PrimeError(f"{path} is a damaged gzip file ({error}). Download or compress it again.") from None
    except OSError as error:
        raise PrimeError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f" near {error.object[max(0, error.start - 40) : error.end + 10]!r}"
        advice = "Save it as UTF-8, or give the source `encoding`"
        raise PrimeError(f"{path} is not valid {encoding} text{near}. {advice}.") from None


def refuse_other_formats(head: bytes, name: str) -> None:
    for magic, advice in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise PrimeError(f"{name} is {advice}.")


def _peek(raw: IO[bytes]) -> bytes:
    head = raw.read(4096)
    raw.seek(0)
    return head


def _fold_row(values: dict[str, Any], path: Path, place: str) -> Row:
    if len(values) > MAX_COLUMNS:
        check_column_count(len(values), f"{path}, {place}")
    folded = {fold_name(name): value for name, value in values.items()}
    if len(folded) < len(values):
        _refuse_repeats([fold_name(name) for name in values], f"{path}, {place}")
    return Row(place, folded, values.keys())


def _refuse_repeats(names: list[str], where: str) -> None:
    if repeated := sorted(name for name, count in Counter(names).items() if name and count > 1):
        raise PrimeError(f"{where}: more than one column is named {list_names(repeated)}. Rename all but one.")


def _read_json(text: IO[str], path: Path, recognizes: Recognizer) -> Iterator[Row]:
    for number, (line, values) in enumerate(scan_objects(text, path), 1):
        row = _fold_row(values, path, f"line {line}" if line == number else f"line {line} (row {number})")
        if number == 1 and (rank := recognizes(row.values)) <= 1:
            lists = [value for value in values.values() if isinstance(value, list) and value]
            items = lists[0] if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) else []
            if items and (not rank or recognizes(list(map(fold_name, items[0]))) > rank):  # such as {"data": [...]}
                yield from (_fold_row(item, path, f"row {index}") for index, item in enumerate(items, 1))
                continue
        yield row


def _read_table(text: IO[str], path: Path, recognizes: Recognizer) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_BYTES)
    head = list(islice(text, _MAX_TITLE_LINES))
    if not any(line.strip() for line in head):
        return
    title_lines, delimiter = _find_header(head, path, recognizes)
    check_column_count(
        head[title_lines].rstrip(f"{delimiter}\n").count(delimiter) + 1, f"{path}, line {title_lines + 1}"
    )
    header = _split_line(head[title_lines].lstrip("\ufeff").rstrip(f"{delimiter}\n"), delimiter)
    names = _fold_cells(header)
    spellings = tuple(dict(zip(names, map(str.strip, header), strict=False)).values())
    if title_lines:
        log.info("lines above the header are not rows", file=str(path), lines=title_lines)
    _refuse_repeats(names, f"{path}, line {title_lines + 1}")
    lines = chain(head[title_lines + 1 :], text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"line {title_lines + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise PrimeError(
                f"{path}, {place}: a quoted cell is not closed properly ({error}). "
                'Put the whole cell in quotes, and write each quote inside it twice ("").'
            ) from None
        if not any(cell.strip() for cell in cells) or cells == ["```"]:
            continue
        if len(cells[0]) < 100 and fold_name(cells[0]) == names[0] and _fold_cells(cells) == names:
            log.info("a repeated header is not a row", file=str(path), place=place)
        elif any(cell.strip() for cell in cells[len(names) :]):
            raise PrimeError(
                f"{path}, {place}: the row has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around any cell that contains {delimiter!r}."
            )
        else:
            values = dict(zip(names, chain(cells, repeat("")), strict=False))
            yield Row(place, values, spellings, delimiter, len(cells))


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _fold_cells(cells: list[str]) -> list[str]:
    names = [fold_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(head: list[str], path: Path, recognizes: Recognizer) -> tuple[int, str]:
    splits = [
        (number, delimiter, _fold_cells(_split_line(line[:10_000], delimiter)))
        for number, line in enumerate(head)
        for delimiter in ",\t;|"
    ]
    headers = [split for split in splits if recognizes(split[2])]
    if not headers:
        widest = max((names for _, _, names in splits[:20]), key=len)
        raise PrimeError(
            f"{path} is not JSON or Parquet, and has no header with a known column; the likeliest is "
            f"{list_names(widest)}. Name the columns as in docs/data.md, such as `question` and `answer`."
        )
    # A title can be a column's name by chance, but only the header has other names beside it.
    number, delimiter, _ = max(headers, key=lambda header: (sum(map(bool, header[2])) > 1, recognizes(header[2])))
    return number, delimiter


def _read_parquet(raw: IO[bytes], path: Path, allowance: Allowance) -> Iterator[Row]:
    from prime_common.environments.data.parquet import read_parquet

    for number, values in enumerate(read_parquet(raw, path, allowance), 1):
        yield _fold_row(values, path, f"row {number}")
