"""A plan as JSON, and as a table."""

from collections.abc import Iterator
from typing import Any

from prime_common.policy.hardware.sizes import GIB
from prime_contracts.units import format_tokens
from prime_trainer.planning.advice import advise, length_warnings
from prime_trainer.planning.memory import longest_row
from prime_trainer.planning.needs import USABLE_SHARE, RunPlan
from prime_trainer.planning.next_token import NextTokenPlan

_DEVICES = {"cpu": "RAM", "cuda": "GPU memory"}
_NO_NODE = (None, None)


def plan_fields(plan: RunPlan) -> dict[str, Any]:
    pool = not isinstance(plan, NextTokenPlan)
    (worker, worker_gpus), (validator, validator_gpus) = (plan.worker(), plan.validator()) if pool else [_NO_NODE] * 2
    sizes = {"trainer_gib_per_rank": plan.trainer_bytes, "worker_gib": worker, "validator_gib": validator}
    sizes |= {"disk_gib": plan.disk_bytes, "local_gib": plan.local_bytes if pool else None}
    sizes |= {"gib_per_rank": plan.device_bytes, "island_ram_gib": plan.island_host_bytes if plan.islands else None}
    return {
        "fits": plan.fits,
        **{name: None if size is None else round(size / GIB, 3) for name, size in sizes.items()},
        "escrow": str(plan.escrow),
        "parameters": plan.shape.parameters,
        "active_parameters": plan.shape.active_parameters,
        "ranks": plan.ranks,
        "device": plan.device_class,
        "worker_gpus": worker_gpus,
        "validator_gpus": validator_gpus,
        "advice": [] if plan.fits else list(advise(plan)),
        "warnings": _warnings(plan),
    }


def plan_lines(plan: RunPlan, free_disk_bytes: int) -> Iterator[str]:
    run, step, memory = plan.whole, plan.step, _DEVICES[plan.device_class]
    active = f" ({plan.shape.active_parameters:,} for a token)" if plan.shape.experts.layers else ""
    yield f"{run.model}: {plan.shape.parameters:,} parameters{active}, {_describe_work(plan)}"
    yield _row("Trainer", plan.trainer_bytes, f"of {memory} on {_count(plan.ranks, 'rank', 'each of ')}")
    row = f"{(step.kept + step.working) / GIB:,.1f} for a row of {longest_row(run, plan.settings):,} tokens"
    yield _row("  a step", step.total, f"with {step.state / GIB:,.1f} for weights, gradients and AdamW, and {row}")
    if not isinstance(plan, NextTokenPlan):
        yield from _sampling_lines(plan)
    if plan.islands:
        yield _row("Island", plan.island_host_bytes, "more of RAM, on the host of each island's first rank")
        yield _row(
            "  sending", plan.shape.parameters, "in each outer step with 2 islands, and 2(N-1)/N times that with N"
        )
    yield _row("Disk", plan.disk_bytes, f"at most; {run.dir} has {free_disk_bytes / GIB:,.0f} GiB free")
    if not isinstance(plan, NextTokenPlan):
        yield f"{'Escrow':<12}{format_tokens(plan.escrow):>12} SWARM for {plan.tokens:,} tokens"
        yield f"{'':<25}Shorter replies cost less. Groups that are not trained on are paid too."
    limit = f"{USABLE_SHARE:.0%} of {plan.device_bytes / GIB:.1f} GiB"
    if plan.fits:
        yield f"The trainer fits in {limit}."
    else:
        yield f"The trainer does not fit in {limit}. Any one of these is enough:"
        yield from (f"  {line}" for line in advise(plan))
    yield from (f"Warning: {warning}" for warning in _warnings(plan))


def _warnings(plan: RunPlan) -> list[str]:
    return length_warnings(plan.shape.positions, plan.whole.max_prompt_tokens + plan.whole.max_tokens)


def _describe_work(plan: RunPlan) -> str:
    if isinstance(plan, NextTokenPlan):
        return f"batches of {plan.batch_size:,} x {plan.sequence_tokens:,} tokens, {plan.tokens:,} in all"
    run, turns = plan.whole, f" in {_count(plan.episodes.max_turns, 'turn')}" if plan.episodes else ""
    return f"groups of {run.group_size} x {run.max_prompt_tokens:,} + {run.max_tokens:,} tokens{turns}"


def _sampling_lines(plan: RunPlan) -> Iterator[str]:
    yield _row("  starting" if plan.settings.eval_apart else "  evaluating", plan.evaluation_bytes, "")
    if plan.ranks == 1 and plan.fits:
        yield _row("Local run", plan.local_bytes, f"of {_DEVICES[plan.device_class]}, for `prime-trainer local`")
    for role, (size, gpus) in {"Worker": plan.worker(), "Validator": plan.validator()}.items():
        cards = f", on {_count(gpus, 'such GPU')}" if gpus else ""
        yield _row(role, size, f"of {_DEVICES[plan.node_class]} for one group{cards}")


def _row(name: str, size: int, remark: str) -> str:
    return f"{name:<12}{size / GIB:>12,.1f} GiB {remark}".rstrip()


def _count(number: int, noun: str, before_many: str = "") -> str:
    return f"one {noun}" if number == 1 else f"{before_many}{number} {noun}s"
