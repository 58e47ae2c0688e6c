"""What `prime-validator calibrate` writes."""

from typing import Annotated, Literal

from pydantic import Field

from prime_common.protocol.base import Count, Document, Hash, added_field
from prime_common.protocol.limits import BiasLimit, FraudLimits, RejectLimits
from prime_common.protocol.relative import RelativeLimits


class Calibration(Document):
    """Fixed limits for one model and task, and what the honest runs behind them covered."""

    format: Literal[1] = 1
    model_hash: Hash
    engines: tuple[str, ...]
    device_classes: tuple[str, ...]
    dtypes: tuple[str, ...]
    replay_dtype: Literal["float32", "bfloat16"] = "float32"  # the least precise that a validator may use
    temperature: Annotated[float, Field(gt=0)]
    max_prompt_tokens: Count
    max_tokens: Count
    groups: Count
    tokens: Count
    reject: RejectLimits
    fraud: FraudLimits
    bias: BiasLimit
    relative: RelativeLimits | None = added_field()  # a run takes these in place of the fixed limits
