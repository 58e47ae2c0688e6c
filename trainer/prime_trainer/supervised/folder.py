"""Keeps one `sft` or `pretrain` run to a `[run] dir`. The caller owns the folder."""

import shutil
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_trainer.run_kinds import ELSEWHERE, SUPERVISED_MARK, RunKind, refuse_other_kinds

_RECORDS = ("metrics.jsonl", "loss.svg", "tensorboard", "wandb")
_RESULTS = ("final-model", "trainer/checkpoints/step-*")
_MODELS = ("base-model", "trainer/staging")


def claim_folder(run: RunSettings) -> None:
    """Until a run has saved something, each start makes its base model anew, so any setting may still change."""
    refuse_other_kinds(run, RunKind.SUPERVISED)
    model = Path(run.model).expanduser().resolve()
    if any(model.is_relative_to(run.dir / name) for name in ("final-model", *_MODELS)):
        raise PrimeError(f"[run] model is {model}, which this run would replace. {ELSEWHERE}")
    if not (run.dir / SUPERVISED_MARK).exists():
        if taken := _find(run, *_RECORDS, *_RESULTS, *_MODELS):
            raise PrimeError(f"{taken[0]} is not from this run. {ELSEWHERE}")
        write_atomically(run.dir / SUPERVISED_MARK, b"")
    elif not _find(run, *_RESULTS):
        _delete(run, *_MODELS)


def settle_run(run: RunSettings, run_hash: str) -> None:
    if (run.dir / SUPERVISED_MARK).read_bytes() == run_hash.encode():
        return
    if _find(run, *_RESULTS):
        raise PrimeError(
            f"The run in {run.dir} began with other data, another order of it, another seed or another model. "
            f"To go on with it, undo the change to [run], [sft], [pretrain] or their files. To start anew: {ELSEWHERE}"
        )
    _delete(run, *_RECORDS)
    write_atomically(run.dir / SUPERVISED_MARK, run_hash.encode())


def _find(run: RunSettings, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in run.dir.glob(pattern)]


def _delete(run: RunSettings, *names: str) -> None:
    for path in _find(run, *names):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
