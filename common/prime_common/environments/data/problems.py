"""Reads a source into problems, and writes problems back."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import structlog
import zstandard
from blake3 import blake3

from prime_common.environments.data.damage import AnswerChecks
from prime_common.environments.data.prompts import TOOLS, Turn, list_turns, spell_turns
from prime_common.environments.data.rows import Row, list_names, read_rows
from prime_common.environments.data.schemas import Schema
from prime_common.environments.data.selection import Selection
from prime_common.environments.data.source import Source
from prime_common.environments.data.usage import ColumnUsage
from prime_common.environments.interface import OWN_REWARDS
from prime_common.errors import PrimeError
from prime_common.protocol.group import Problem
from prime_common.runtime.files import write_atomically

log = structlog.get_logger()

_MAX_FAULTS_SHOWN, _MAX_FAULTS_COUNTED = 5, 10_000
_COMPRESS_ABOVE_BYTES = 2048
_PART_END, _FIELD_END = b"\xff", b"\xfe"  # neither byte occurs in UTF-8
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.csv)(?<!\.tsv)(?<!\.txt)(?<!\.gz)(?<!json)(?<!jsonl)(?<!parquet)")
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode


class _Record(NamedTuple):
    id: str
    task_type: str
    messages: bytes
    info: bytes

    def turns(self) -> Iterator[tuple[bytes, bytes]]:
        parts = iter(self.messages.split(_PART_END))
        return zip(parts, parts, strict=True)


class Problems(Sequence[Problem]):
    """Holds each problem as bytes, with long test suites compressed, and builds a `Problem` only when asked."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._hasher = blake3()
        self._compressor = zstandard.ZstdCompressor(1)
        self.task_types: Counter[str] = Counter()
        self.tool_names: set[str] = set()  # that the rows list
        self._null_columns: dict[str, None] = {}  # every column that own rewards get
        self.unused_columns: list[str] = []
        self.warnings: list[str] = []
        self.left_out_rows = 0  # by the source's `where`

    def add(self, problem_id: str, messages: Sequence[Turn], task_type: str, info: dict[str, Any]) -> None:
        prompt = _PART_END.join([part.encode() for turn in messages for part in turn])
        if task_type == OWN_REWARDS:
            # A missing column and a null are the same, so that JSON Lines and Parquet give the same digest.
            self._null_columns |= dict.fromkeys(info["columns"])
            info = info | {"columns": {name: value for name, value in info["columns"].items() if value is not None}}
        check = _encode(info).encode()
        self._hasher.update(_FIELD_END.join([task_type.encode(), prompt, check, b""]))
        if len(check) > _COMPRESS_ABOVE_BYTES:
            check = bytes(memoryview(self._compressor.compress(check)))  # the copy frees the worst-case buffer
        self._records.append(_Record(problem_id, task_type, prompt, check))
        self.task_types[task_type] += 1
        if messages and messages[0][0] == TOOLS:
            self.tool_names.update(tool["name"] for tool in json.loads(messages[0][1]))

    def digest(self) -> str:
        """Covers the prompts, task types and answers as understood, in order. It leaves out ids and other columns."""
        return self._hasher.hexdigest()

    def prompt_keys(self) -> Iterator[bytes]:
        """Equal for problems that differ only in system prompt, tools, spacing or the case of ASCII letters."""
        for record in self._records:
            contents = [content for role, content in record.turns() if role not in (b"system", b"tools")]
            yield b"\0".join(contents).lower().translate(None, b" \t\n\r")

    def describe_shared_prompts(self) -> str | None:
        """A warning if many rows have the same prompt, which is the mark of a column that was left out."""
        counts = Counter(record.messages for record in self._records)
        ((commonest, most),) = counts.most_common(1)
        sharing = sum(count for count in counts.values() if count > 1)
        if most < 20 and 5 * sharing < len(self):
            return None
        text = commonest.rpartition(_PART_END)[2].decode()[:80]
        return (
            f"{sharing} of {len(self)} rows share their prompt with another row, and {most} have the prompt {text!r}. "
            "If another column tells them apart, add it to the source's `columns`."
        )

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        record = self._records[index]
        info = json.loads(record.info if record.info.startswith(b"{") else zstandard.decompress(record.info))
        if record.task_type == OWN_REWARDS:
            info["columns"] = self._null_columns | info["columns"]
        return Problem.model_validate(
            {
                "id": record.id,
                **spell_turns((role.decode(), text.decode()) for role, text in record.turns()),
                "task_type": record.task_type,
                "verification_info": info,
            }
        )


def read_problems(source: Source | Path | str, own_rewards: bool = False) -> Problems:
    """Reads every row, or names the rows that are wrong. Text is a path, unless it can only be a Hub name.

    With `own_rewards`, a row needs no answer, and its `verification_info` holds its `prompt` and all its `columns`.
    """
    source = as_source(source)
    if source.verifiers:
        from prime_common.environments.bridge.installation import list_problems

        problems = Problems()
        for number, (text, info) in enumerate(list_problems(source.verifiers)):
            problems.add(f"{source.name}:{number}", [("user", text)], source.verifiers.task_type, info)
        return problems
    try:
        return _SourceReader(source, own_rewards).read()
    except MemoryError:
        pass  # the error is raised below, once the rows that this one refers to are freed
    raise PrimeError(f"{source.name} does not fit in memory. Use JSON Lines with one problem a line, or fewer rows.")


