"""What a run without a pool keeps in `[run] dir`, and how it makes way for the next run there."""

import json
from itertools import count
from pathlib import Path
from typing import Literal

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document, Hash
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import content_hash
from prime_trainer.base_model import replace_base_model
from prime_trainer.job import Job
from prime_trainer.run_kinds import LOCAL_STATE, RunKind, refuse_other_kinds

log = structlog.get_logger()

# The state goes last, so that a move which was interrupted is finished by the next start.
_OUTPUTS = (
    *("final-model", "metrics.jsonl", "reward.svg", "rollouts", "tensorboard", "wandb"),
    *("trainer/checkpoints", "trainer/evaluations", "trainer/staging", LOCAL_STATE),
)
_RUN_SETTINGS = {"model", "groups_per_step", "group_size", "temperature", "max_prompt_tokens", "max_tokens"}
# These may change in mid-run, since they decide only how it is computed or watched.
_FREE_SETTINGS = {
    *("device", "row_tokens", "loss_chunk_tokens", "gradient_checkpointing", "checkpoint_every"),
    *("keep_rollouts", "wandb_project", "eval_every", "eval_batch_rows", "origin_host", "origin_port"),
    *("eval_apart", "eval_engine", "eval_gpus"),
}


class LocalRun(Document):
    format: Literal[1] = 1
    run_hash: Hash  # of all that decides what is learned, except the number of steps
    version: Count = 0  # of the final model
    draws: tuple[Count, ...] = ()  # how many problems had been drawn by the end of each step


class LocalFolder:
    """The same settings, data and rewards resume the run. Any change starts a new one. The caller owns the folder."""

    def __init__(self, job: Job) -> None:
        run = job.run
        refuse_other_kinds(run, RunKind.LOCAL)
        _refuse_own_output(run)
        self._path = run.dir / LOCAL_STATE
        self.state = LocalRun(run_hash=_name_run(job))
        if self._path.exists():
            stored = LocalRun.decode(self._path.read_bytes(), str(self._path))
            if stored.run_hash == self.state.run_hash:
                self.state = stored if (run.dir / "final-model").is_dir() else stored.model_copy(update={"version": 0})
                return
            set_local_run_aside(job)
        if taken := [name for name in _OUTPUTS if (run.dir / name).exists()]:
            raise PrimeError(f"{run.dir / taken[0]} is not from this run. Choose another [run] dir.")
        self._save()

    def draws_before(self, step: int) -> int:
        return self.state.draws[step - 2] if step > 1 else 0

    def note_draws(self, step: int, draws: int) -> None:
        """Later steps keep their counts, since a damaged checkpoint of one may yet be restored."""
        self._save(draws=(*self.state.draws[: step - 1], draws, *self.state.draws[step:]))

    def note_version(self, version: int) -> None:
        self._save(version=version)

    def _save(self, **changes: object) -> None:
        self.state = self.state.model_copy(update=changes)
        write_atomically(self._path, self.state.encode())


def set_local_run_aside(job: Job) -> None:
    """If the folder holds a local run, moves its outputs to a folder of their own and fetches the base model anew."""
    if (job.run.dir / LOCAL_STATE).exists():
        _refuse_own_output(job.run)
        replace_base_model(job, lambda: _move_outputs(job.run))


def _refuse_own_output(run: RunSettings) -> None:
    model = Path(run.model).expanduser().resolve()
    if any(model.is_relative_to(run.dir / name) for name in (*_OUTPUTS, run.base_model_path.name)):
        raise PrimeError(f"[run] model is {model}, which this run would replace. Copy it, or choose another [run] dir.")


def _move_outputs(run: RunSettings) -> None:
    folders = (run.dir / "earlier" / str(number) for number in count(1))
    target = next(folder for folder in folders if not (folder / LOCAL_STATE).exists())
    (target / "trainer").mkdir(parents=True, exist_ok=True)
    for name in _OUTPUTS:
        if (run.dir / name).exists():
            (run.dir / name).rename(target / name)
    log.warning("this is a new run, so the outputs of the last local one were moved", folder=str(target))


def _name_run(job: Job) -> Hash:
    model = Path(job.run.model).expanduser()
    content: list[object] = [
        content_hash(model) if model.is_dir() else None,
        job.run.model_dump(mode="json", include={*_RUN_SETTINGS, "length_penalty"}),
        job.settings.model_dump(mode="json", exclude=_FREE_SETTINGS, exclude_defaults=True),
        job.dataset.digest,
        job.grading and job.grading.model_dump(exclude={"verifiers"}),  # the digest has their code and arguments
    ]
    if job.data.has_episodes:
        content += [job.tools and job.tools.hash(), job.data.episodes.model_dump(exclude={"replayed"})]
    return hash_bytes(json.dumps(content, sort_keys=True).encode())
