"""What the tiny model learns at each lag, and from thinking budgets: python -m tests.bench.learning [lags] [budgets]

Runs the real trainer on groups from the stand-in network, redraws the plots in docs/, and fails if a target is missed.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from prime_common.policy import Policy
from prime_common.protocol.messages import AnnouncePolicy
from prime_common.runtime.logs import configure_logs
from prime_trainer.evaluating.evaluation import Examiner
from prime_trainer.origin import Origin
from prime_trainer.records.plot import draw_lines
from tests.support.rambler import make_rambler
from tests.support.tiny import cached_tiny_model
from tests.support.training import Swarm, prepare_job, train, write_config

IMAGES = Path(__file__).parents[2] / "docs" / "images"

LAGS, SEEDS, LAST_STEPS = (0, 2, 4), (0, 1, 2), 10
LAG_RUN = {"steps": 80, "groups_per_step": 8}
LAG_TRAINER = {"learning_rate": 4e-4, "optimizer_steps": 1}
MILESTONE = 0.7
MIN_REWARD, MAX_REWARD_GAP = 0.85, 0.05

BUDGETS = (3, 5, 7, 9)
BUDGET_RUN = {"steps": 50, "groups_per_step": 16, "max_lag": 2, "length_penalty": 0.3}
BUDGET_TRAINER = {"learning_rate": 2e-4, "optimizer_steps": 1, "eval_samples": 8}
# In tokens: between the budgets' mean lengths before training, and between a reply and its budget after.
MAX_SPREAD_BEFORE, MAX_DISTANCE_AFTER = 0.5, 1.0


class HoardingSwarm(Swarm):
    """Copies each version as it is announced, which costs far less than rebuilding it from the store."""

    _policy = None

    def handle(self, peer, request):
        if isinstance(request, AnnouncePolicy):
            Origin(self.job.run).export(request.policy.version, self._folder(request.policy.version), replace=True)
        return super().handle(peer, request)

    def policy(self, version):
        self._policy = self._policy or Policy(self._folder(version))
        self._policy.reload(self._folder(version))
        return self._policy

    def _folder(self, version):
        return self.job.run.dir / f"held-{version % (self.lag + 1)}"


def run_tiny(folder, model, **sections):
    """Every batch is as stale as the rules allow."""
    job = prepare_job(write_config(folder, model, **sections))
    swarm = HoardingSwarm(job, job.run.max_lag)
    train(job, swarm)
    return swarm


def step_rewards(swarm):
    return [batch.task_reward for batch in swarm.batches.values() if batch.groups]


def steps_to_milestone(curve):
    """By the mean of five steps."""
    return next((end for end in range(5, len(curve) + 1) if fmean(curve[end - 5 : end]) >= MILESTONE), None)


def sampler_gap(swarm):
    lines = (swarm.job.run.dir / "metrics.jsonl").read_text().splitlines()
    return fmean(json.loads(line)["sampler_logprob_gap"] for line in lines)


def compare_lags(folder):
    """Yields each missed target."""
    lines, finals = {}, {}
    for lag in LAGS:
        runs = {seed: LAG_RUN | {"seed": seed, "max_lag": lag} for seed in SEEDS}
        swarms = [
            run_tiny(folder / f"{lag}-{seed}", cached_tiny_model(), run=run, trainer=LAG_TRAINER)
            for seed, run in runs.items()
        ]
        curves = [step_rewards(swarm) for swarm in swarms]
        lines[f"lag {lag}"] = list(enumerate(map(fmean, zip(*curves, strict=False)), start=1))
        lasts = [fmean(curve[-LAST_STEPS:]) for curve in curves]
        finals[lag] = fmean(lasts)
        accuracies = [swarm.evaluations["after"].evaluation.accuracy for swarm in swarms]
        print(
            f"lag {lag}: reward over the last {LAST_STEPS} steps {finals[lag]:.3f} ({spell(lasts)}); "
            f"held-out accuracy {fmean(accuracies):.3f} ({spell(accuracies)}); steps {list(map(len, curves))}; "
            f"steps to {MILESTONE} {list(map(steps_to_milestone, curves))}; "
            f"log-probability gap to the sampler {fmean(map(sampler_gap, swarms)):.4f}",
            flush=True,
        )
    title = f"Mean reward before filtering, {len(SEEDS)} seeds"
    (IMAGES / "lag.svg").write_text(draw_lines(title, "step", lines))
    if min(finals.values()) < MIN_REWARD:
        yield f"a lag ends below a reward of {MIN_REWARD}"
    if max(finals.values()) - min(finals.values()) > MAX_REWARD_GAP:
        yield f"the lags end more than {MAX_REWARD_GAP} apart"


def follow_budgets(folder):
    """Yields each missed target."""
    model = make_rambler(folder / "model")
    swarm = run_tiny(folder / "run", model, run=BUDGET_RUN, data={"budgets": BUDGETS}, trainer=BUDGET_TRAINER)
    print(f"budgets: {len(step_rewards(swarm))} steps")
    job = swarm.job
    before, distances_before = measure_lengths("before", job, job.run.base_model_path)
    after, distances_after = measure_lengths("after", job, job.run.dir / "final-model")
    lines = {"asked for": BUDGETS, "before training": before, "after training": after}
    points = {name: list(zip(BUDGETS, lengths, strict=True)) for name, lengths in lines.items()}
    title = "Mean reply length in tokens, held-out problems"
    (IMAGES / "budgets.svg").write_text(draw_lines(title, "budget in the prompt, tokens", points))
    if max(before) - min(before) > MAX_SPREAD_BEFORE or min(distances_before) <= MAX_DISTANCE_AFTER:
        yield "the model heeds the budget before any training"
    if max(distances_after) > MAX_DISTANCE_AFTER:
        yield f"after training, replies are more than {MAX_DISTANCE_AFTER:g} token from a budget on average"
    accuracy = {stage: report.evaluation.accuracy for stage, report in swarm.evaluations.items()}
    if accuracy["after"] < accuracy["before"]:
        yield "the budgets were learned at the cost of the task"


def measure_lengths(stage, job, model):
    """Per budget, the mean length of a held-out reply and its mean distance from the budget."""
    examiner = Examiner(model, ["cpu"], job)
    trials = list(examiner.examine(job.dataset.held_out, BUDGETS))
    lengths = {budget: [n for t in trials if t.target_tokens == budget for n in t.lengths] for budget in BUDGETS}
    means = [fmean(own) for own in lengths.values()]
    distances = [fmean(abs(length - budget) for length in own) for budget, own in lengths.items()]
    accuracy = fmean(fmean(trial.rewards) for trial in trials)
    print(f"{stage}: at {BUDGETS}, length {spell(means)}; distance {spell(distances)}; accuracy {accuracy:.2f}")
    return means, distances


def spell(values):
    return ", ".join(f"{value:.2f}" for value in values)


def main():
    parts = {"lags": compare_lags, "budgets": follow_budgets}
    if not set(chosen := sys.argv[1:] or parts) <= set(parts):
        sys.exit(f"Choose from: {', '.join(parts)}.")
    os.environ.setdefault("PRIME_LOG_LEVEL", "warning")
    configure_logs()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        missed = [miss for name in chosen for miss in parts[name](Path(scratch) / name)]
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