def as_source(source: Source | Path | str) -> Source:
    if isinstance(source, Source):
        return source
    on_hub = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not Path(source).parent.exists()
    return Source(dataset=str(source)) if on_hub else Source(path=Path(source))


class _SourceReader:
    def __init__(self, source: Source, own_rewards: bool) -> None:
        self._source, self._own_rewards = source, own_rewards
        self._problems, self._usage, self._selection = Problems(), ColumnUsage(), Selection(source)
        self._schema = Schema(source, own_rewards, self._usage)
        self._faults: list[str] = []
        self._fault_count = 0

    def read(self) -> Problems:
        source, problems = self._source, self._problems
        for name, path in list_files(source):
            checks = AnswerChecks(source)
            for row in self._schema.look_ahead(read_rows(path, self._schema.layouts.rank, source.encoding, self._warn)):
                self._usage.see(row, name)
                self._add(row, name, checks)
            if source.skip_bad_rows or not self._faults:
                for warning in checks.finish(name):
                    self._warn(warning)
        self._refuse_faults()
        self._check_selection()
        if not problems:
            raise PrimeError(f"{source.name} holds no problems.")
        self._usage.use(self._selection.columns)
        problems.unused_columns = [] if self._own_rewards else self._usage.unused()
        mapped = {name for names in self._schema.layouts.mapped.values() for name in names}
        if missing := sorted(name for name in mapped if not self._usage.has(name)):
            self._warn(f"{source.name}: `columns` names {list_names(missing)}, which no row has.")
        for warning in filter(None, [*self._usage.warn(self._own_rewards), problems.describe_shared_prompts()]):
            self._warn(f"{source.name}: {warning}")
        return problems

    def _add(self, row: Row, file_name: str, checks: AnswerChecks) -> None:
        problems = self._problems
        try:
            if self._source.where and not self._selection.keeps(row):
                problems.left_out_rows += 1
                return
            problem_id, messages, task_type, info = self._schema.understand(row, checks)
            problems.add(problem_id or str(len(problems) + problems.left_out_rows), messages, task_type, info)
        except (ValueError, TypeError, RecursionError, PrimeError) as error:
            self._fault_count += 1
            if len(self._faults) < _MAX_FAULTS_SHOWN:
                cause = "it has a broken Unicode character" if isinstance(error, UnicodeError) else str(error)
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else cause
                self._faults.append(f"{file_name}, {row.place}: {cause.rstrip('.')}.")
            if self._fault_count > _MAX_FAULTS_COUNTED and not self._source.skip_bad_rows:
                self._refuse_faults()

    def _refuse_faults(self) -> None:
        faults, count = self._faults, self._fault_count
        if faults and self._source.skip_bad_rows and self._problems:
            log.warning("bad rows are skipped", source=self._source.name, rows=count, first=faults)
            self._problems.warnings.append(f"{count} bad rows are skipped. The first: {faults[0]}")
        elif count > 1:
            amount = f"Over {_MAX_FAULTS_COUNTED:,}" if count > _MAX_FAULTS_COUNTED else count
            advice = "Fix them, or give the source skip_bad_rows = true"
            raise PrimeError("\n  ".join([f"{amount} rows are not usable. {advice}. The first:", *faults]))
        elif faults:
            raise PrimeError(faults[0])

    def _check_selection(self) -> None:
        name, left_out = self._source.name, self._problems.left_out_rows
        if not left_out:
            return
        if empty := sorted(self._selection.never_filled):
            raise PrimeError(
                f"{name}: `where` names {list_names(empty)}, but no row has a value there. "
                f"The columns are {list_names(self._usage.spellings.values())}."
            )
        if not self._problems:
            raise PrimeError(f"{name}: none of the {left_out} rows meets `where`. Widen it.")
        log.info("rows are left out by `where`", source=name, rows=left_out, kept=len(self._problems))

    def _warn(self, warning: str) -> None:
        log.warning(warning)
        self._problems.warnings.append(warning)


def summarize(problems: Iterable[Problem]) -> dict[str, Any]:
    """The count, the task types and the digest."""
    if not isinstance(problems, Problems):
        listed, problems = problems, Problems()
        for problem in listed:
            problems.add(problem.id, list_turns(problem), problem.task_type, problem.verification_info)
    return {
        "problems": len(problems),
        "task_types": dict(sorted(problems.task_types.items())),
        "digest": problems.digest(),
    }


def write_problems(path: Path, problems: Iterable[Problem]) -> None:
    """JSON Lines that reads back as the same problems, compressed if the name ends in `.gz`."""
    content = b"".join(problem.model_dump_json().encode() + b"\n" for problem in problems)
    write_atomically(path, gzip.compress(content, 6, mtime=0) if path.suffix == ".gz" else content)


def list_files(source: Source) -> Iterable[tuple[str, Path]]:
    if source.path:
        return [(str(source.path), source.path)]
    from prime_common.environments.data.hub import download_split

    return download_split(source)
