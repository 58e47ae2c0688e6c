"""Measures an engine's honest work on this machine. It saves each group, so an interrupted run goes on."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle
from pathlib import Path

import structlog
import torch

from prime_common.engines import Engine, choose_engine
from prime_common.engines.engine import Precision
from prime_common.policy import Policy, choose_devices
from prime_common.policy.verifying.control import measure_rounding
from prime_common.policy.verifying.replaying import replay_group
from prime_common.protocol.base import Document
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.judging import summarise
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import content_hash
from prime_common.stop_tokens import settle_stop_tokens
from prime_validator.calibration.samples import Sample, Samples, Setup, plan_groups

log = structlog.get_logger()

DEFAULT_GROUPS = 48
_FLOAT32_EVERY = 12  # bf16 is the noisiest, so it gets most groups


class Rollout(Document):
    setup: Setup
    completions: tuple[Completion, ...]


def collect_samples(
    model_folder: Path,
    prompts: Sequence[tuple[int, ...]],
    *,
    temperature: float,
    group_size: int,
    max_tokens: int,
    max_prompt_tokens: int | None = None,
    max_prefix_tokens: int = 0,
    groups: int = DEFAULT_GROUPS,
    seed: int = 0,
    engine: str = "torch",
    gpus: Sequence[int] | None = None,
    progress: Path | None = None,
    open_engine: Callable[..., Engine] = choose_engine,
) -> Samples:
    """`model_folder` is policy version 0, as `prime-trainer prepare` writes it. `progress` is a folder to save in."""
    model_hash, devices = content_hash(model_folder), choose_devices(gpus)
    template = Sampling(
        prompt_tokens=(0,),
        group_size=group_size,
        temperature=temperature,
        max_tokens=max_tokens,
        stop_tokens=settle_stop_tokens(model_folder),
        seed=model_hash,
    )
    samplings = plan_groups(prompts, template, groups, max_prompt_tokens, seed, max_prefix_tokens)
    longest = len(samplings[0].prompt_tokens) + max_prefix_tokens + max_tokens
    with tempfile.TemporaryDirectory() as scratch:
        # A group's name holds all that decides it, so other settings never take it for theirs.
        run = f"{model_hash} {engine} {devices} ".encode()
        todo = {(progress or Path(scratch)) / hash_bytes(run + each.encode()): each for each in samplings}
        exact = list(todo)[_FLOAT32_EVERY - 1 :: _FLOAT32_EVERY] if engine == "torch" else []
        shares: dict[Precision, list[Path]] = {
            "bfloat16": [path for path in todo if path not in exact],
            "float32": exact,
        }
        for precision, paths in shares.items():
            if missing := {path: todo[path] for path in paths if not path.exists()}:
                with closing(open_engine(engine, gpus, max_sequence_tokens=longest, precision=precision)) as worker:
                    worker.load(model_folder)
                    _roll_out(worker, precision, missing)
        # Only now, since an engine may take all of a GPU's memory.
        policy = Policy(model_folder, devices, torch.float32)
        samples = tuple(_measure(policy, sampling, path) for path, sampling in todo.items())
    return Samples(model_hash=model_hash, temperature=temperature, samples=samples)


def _roll_out(worker: Engine, precision: Precision, todo: dict[Path, Sampling]) -> None:
    """Generates in batches of several shapes, since a kernel's rounding depends on the shape."""
    setup = Setup(engine=worker.name, device_class=worker.device_class, dtype=precision, attention="default")
    paths, sizes = list(todo), cycle((1, 4, 2))
    while batch := paths[: next(sizes)]:
        for path, group in zip(batch, worker.generate([todo[path] for path in batch]), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, Rollout(setup=setup, completions=tuple(group)).encode())
        del paths[: len(batch)]
        log.info("generated", groups_left=len(paths), precision=precision)


def _measure(policy: Policy, sampling: Sampling, path: Path) -> Sample:
    if (saved := path.with_suffix(".sample")).exists():
        return Sample.decode(saved.read_bytes(), str(saved))
    rollout = Rollout.decode(path.read_bytes(), str(path))
    group = replay_group(policy, sampling, dict(enumerate(rollout.completions)), keep_states=True)
    sample = Sample(
        setup=rollout.setup,
        replay_dtype="float32",
        longest_completion=max(len(completion.tokens) for completion in rollout.completions),
        statistics=summarise(max(map(len, sampling.contexts())), group.replays, group.route_gaps),
        rounding=measure_rounding(policy, group),
    )
    write_atomically(saved, sample.encode())
    return sample
