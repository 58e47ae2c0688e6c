"""prime-trainer."""

import gc
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import (
    EXIT_INTERRUPTED,
    JsonFlag,
    MetricsPort,
    PasswordFile,
    make_app,
    print_json,
    run_app,
    stop_on_signal,
)
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.cli.data import data_app
from prime_trainer.cli.env import env_app
from prime_trainer.cli.merging import merge
from prime_trainer.cli.options import (
    Config,
    ModelFolder,
    Output,
    Samples,
    Wallet,
    load_examiner,
    match_sources,
    read_job,
    spell_counts,
)
from prime_trainer.cli.planning import GpuGib, RankCount, check_plan, plan
from prime_trainer.cli.rollouts import rollouts
from prime_trainer.cli.supervised import pretrain, sft
from prime_trainer.islands.settings import read_islands
from prime_trainer.records.exporting import check_output, export_records

app = make_app("Train a pool's model with GRPO on the rollouts that validators accepted.")
app.add_typer(data_app, name="data")
app.add_typer(env_app, name="env")
app.command()(plan)
app.command()(rollouts)
app.command()(merge)
app.command()(sft)
app.command()(pretrain)


@app.command()
def prepare(
    config: Config,
    wallet: Wallet,
    password_file: PasswordFile = None,
    ranks: RankCount = None,
    gpu_gib: GpuGib = None,
    json: JsonFlag = False,
) -> None:
    """Show the plan, publish policy version 0 and write the rules that a pool is created from."""
    from prime_common.runtime.wallets import load_wallet

    job = read_job(config)
    key = load_wallet(wallet, password_file)
    check_plan(job.run, job.data, job.settings, ranks, gpu_gib)
    from prime_trainer.preparing import describe_stop_tokens, prepare_run

    run, rules = job.run, prepare_run(job, key)
    print(describe_stop_tokens(run, rules), file=sys.stderr)
    files = sorted(f"{name}.py" for name in job.rewards.modules) if job.rewards else []
    if files:
        print(f"Once the pool starts, anyone can read these reward files: {', '.join(files)}", file=sys.stderr)
    if json:
        model = {"model_hash": rules.model.hash, "stop_tokens": rules.model.stop_tokens}
        print_json({"rules": str(run.rules_path), "run_hash": rules.hash(), **model})
    else:
        print(f"Run {rules.hash()} is ready. Next: prime-orchestrator open --config {config}")


@app.command()
def start(config: Config, wallet: Wallet, password_file: PasswordFile = None, metrics_port: MetricsPort = None) -> None:
    """Train until the last step. The same command resumes a stopped or killed run."""
    job = read_job(config)
    job.run.read_rules()
    islands = found.for_pool() if (found := read_islands(config)) else None
    stop = stop_on_signal()
    from prime_trainer.starting import start_trainer

    gc.freeze()  # the trainer frees each model with a full collection, which need not walk the imports
    start_trainer(job, wallet, password_file, metrics_port, stop, islands)


@app.command()
def lighthouse(config: Config, metrics_port: MetricsPort = None) -> None:
    """Keep track of which islands are alive. Run one for each run, on the host that the config names."""
    from prime_common.runtime.metrics import serve_metrics
    from prime_trainer.islands.lighthouse import serve_lighthouse

    if (islands := read_islands(config)) is None:
        raise PrimeError(f"{config} has no [islands] section. Add one, as docs/islands.md shows.")
    serve_metrics(metrics_port)
    serve_lighthouse(islands, stop_on_signal())


@app.command()
def examine(
    config: Config, wallet: Wallet, password_file: PasswordFile = None, metrics_port: MetricsPort = None
) -> None:
    """Evaluate a run beside its trainer, on other GPUs, and report to the pool. The same command resumes."""
    job = read_job(config)
    job.run.read_rules()
    stop = stop_on_signal()
    from prime_trainer.starting import start_examiner

    start_examiner(job, wallet, password_file, metrics_port, stop)


