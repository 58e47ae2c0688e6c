"""A trainee's state on disk: written in the background, whole or not at all, and readable by any number of ranks."""

import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import structlog
import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document, Hash, added_field
from prime_common.runtime.files import sync_folder, write_atomically
from prime_trainer.learning.checksums import (
    CHECKSUMS,
    Damaged,
    read_document,
    verify_archives,
    verify_checksums,
    write_checksums,
)
from prime_trainer.learning.ranks import Ranks
from prime_trainer.learning.trainee import Trainee

log = structlog.get_logger()

# One process is a normal way to run.
warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


class Position(Document):
    """`step` is also the position in the data, because a step's batch never changes."""

    format: Literal[1] = 1
    run_hash: Hash
    step: Count
    updates: Count
    has_checksums: bool | None = added_field()  # so that one which lost them does not pass for one of release 0.1.0
    cursor: str | None = added_field()  # of a stream, which a step alone does not locate


class Checkpoints:
    """Keeps the newest two. Opening it finds the newest that is whole, and changes nothing on disk.

    A save reads the live tensors, with no copy: call `wait` before anything changes them.
    A checkpoint counts only once `before_commit` has returned on the leader.
    """

    def __init__(
        self, folder: Path, run_hash: Hash, ranks: Ranks, before_commit: Callable[[], object] = lambda: None
    ) -> None:
        self._before_commit = before_commit
        self._folder = folder
        self._run_hash = run_hash
        self._ranks = ranks
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None
        self._position: Position | None = None
        self.damage: dict[int, str] = {}  # the fault of each checkpoint that was passed over, newest first
        steps = ranks.share(self._steps())
        while steps and self._position is None:
            step = steps.pop()
            try:
                self._position = self._verify(self._path(step))
            except Damaged as fault:
                self.damage[step] = str(fault)
        # Of the newest whole checkpoint and of the one before it. Step 0 is the base model.
        self.step = self._position.step if self._position else 0
        self.fallback_step = max(steps, default=0)

    def restore(self, trainee: Trainee) -> None:
        if (position := self._position) is None:
            return
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.filesystem import FileSystemReader
        from torch.distributed.checkpoint.state_dict_loader import load

        path = self._path(position.step)
        if position.run_hash != self._run_hash:
            raise PrimeError(f"{path} belongs to a run with other rules. Give each run its own [run] dir.")
        try:
            stored = FileSystemReader(path).read_metadata().state_dict_metadata  # a run may have begun without islands
            outer_state = {name: tensor for name, tensor in trainee.outer_state.items() if name in stored}
            load(trainee.tensors() | outer_state, checkpoint_id=path, process_group=self._ranks.checkpoint_group)
        except CheckpointException as error:
            raise PrimeError(f"Cannot read {path}: {_cause(error)}. Restore it from a backup.") from None
        trainee.set_position(position.step, position.updates)
        trainee.cursor = position.cursor
        log.info("resumed from a checkpoint", step=position.step)

    def save(self, trainee: Trainee) -> None:
        self.wait()
        if trainee.step <= self.step:
            return
        if self._ranks.leads:
            shutil.rmtree(self._folder / "draft", ignore_errors=True)
        self._ranks.meet()
        position = Position(
            run_hash=self._run_hash,
            step=trainee.step,
            updates=trainee.updates,
            has_checksums=True,
            cursor=trainee.cursor,
        )
        self._saving = self._writer.submit(self._write, trainee.tensors() | trainee.outer_state, position)

    def wait(self) -> None:
        """Raises what the save in progress raised."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _verify(self, path: Path) -> Position:
        has_checksums = verify_checksums(path, self._ranks)
        position = read_document(Position, path / "position.json", self._ranks)
        if self._path(position.step) != path:
            raise Damaged(f"position.json is that of step {position.step}")
        if not has_checksums:
            if position.has_checksums:
                raise Damaged(f"{CHECKSUMS} is missing")
            verify_archives(path, self._ranks)
        return position

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def _steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def _write(self, tensors: dict[str, Tensor], position: Position) -> None:
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.state_dict_saver import save

        if self._ranks.device.type == "cuda":
            torch.cuda.set_device(self._ranks.device)
        draft = self._folder / "draft"
        try:
            save(tensors, checkpoint_id=draft, process_group=self._ranks.checkpoint_group)
            if self._ranks.leads:
                write_atomically(draft / "position.json", position.encode())
            # The control group belongs to the main thread.
            write_checksums(draft, replace(self._ranks, control_group=self._ranks.checkpoint_group))
        except (CheckpointException, OSError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise PrimeError(
                f"Cannot write a checkpoint in {self._folder}: {_cause(error)}. Free some disk space and start again."
            ) from None
        if self._ranks.leads:
            self._before_commit()
            if self._path(position.step).exists():  # a damaged one, whose step has been repeated
                shutil.rmtree(self._path(position.step))
            draft.rename(self._path(position.step))
            sync_folder(self._folder)
            for step in set(self._steps()) - {self.step, position.step}:
                shutil.rmtree(self._path(step))
            log.info("saved a checkpoint", step=position.step)
        self.fallback_step, self.step = self.step, position.step


def _cause(error: BaseException) -> str:
    """The first rank's own error, without the tracebacks that torch wraps around it."""
    failures = getattr(error, "failures", {})
    return repr(next(iter(failures.values()))[0] if failures else error)[:300]
