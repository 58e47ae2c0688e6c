"""Rows of prompts, completions and rewards, as a file that other tools open."""

import csv
import json
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from prime_common.errors import PrimeError

Record = dict[str, Any]

_ROW_GROUP = 1024
_FORMULA_STARTS = ("=", "+", "-", "@")
# Stated, because a column may hold only nulls in the rows that come first.
_PARQUET_TYPES = {"reward": "double", **dict.fromkeys(("reason", "use", "node", "submission"), "string")}


def check_output(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise PrimeError(f"Cannot tell the format of {path.name}. End its name in {', '.join(_WRITERS)}.")
    if path.exists():
        raise PrimeError(f"{path} already exists. Choose another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def export_records(path: Path, records: Iterable[Record], parts: Iterable[str] = ()) -> int:
    """How many were written. `parts` names the run's own reward functions. The file appears whole or not at all."""
    draft, written = path.with_name(f".{path.name}.part"), 0

    def counted() -> Iterable[Record]:
        nonlocal written
        for record in records:
            written += 1
            yield record

    try:
        _WRITERS[path.suffix.lower()](draft, counted(), list(parts))
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    return written


def _write_lines(path: Path, records: Iterable[Record], _: list[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def _write_array(path: Path, records: Iterable[Record], _: list[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json_array(records))


def json_array(records: Iterable[Record]) -> Iterable[str]:
    """In pieces, since a whole run's rollouts need not fit in memory."""
    yield "["
    yield from (("," if index else "") + json.dumps(record) for index, record in enumerate(records))
    yield "]\n"


def _flatten(record: Record, parts: list[str]) -> Record:
    own = record.get("reward_parts") or {}
    return {name: value for name, value in record.items() if name != "reward_parts"} | {
        f"reward/{name}": own.get(name) for name in parts
    }


def _write_table(path: Path, records: Iterable[Record], parts: list[str]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM
        writer = csv.writer(file)
        for index, record in enumerate(records):
            cells = {name: value for name, value in _flatten(record, parts).items() if name != "messages"}
            if not index:
                writer.writerow(cells)
            writer.writerow(map(_keep_as_text, cells.values()))


def _keep_as_text(cell: object) -> object:
    """A spreadsheet would run a completion that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell


def restore_text(cell: Any) -> Any:
    """A table's cell as it was before `_keep_as_text`."""
    return cell[1:] if isinstance(cell, str) and _keep_as_text(cell[1:]) == cell else cell


def _write_parquet(path: Path, records: Iterable[Record], parts: list[str]) -> None:
    import pyarrow
    import pyarrow.parquet

    rows = (_flatten(record, parts) for record in records)
    chunk = list(islice(rows, _ROW_GROUP))
    types = _PARQUET_TYPES | {f"reward/{name}": "double" for name in parts}
    inferred = pyarrow.Table.from_pylist(chunk).schema
    schema = pyarrow.schema([(field.name, types.get(field.name, field.type)) for field in inferred])
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        while chunk:
            writer.write_table(pyarrow.Table.from_pylist(chunk, schema))
            chunk = list(islice(rows, _ROW_GROUP))


_WRITERS: dict[str, Callable[[Path, Iterable[Record], list[str]], None]] = {
    ".jsonl": _write_lines,
    ".json": _write_array,
    ".parquet": _write_parquet,
    ".csv": _write_table,
}
