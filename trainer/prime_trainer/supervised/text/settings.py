"""The `[pretrain]` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prime_common.environments.data.source import Encoding
from prime_common.errors import PrimeError
from prime_common.runtime.config import Settings, load_section, read_toml

_MAX_SOURCES = 32  # each adds about 25 bytes to the cursor
_MAX_BATCH_TOKENS = 2**26  # the leader holds a whole batch

TextFormat = Literal["text", "paragraphs", "lines", "json", "parquet", "fasta", "fastq"]
_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)


class TextSource(Settings):
    """Files, or a dataset on the Hugging Face Hub."""

    path: Annotated[str, Field(min_length=1)] | None = None  # a file, a folder or a glob, from the config's folder
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    weight: Annotated[float, Field(ge=1e-9, le=1e18)] = 1
    column: Annotated[tuple[str, ...], _Listed, Field(min_length=1)] = ("text",)  # several are joined by line breaks
    format: TextFormat | None = None
    encoding: Encoding | None = None
    skip_damaged: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if (self.path is None) == (self.dataset is None):
            raise ValueError("give either `path` or `dataset`")
        if self.path and self.model_fields_set & {"subset", "split", "revision"}:
            raise ValueError("`subset`, `split` and `revision` belong to a `dataset`, not to a `path`")
        return self

    @property
    def name(self) -> str:
        return str(self.path or self.dataset)


class PretrainSettings(Settings):
    sources: Annotated[tuple[TextSource, ...], _Listed, Field(min_length=1, max_length=_MAX_SOURCES)]
    held_out: Annotated[tuple[TextSource, ...], _Listed, Field(max_length=_MAX_SOURCES)] = ()
    held_out_sequences: Annotated[int, Field(ge=0, le=2**16)] = 64
    sequence_tokens: Annotated[int, Field(ge=2, le=2**20)] = 1024
    batch_size: Annotated[int, Field(ge=1, le=2**16)] = 32  # sequences a step, over all islands
    tokenizer: Annotated[str, Field(min_length=1)] | None = None  # of a model that starts from random weights
    end_of_text: str | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for name in ("batch_size", "held_out_sequences"):
            if getattr(self, name) * self.sequence_tokens > _MAX_BATCH_TOKENS:
                raise ValueError(f"`{name}` times `sequence_tokens` must be at most {_MAX_BATCH_TOKENS:,}")
        return self


def read_pretrain(config: Path) -> PretrainSettings:
    if "pretrain" not in read_toml(config):
        raise PrimeError(f'{config} has no [pretrain] section. Add one, with sources = ["text.jsonl"] at least.')
    return load_section(config, "pretrain", PretrainSettings)
