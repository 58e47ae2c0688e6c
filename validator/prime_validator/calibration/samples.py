"""Which honest groups to generate, and what is kept of their replays: what limits are fitted to."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Literal

from pydantic import PositiveFloat

from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document, Hash, added_field
from prime_common.protocol.group import Sampling
from prime_common.protocol.limits import Statistics
from prime_common.protocol.relative import Rounding

MIN_GROUPS = 12  # for each platform


class Setup(Document):
    """How a worker generates."""

    engine: str
    device_class: str
    dtype: str
    attention: str


class Sample(Document):
    setup: Setup
    replay_dtype: Literal["float32", "bfloat16"]
    longest_completion: Count
    statistics: Statistics
    rounding: Rounding | None = added_field()


class Samples(Document):
    """One machine's measurements."""

    format: Literal[1] = 1
    model_hash: Hash
    temperature: PositiveFloat
    samples: tuple[Sample, ...]


def plan_groups(
    prompts: Sequence[tuple[int, ...]],
    template: Sampling,
    groups: int,
    max_prompt_tokens: int | None,
    seed: int,
    max_prefix_tokens: int = 0,
) -> list[Sampling]:
    """Varies the template's prompt, seed and length. The first group has the longest prompt and completions.

    Half of the others are cut short: training often leads to replies of a few tokens, whose proofs are the noisiest.
    For a run with episodes, every fifth is a late turn: one row or two, and up to `max_prefix_tokens` before each.
    """
    generator = random.Random(seed)
    prompts = generator.sample(prompts, len(prompts))
    longest = max_prompt_tokens or 2 * max(map(len, prompts)) + 32
    prompts = [prompt for prompt in prompts if len(prompt) <= longest]
    if not prompts:
        raise PrimeError(f"No prompt fits in {longest} tokens. Raise --max-prompt-tokens.")
    earlier_turns = islice(cycle(token for prompt in prompts for token in prompt), longest - len(prompts[0]))
    changes: list[dict[str, object]] = [{"prompt_tokens": (*earlier_turns, *prompts[0]), "stop_tokens": ()}]
    full = template.max_tokens
    lengths = cycle((full, min(2, full), full, min(4, full), full, max(1, full // 4)))
    changes += [
        {"prompt_tokens": prompt, "max_tokens": next(lengths)} for prompt in islice(cycle(prompts), 1, max(1, groups))
    ]
    filler = [token for prompt in prompts for token in prompt]
    for number, change in enumerate(changes[1::5] if max_prefix_tokens else ()):
        rows, length = 1 + number % 2, -(-max_prefix_tokens // (1 + number // 2 % 2))
        starts = [generator.randrange(len(filler)) for _ in range(rows)]
        prefixes = tuple(tuple(islice(cycle(filler), start, start + length)) for start in starts)
        change |= {"group_size": rows, "prefixes": prefixes, "max_tokens": min(full, (2, 4, full)[number % 3])}
    return [template.model_copy(update=change | {"seed": "0x" + generator.randbytes(32).hex()}) for change in changes]