@app.command()
def local(
    config: Config,
    dataset: Annotated[str | None, typer.Option(metavar="FILE", help="In place of the config's sources.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="In place of the config's.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="In place of the config's.")] = None,
    json: JsonFlag = False,
) -> None:
    """Train in this one process, with no chain, key or calibration. The same command resumes a stopped run."""
    from prime_common.environments.data.problems import as_source

    sources = [as_source(dataset)] if dataset else None
    job = read_job(config, run={"steps": steps, "seed": seed}, data={"sources": sources})
    stop = stop_on_signal()
    from prime_trainer.local import train_locally

    gc.freeze()  # as in `start`
    if (ending := train_locally(job, stop)) is None:
        raise typer.Exit(EXIT_INTERRUPTED)
    before, after, model = ending.before, ending.after, job.run.dir / "final-model"
    if json:
        scores = {"before": before.accuracy, "after": after.accuracy, "problems": after.problems}
        scores |= {"lenient_before": before.lenient_accuracy, "lenient_after": after.lenient_accuracy}
        stop_reason = ending.stop_reason or None
        print_json({"eval": scores, "steps": ending.steps, "stop_reason": stop_reason, "model": str(model)})
        return
    if ending.stop_reason:
        print(f"Stopped early. {ending.stop_reason}")
    measure = "reward" if job.rewards or job.data.sidecars else "accuracy"
    print(f"{ending.steps} steps")
    print(f"Held-out {measure}, {after.problems} problems: {before.accuracy:.2f} -> {after.accuracy:.2f}")
    for name, value in (after.reward_parts or {}).items():
        print(f"  {name}: {(before.reward_parts or {}).get(name, math.nan):.2f} -> {value:.2f}")
    if after.episode_means:
        print(f"  {_spell_means(after.episode_means)}")
    print(f"Model: {model}")


def _spell_means(means: dict[str, float]) -> str:
    counts = (f"{value:.2f} {name.removeprefix('mean_').replace('_', ' ')}" for name, value in means.items())
    return f"In an episode: {', '.join(counts)}"


@app.command("eval")
def evaluate(
    config: Config,
    model: ModelFolder = None,
    dataset: Annotated[
        str | None, typer.Option(envvar="PRIME_DATASET", metavar="FILE", help="In place of the held-out problems.")
    ] = None,
    samples: Samples = None,
    greedy: Annotated[bool | None, typer.Option("--greedy/--sampled", help="Take the likeliest tokens.")] = None,
    out: Output = None,
    json: JsonFlag = False,
) -> None:
    """Measure accuracy, pass@k and reply length per budget. The default model is the run's final one."""
    from prime_common.environments import read_problems

    job = read_job(config, trainer={"eval_samples": samples, "eval_greedy": greedy})
    data = job.data
    if out:
        check_output(out)
    problems = read_problems(match_sources(dataset, data)[0], bool(data.rewards)) if dataset else job.dataset.held_out
    if not problems:
        raise PrimeError("The run holds out no problems. Raise [data] held_out, or pass --dataset.")
    examiner = load_examiner(model or job.run.dir / "final-model", job)
    from prime_trainer.evaluating.evaluation import summarize_trials

    if not (trials := list(examiner.examine(problems, data.budgets))):
        counts = spell_counts(examiner.count_skipped())
        raise PrimeError(f"No problem was evaluated ({counts}). Raise [run] max_prompt_tokens, or mend the problems.")
    if out:
        export_records(out, (record for trial in trials for record in trial.records()), trials[0].parts)
    summary: dict[str, Any] = summarize_trials(trials) | examiner.count_skipped()
    if json:
        print_json(summary)
        return
    print(f"{summary['problems']} problems; left out: {spell_counts(examiner.count_skipped())}")
    for name, part in [("all", summary), *((f"budget {part['target_tokens']}", part) for part in summary["budgets"])]:
        passes = "".join(f"  pass@{k} {value:.3f}" for k, value in part["pass_at"].items())
        accuracies = f"accuracy {part['accuracy']:.3f}  lenient {part['lenient_accuracy']:.3f}"
        if data.rewards or data.sidecars:
            own = "".join(f"  {label} {value:.3f}" for label, value in part.get("reward_parts", {}).items())
            accuracies = f"reward {part['accuracy']:.3f}{own}"
        print(f"{name:13}{accuracies}{passes}  mean tokens {part['mean_tokens']:.1f}")
    if means := summary.get("episode_means"):
        print(_spell_means(means))


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    config: Config,
    policy_version: Annotated[int | None, typer.Option(min=0, help="The newest by default.")] = None,
    json: JsonFlag = False,
) -> None:
    """Write a published policy version as a folder that transformers loads."""
    from prime_trainer.origin import Origin

    run = load_section(config, "run", RunSettings)
    if not run.rules_path.exists() and (run.dir / "final-model").is_dir():
        raise PrimeError(f"A local run publishes no versions. Its model is the folder {run.dir / 'final-model'}.")
    origin = Origin(run)
    manifest = origin.export(origin.newest().version if policy_version is None else policy_version, folder.resolve())
    if json:
        print_json({"version": manifest.version, "path": str(folder.resolve()), "hash": manifest.content_hash})
    else:
        print(f"Wrote policy version {manifest.version} to {folder}")


def main() -> None:
    run_app(app)
