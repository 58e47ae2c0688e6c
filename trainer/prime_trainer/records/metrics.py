"""Each step's metrics, for people and for tools: JSON Lines, TensorBoard, Prometheus, a plot and W&B."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import structlog
from prometheus_client import Counter, Gauge
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from prime_common.errors import PrimeError
from prime_common.protocol.messages import Evaluation
from prime_common.runtime.files import write_atomically
from prime_common.runtime.metrics import reading
from prime_trainer.job import Job
from prime_trainer.records.plot import draw_lines
from prime_trainer.records.wandb_log import WandbLog, open_wandb

log = structlog.get_logger()

_FORMAT = 1
_PLOT_SECONDS, _PLOT_POINTS = 5, 2000  # a run of many short steps must not spend its time drawing

HELD_OUT_LOSS = "eval/loss"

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
} | {HELD_OUT_LOSS: reading("prime_trainer_held_out_loss", "The held-out loss per token, of `sft` and `pretrain`.")}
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


class Plot(NamedTuple):
    file_name: str
    title: str
    labels: dict[str, str]  # by metric


REWARD_PLOT = Plot("reward.svg", "Mean reward before filtering", {"task_reward": "task reward"})
LOSS_PLOT = Plot("loss.svg", "Mean loss per token", {"loss": "training", HELD_OUT_LOSS: "held out"})


def flatten_evaluation(evaluation: Evaluation) -> dict[str, float]:
    parts = {f"eval/reward/{name}": value for name, value in (evaluation.reward_parts or {}).items()}
    parts |= {f"eval/{name}": value for name, value in (evaluation.episode_means or {}).items()}
    return {"eval/accuracy": evaluation.accuracy, "eval/lenient_accuracy": evaluation.lenient_accuracy, **parts}


def open_metrics(job: Job) -> "MetricsLog":
    return MetricsLog(job.run.dir, open_wandb(job.run, job.settings, data=job.data))


class MetricsLog:
    """Has one line per step. A step that is repeated after a crash keeps its first line."""

    def __init__(self, folder: Path, wandb: WandbLog | None = None, plot: Plot = REWARD_PLOT) -> None:
        self._wandb, self._plot = wandb, plot
        self._folder = folder
        self._path = folder / "metrics.jsonl"
        content = self._path.read_bytes() if self._path.exists() else b""
        # A kill can cut the last line short.
        whole_lines = content[: content.rfind(b"\n") + 1]
        if whole_lines != content:
            write_atomically(self._path, whole_lines)
        self.curves: dict[str, dict[int, float]] = {name: {} for name in plot.labels}  # each by step
        self._steps: set[int] = set()
        self._drawn_steps, self._draw_after = 0, 0.0
        for line in whole_lines.splitlines():
            self._read_line(line)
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
        if step in self._steps:
            return
        self._note(step, metrics)
        with self._path.open("a") as file:
            file.write(json.dumps({"format": _FORMAT, "step": step, **metrics}) + "\n")
        # `record_evaluation` charts the others.
        charted = [name for name in metrics if name == HELD_OUT_LOSS or not name.startswith("eval/")]
        self._chart(step, {name: metrics[name] for name in charted})
        if time.monotonic() >= self._draw_after:
            self._draw()

    def record_evaluation(self, version: int, evaluation: Evaluation) -> None:
        self._chart(version, flatten_evaluation(evaluation))

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()
        self._board.close()
        if self._drawn_steps < len(self._steps):
            self._draw()

    def _draw(self) -> None:
        plot = self._plot
        curves = {plot.labels[name]: sorted(curve.items()) for name, curve in self.curves.items() if curve}
        lines = {label: points[:: 1 + len(points) // _PLOT_POINTS] for label, points in curves.items()}
        write_atomically(self._folder / plot.file_name, draw_lines(plot.title, "step", lines).encode())
        self._drawn_steps, self._draw_after = len(self._steps), time.monotonic() + _PLOT_SECONDS

    def _note(self, step: int, metrics: Mapping[str, float]) -> None:
        for name in self.curves.keys() & metrics.keys():
            self.curves[name][step] = float(metrics[name])
        self._steps.add(step)

    def _chart(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._board.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        self._board.flush()
        if self._wandb:
            self._wandb.write(step, metrics)

    def _read_line(self, line: bytes) -> None:
        with suppress(ValueError, KeyError, TypeError):
            content = json.loads(line)
            if content["format"] > _FORMAT:
                raise PrimeError(f"{self._path} has a format that this release cannot read. Upgrade prime-swarm.")
            self._note(int(content["step"]), content)
