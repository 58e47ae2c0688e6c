"""One entry of `[data] sources`."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, PositiveFloat, Tag, model_validator

from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.runtime.config import ConfigPath, Settings

Role = Literal[
    "prompt",
    "context",
    "choices",
    "answer",
    "system",
    "tools",
    "id",
    "task_type",
    "verification_info",
    "tests",
    "test_setup",
    "entry_point",
]
AnswerIs = Literal["label", "index_from_0", "index_from_1", "text"]
_Value = bool | int | float | str


def _check_encoding(name: str) -> str:
    try:
        "".encode(name or "utf-8")  # also refuses codecs that are not for text, such as zlib
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError("not an encoding; try cp1251, gbk or shift_jis") from None


Encoding = Annotated[str, AfterValidator(_check_encoding)]


class Bounds(Settings):
    """The numbers from `min` to `max`, both included."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


def _tell_condition(value: Any) -> str:
    return "range" if isinstance(value, dict | Bounds) else "list" if isinstance(value, list | tuple) else "value"


# With a discriminator, a mistake gets one message, and not one for each form.
_Condition = Annotated[
    Annotated[Bounds, Tag("range")] | Annotated[tuple[_Value, ...], Tag("list")] | Annotated[_Value, Tag("value")],
    Discriminator(_tell_condition),
]


class Source(Settings):
    """A file of problems, a dataset on the Hugging Face Hub, or an environment of the verifiers library."""

    path: ConfigPath | None = None
    dataset: str | None = None
    verifiers: VerifiersSettings | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    weight: PositiveFloat = 1
    columns: dict[Role, str | tuple[str, ...]] = Field(default_factory=dict)
    where: dict[str, _Condition] = Field(default_factory=dict)
    answer_is: AnswerIs | None = None  # what an answer beside choices stands for
    check_answers: bool = True
    encoding: Encoding | None = None
    decimal_mark: Literal[".", ","] | None = None
    skip_bad_rows: bool = False  # for data that is not yours to fix; the rows are counted in the log

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Source) else {"path": value}

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if self.verifiers:
            if self.model_dump(exclude_defaults=True).keys() - {"verifiers", "weight"}:
                raise ValueError("`verifiers` goes with no other setting but `weight`")
        elif (self.path is None) == (self.dataset is None):
            raise ValueError("give either `path` or `dataset`")
        if self.path and (self.subset or self.revision or self.split != "train"):
            raise ValueError("`subset`, `split` and `revision` belong to a `dataset`, not to a `path`")
        return self

    @property
    def name(self) -> str:
        return self.verifiers.name if self.verifiers else str(self.path or self.dataset)
