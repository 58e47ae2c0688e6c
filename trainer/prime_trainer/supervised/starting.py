"""Connects `sft` and `pretrain` to their ranks, their folder, their data and the other islands."""

import json
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import structlog

from prime_common.errors import Cancelled, FatalError
from prime_common.protocol.signing import hash_bytes
from prime_common.runtime.files import own_folder
from prime_common.runtime.metrics import serve_metrics
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import content_hash
from prime_trainer.base_model import ensure_base_model
from prime_trainer.islands.settings import IslandSettings
from prime_trainer.islands.team import open_team
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.learning.imitator import Imitator
from prime_trainer.learning.ranks import Ranks, join_ranks
from prime_trainer.records.metrics import HELD_OUT_LOSS, LOSS_PLOT, MetricsLog
from prime_trainer.records.wandb_log import open_wandb
from prime_trainer.settings import TrainerSettings
from prime_trainer.supervised.batches import Batches
from prime_trainer.supervised.folder import claim_folder, settle_run
from prime_trainer.supervised.loop import NextTokenLoop
from prime_trainer.supervised.settings import Objective

log = structlog.get_logger()


@dataclass(frozen=True)
class NextTokenJob:
    objective: Objective
    run: RunSettings
    settings: TrainerSettings
    islands: IslandSettings | None
    write_base_model: Callable[[], object]
    open_batches: Callable[[], Batches]  # needs the base model


def train_next_token(job: NextTokenJob, metrics_port: int | None, stop: threading.Event) -> dict[str, Any] | None:
    """The leader's summary, or None on another rank. After a stop, every rank raises Cancelled."""
    run, settings = job.run, job.settings
    with join_ranks(settings.device) as ranks, ExitStack() as stack:

        def check_stop() -> None:
            if any(ranks.gather(stop.is_set())):
                raise Cancelled

        batches, run_hash, metrics = ranks.lead(lambda: _open(job, stack, metrics_port)) or (None, "", None)
        run_hash = ranks.share(run_hash)
        check_stop()
        checkpoints = _open_checkpoints(job, run_hash, ranks)
        trainee = Imitator(run.base_model_path, settings, run.seed, ranks, run.steps, check_stop)
        team = stack.enter_context(open_team(job.islands, trainee, run_hash, ranks, stop))
        after = NextTokenLoop(run, settings, ranks, trainee, team, checkpoints, batches, metrics).train()
    if metrics is None:
        return None
    losses = {"before": metrics.curves[HELD_OUT_LOSS].get(0), "after": after}
    return {"held_out_loss": losses, "steps": trainee.step, "model": str(run.dir / "final-model")}


def _open(job: NextTokenJob, stack: ExitStack, metrics_port: int | None) -> tuple[Batches, str, MetricsLog]:
    run = job.run
    stack.enter_context(own_folder(run.dir / "trainer"))
    claim_folder(run)
    serve_metrics(metrics_port)
    ensure_base_model(run, job.write_base_model)
    batches = job.open_batches()
    run_hash = hash_bytes(
        json.dumps([job.objective, content_hash(run.base_model_path), run.seed, batches.digest]).encode()
    )
    settle_run(run, run_hash)
    metrics = MetricsLog(run.dir, open_wandb(run, job.settings), LOSS_PLOT)
    return batches, run_hash, stack.enter_context(closing(metrics))


def _open_checkpoints(job: NextTokenJob, run_hash: str, ranks: Ranks) -> Checkpoints:
    folder = job.run.dir / "trainer" / "checkpoints"
    checkpoints = Checkpoints(folder, run_hash, ranks)
    damage = " ".join(f"Checkpoint step-{step} is damaged: {fault}." for step, fault in checkpoints.damage.items())
    if len(checkpoints.damage) > 1 and not checkpoints.step and not job.islands:  # an island can ask the others
        raise FatalError(f"{damage} Restore one from a backup, or delete {folder} to repeat the run from its start.")
    if damage and ranks.leads:
        log.warning("falling back", to_step=checkpoints.step, cause=damage)
    return checkpoints
