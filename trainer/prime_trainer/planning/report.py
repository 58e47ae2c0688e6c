"""A plan as JSON, and as a table."""

from collections.abc import Iterator
from typing import Any

from prime_common.policy.sizes import GIB
from prime_contracts.units import format_tokens
from prime_trainer.planning.advice import advise
from prime_trainer.planning.memory import longest_row
from prime_trainer.planning.needs import USABLE_SHARE, RunPlan

_DEVICES = {"cpu": "RAM", "cuda": "GPU memory"}


def plan_fields(plan: RunPlan) -> dict[str, Any]:
    (worker, worker_gpus), (validator, validator_gpus) = plan.worker(), plan.validator()
    sizes = {"trainer_gib_per_rank": plan.trainer_bytes, "worker_gib": worker, "validator_gib": validator}
    sizes |= {"disk_gib": plan.disk_bytes, "local_gib": plan.local_bytes, "gib_per_rank": plan.device_bytes}
    return {
        "fits": plan.fits,
        **{name: round(size / GIB, 3) for name, size in sizes.items()},
        "escrow": str(plan.escrow),
        "parameters": plan.shape.parameters,
        "active_parameters": plan.shape.active_parameters,
        "ranks": plan.ranks,
        "device": plan.device_class,
        "worker_gpus": worker_gpus,
        "validator_gpus": validator_gpus,
        "advice": [] if plan.fits else list(advise(plan)),
    }


def plan_lines(plan: RunPlan, free_disk_bytes: int) -> Iterator[str]:
    run, step, memory = plan.whole, plan.step, _DEVICES[plan.device_class]
    turns = f" in {_count(plan.episodes.max_turns, 'turn')}" if plan.episodes else ""
    active = f" ({plan.shape.active_parameters:,} for a token)" if plan.shape.experts.layers else ""
    yield (
        f"{run.model}: {plan.shape.parameters:,} parameters{active}, "
        f"groups of {run.group_size} x {run.max_prompt_tokens:,} + {run.max_tokens:,} tokens{turns}"
    )
    yield _row("Trainer", plan.trainer_bytes, f"of {memory} on {_count(plan.ranks, 'rank', 'each of ')}")
    row = f"{(step.kept + step.working) / GIB:,.1f} for a row of {longest_row(run, plan.settings):,} tokens"
    yield _row("  a step", step.total, f"with {step.state / GIB:,.1f} for weights, gradients and AdamW, and {row}")
    yield _row("  starting" if plan.settings.eval_apart else "  evaluating", plan.evaluation_bytes, "")
    if plan.ranks == 1 and plan.fits:
        yield _row("Local run", plan.local_bytes, f"of {memory}, for `prime-trainer local`")
    for role, (size, gpus) in {"Worker": plan.worker(), "Validator": plan.validator()}.items():
        cards = f", on {_count(gpus, 'such GPU')}" if gpus else ""
        yield _row(role, size, f"of {_DEVICES[plan.node_class]} for one group{cards}")
    yield _row("Disk", plan.disk_bytes, f"at most; {run.dir} has {free_disk_bytes / GIB:,.0f} GiB free")
    yield f"{'Escrow':<12}{format_tokens(plan.escrow):>12} SWARM for {plan.tokens:,} tokens"
    yield f"{'':<25}Shorter replies cost less. Groups that are not trained on are paid too."
    limit = f"{USABLE_SHARE:.0%} of {plan.device_bytes / GIB:.1f} GiB"
    if plan.fits:
        yield f"The trainer fits in {limit}."
    else:
        yield f"The trainer does not fit in {limit}. Any one of these is enough:"
        yield from (f"  {line}" for line in advise(plan))


def _row(name: str, size: int, remark: str) -> str:
    return f"{name:<12}{size / GIB:>12,.1f} GiB {remark}".rstrip()


def _count(number: int, noun: str, before_many: str = "") -> str:
    return f"one {noun}" if number == 1 else f"{before_many}{number} {noun}s"
