"""Settings from flags, then PRIME_* variables, then a TOML file."""

import json
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo

from prime_common.errors import PrimeError
from prime_common.protocol.base import describe

_SECTIONS = ("run", "data", "trainer", "sft", "pretrain", "islands", "orchestrator", "pool", "worker")
_IGNORED_SECTIONS = ("validator", "devnet")  # nothing reads these, but files of release 0.1.0 may have them
_MAX_FILE_BYTES = 2**20
# tomllib takes time and memory that grow with the square of a dotted key's length.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# The common ones of each region. With rarer encodings on offer, English text with a symbol is often taken for one.
_CODE_PAGES = (
    *(f"cp125{digit}" for digit in range(8)),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs", "iso8859-2", "iso8859-7"),
)


class Settings(BaseModel):
    """One section of a TOML file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=Settings)


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return (folder / path.expanduser()).resolve()


# A relative path counts from the file that names it.
ConfigPath = Annotated[Path, AfterValidator(_beside_config)]


def detect_encoding(sample: bytes, code_pages: Sequence[str] = _CODE_PAGES) -> str:
    """chardet names no encoding for text with many control characters. Strict UTF-8 reads that, and refuses binary."""
    import chardet

    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=[*_UNICODE, *code_pages], compat_names=False
    )
    return found["encoding"] or "utf-8"


def decode_text(data: bytes, code_pages: Sequence[str] = _CODE_PAGES, errors: str = "strict") -> str:
    """Text as editors and PowerShell save it. Raises UnicodeDecodeError for binary data."""
    encoding = detect_encoding(data, code_pages)
    text = data.decode(encoding, errors)
    if not encoding.startswith(("utf", "ascii")):
        import structlog

        structlog.get_logger().warning(f"a file is not UTF-8, and is read as {encoding}")
    return text


def read_toml(path: Path) -> dict[str, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise PrimeError(f"{path} is over 1 MiB, which is too large for a settings file. Check the path.")
        text = decode_text(data)
        if _LONG_KEY.search(text):
            raise PrimeError(f"{path} is nested too deeply: a key has over 100 parts.")
        content = tomllib.loads(text)
    except OSError as error:
        raise PrimeError(f"Cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise PrimeError(f"{path} is nested too deeply. Check its brackets.") from None
    except ValueError as error:
        raise PrimeError(f"{path} is not valid TOML: {error}.") from None
    for name, section in content.items():
        if name not in _SECTIONS + _IGNORED_SECTIONS or not isinstance(section, dict):
            raise PrimeError(f"{path}: {name!r} is not a section. Put settings under [{'], ['.join(_SECTIONS)}].")
    return content


def load_section(path: Path | None, name: str, model: type[SettingsT], **flags: Any) -> SettingsT:
    """Reads `[name]`. PRIME_<NAME>_<FIELD> overrides the file, and a flag that is not None overrides both."""
    values = read_toml(path).get(name, {}) if path else {}
    for field in model.model_fields:
        if (text := os.environ.get(f"PRIME_{name}_{field}".upper())) is not None:
            values[field] = _parse_variable(text)
    values |= {field: value for field, value in flags.items() if value is not None}
    return check_section({name: values}, name, model, path)


def check_section(
    sections: dict[str, dict[str, Any]], name: str, model: type[SettingsT], path: Path | None
) -> SettingsT:
    """`path` is the file that the values came from."""
    try:
        return model.model_validate(
            sections.get(name, {}), context={"folder": path.resolve().parent if path else Path.cwd()}
        )
    except ValidationError as error:
        raise PrimeError(f"Bad setting in [{name}]{f' of {path}' if path else ''}: {describe(error)}.") from None


def _parse_variable(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith(("[", "{")) else text
    except (ValueError, RecursionError):
        return text
