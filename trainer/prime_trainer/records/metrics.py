"""Each step's metrics, for people and for tools: JSON Lines, TensorBoard, Prometheus, a plot and W&B."""

import json
import time
from collections.abc import Mapping
from pathlib import Path

import structlog
from prometheus_client import Counter, Gauge
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from prime_common.errors import PrimeError
from prime_common.protocol.messages import Evaluation
from prime_common.runtime.files import write_atomically
from prime_trainer.job import Job
from prime_trainer.records.plot import draw_lines
from prime_trainer.records.wandb_log import WandbLog

log = structlog.get_logger()

_FORMAT = 1

POLICY_VERSION = Gauge("prime_trainer_policy_version", "The newest published policy version.")
HELD_OUT_ACCURACY = Gauge("prime_trainer_held_out_accuracy", "Held-out accuracy by the training rule.", ["stage"])
_GAUGES = {
    name: Gauge(f"prime_trainer_{name}", f"{meaning}, at the last step.")
    for name, meaning in {
        "task_reward": "The mean task reward before any filtering",
        "loss": "The mean loss per token",
        "entropy": "The mean entropy per token",
        "kl": "The mean KL estimate against the base model",
        "gradient_norm": "The gradient's norm before clipping",
        "max_lag": "How many versions old the oldest group was",
    }.items()
}
_COUNTERS = {
    name: Counter(f"prime_trainer_{name}", meaning)
    for name, meaning in {
        "tokens": "Completion tokens learned from.",
        "skipped_updates": "Optimiser steps skipped because the loss or the gradient was not finite.",
        "wait_seconds": "Time spent waiting for batches.",
        "learn_seconds": "Time spent computing steps.",
        "publish_seconds": "Time for which publishing held training up.",
    }.items()
}


def flatten_evaluation(evaluation: Evaluation) -> dict[str, float]:
    parts = {f"eval/reward/{name}": value for name, value in (evaluation.reward_parts or {}).items()}
    parts |= {f"eval/{name}": value for name, value in (evaluation.episode_means or {}).items()}
    return {"eval/accuracy": evaluation.accuracy, "eval/lenient_accuracy": evaluation.lenient_accuracy, **parts}


def open_metrics(job: Job) -> "MetricsLog":
    return MetricsLog(job.run.dir, WandbLog(job) if job.settings.wandb_project else None)


class MetricsLog:
    """Has one line per step. A step that is repeated after a crash keeps its first line."""

    def __init__(self, folder: Path, wandb: WandbLog | None = None) -> None:
        self._wandb = wandb
        self._folder = folder
        self._path = folder / "metrics.jsonl"
        content = self._path.read_bytes() if self._path.exists() else b""
        # A kill can cut the last line short.
        whole_lines = content[: content.rfind(b"\n") + 1]
        if whole_lines != content:
            write_atomically(self._path, whole_lines)
        self._rewards = dict(filter(None, map(self._read_reward, whole_lines.splitlines())))
        # Not SummaryWriter: a full disk ends its thread, and the next step would then wait on its queue for ever.
        (folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        self._board = EventsWriter(str(folder / "tensorboard" / "events"))

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        log.info("step", step=step, **{name: float(f"{value:.4g}") for name, value in metrics.items()})
        for name, value in metrics.items():
            if name in _GAUGES:
                _GAUGES[name].set(value)
            elif name in _COUNTERS:
                _COUNTERS[name].inc(value)
        if step in self._rewards:
            return
        self._rewards[step] = metrics["task_reward"]
        with self._path.open("a") as file:
            file.write(json.dumps({"format": _FORMAT, "step": step, **metrics}) + "\n")
        self._chart(step, {name: value for name, value in metrics.items() if not name.startswith("eval/")})
        curve = {"task reward": sorted(self._rewards.items())}
        write_atomically(
            self._folder / "reward.svg", draw_lines("Mean reward before filtering", "step", curve).encode()
        )

    def record_evaluation(self, version: int, evaluation: Evaluation) -> None:
        self._chart(version, flatten_evaluation(evaluation))

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()
        self._board.close()

    def _chart(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._board.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        self._board.flush()
        if self._wandb:
            self._wandb.write(step, metrics)

    def _read_reward(self, line: bytes) -> tuple[int, float] | None:
        try:
            content = json.loads(line)
            if content["format"] > _FORMAT:
                raise PrimeError(f"{self._path} has a format that this release cannot read. Upgrade prime-swarm.")
            return int(content["step"]), float(content["task_reward"])
        except (ValueError, KeyError, TypeError):
            return None
