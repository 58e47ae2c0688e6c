"""What to change when the trainer does not fit its devices, or a sequence its model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from prime_common.policy.hardware.sizes import GIB
from prime_trainer.planning.needs import USABLE_SHARE, RunPlan

_HOST_GPUS = 8
_MAX_RANKS = 1024
_LEAST_CHUNK_TOKENS = 256


def length_warnings(positions: int | None, tokens: int) -> list[str]:
    if not positions or tokens <= positions:
        return []
    return [
        f"The model is made for {positions:,} tokens, and a sequence of this run may have {tokens:,}. "
        "Expect nonsense past that, or lower the run's limits on tokens."
    ]


def advise(plan: RunPlan) -> Iterator[str]:
    """Each piece of advice is a plan that was tried and fits."""
    run, settings = plan.whole, plan.settings
    if plan.device_class == "cuda":  # a CPU's ranks share one memory
        counts = [*range(2, _HOST_GPUS), *range(_HOST_GPUS, _MAX_RANKS + 1, _HOST_GPUS)]
        if count := next((n for n in counts if n > plan.ranks and replace(plan, ranks=n).fits), None):
            yield f"Train on {count} GPUs (--ranks {count})."
    sample = run.max_prompt_tokens + run.max_tokens
    # Each is added to those before it, from the harmless to the one that changes what is learned.
    choices: dict[str, Iterable[Any]] = {
        "gradient_checkpointing": [True],
        "row_tokens": [*_halves(settings.row_tokens, sample), min(sample, settings.row_tokens)],
        "loss_chunk_tokens": _halves(settings.loss_chunk_tokens, _LEAST_CHUNK_TOKENS - 1),
        "eval_every": [0],
        "kl_coefficient": [0],
    }
    changes: dict[str, Any] = {}
    for name, values in choices.items():
        for value in values:
            if _saves(_with(plan, changes), {name: value}):
                changes[name] = value
            if _with(plan, changes).fits:
                yield f"Set [trainer] {_spell(changes)}."
                break
        if _with(plan, changes).fits:
            break
    else:
        setting, length, floor = plan.length_setting
        for tokens in _halves(length, floor):
            shorter = plan.shortened(tokens)
            rows = {"row_tokens": shorter.whole.max_prompt_tokens + shorter.whole.max_tokens}
            if _with(shorter, rows).fits:
                yield f"Set {setting} = {tokens} and [trainer] {_spell(rows)}."
                break
    yield f"Give each rank {-(-plan.trainer_bytes / USABLE_SHARE // GIB):.0f} GiB, or choose a smaller model."


def _with(plan: RunPlan, changes: dict[str, Any]) -> RunPlan:
    return replace(plan, settings=plan.settings.model_copy(update=changes))


def _saves(plan: RunPlan, changes: dict[str, Any]) -> bool:
    """Whether it shrinks a stage that is too large."""
    changed = _with(plan, changes)
    stages = (plan.step.total, changed.step.total), (plan.evaluation_bytes, changed.evaluation_bytes)
    return any(before > max(after, plan.usable_bytes) for before, after in stages)


def _halves(value: int, floor: int) -> Iterable[int]:
    while (value := value // 2) > floor:
        yield value


def _spell(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {str(value).lower()}" for name, value in changes.items())
