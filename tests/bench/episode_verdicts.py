"""A validator's verdicts on episodes of SmolLM2 with the calculator: of an honest bf16 worker, and of two cheats."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch
from tokenizers import Tokenizer

from prime_common.engines.torch_engine import TorchEngine
from prime_common.environments import DataSettings
from prime_common.protocol.bias import Bias
from prime_common.protocol.group import Problem
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import fraud_limits, reject_limits
from tests.support.models import default_model
from tests.support.turns import on
from tests.validator.episode_scene import EpisodeScene, verdicts_on

ROWS = 4
QUESTION = "What is {} times {}, plus {}?"


def example(a, b, c):
    sums = {f"{a} * {b}": a * b, f"{a * b} + {c}": a * b + c}
    calls = [{"name": "calc", "arguments": {"expression": text}, "result": str(value)} for text, value in sums.items()]
    return {"prompt": QUESTION.format(a, b, c), "calls": calls, "reply": str(a * b + c)}


DATA = DataSettings(sources=["-"], tools=["calculator"], examples=[example(12, 5, 7), example(31, 4, 16)])


def problem(seed):
    a, b, c = 372 + 17 * seed, 48 + seed, 19 + 3 * seed
    messages, info = [{"role": "user", "content": QUESTION.format(a, b, c)}], {"ground_truth": str(a * b + c)}
    return DATA.frame(Problem(id=str(seed), messages=messages, task_type="verifiable_math", verification_info=info))


def play(scene, engine, sample, seed):
    scene.problem = problem(seed)
    checks, scores = scene.play(sample, seed)
    engine.release(checks[0].submission.assignment.sampling.episode)
    return checks, scores


def honest(scene, checker, engine, groups):
    rules, outcomes, rows, bias = scene.terms.rules, Counter(), Counter(), Bias()
    nearest = highest = controls = disagreements = 0
    for seed in range(groups):
        checks, scores = play(scene, engine, lambda _, sampling: on(engine)(sampling), seed)
        verdicts = verdicts_on(checker, checks)
        disagreements += verdicts[-1].task_rewards != scores.rewards or bool(verdicts[-1].grading_error)
        for check, verdict in zip(checks, verdicts, strict=True):
            figures, bias = verdict.statistics, bias.add_verdict(verdict, rules)
            fraud = fraud_limits(reject_limits(rules.limits.ratios, verdict.rounding), rules.temperature)
            nearest = max(nearest, *(getattr(figures, name) / limit.at(figures.tokens) for name, limit in fraud))
            highest, controls = max(highest, bias.excess), controls + verdict.rounding.measured
            outcomes[verdict.outcome.value] += 1
            rows[check.submission.assignment.sampling.group_size] += 1
            if verdict.detail:
                print(verdict.detail)
    print(f"{groups * ROWS} honest episodes. Turns: {dict(outcomes)}; by their rows: {dict(sorted(rows.items()))}")
    print(f"{controls} had a control; at most {nearest:.0%} of a fraud limit; the bias sum reached {highest:.2f}")
    print(f"{disagreements} groups got other rewards than the operator's", flush=True)
    return not (outcomes[Outcome.FRAUD.value] or disagreements)


def cheat(scene, checker, engine, name, groups):
    """In the second turn of groups that have a third."""
    tokenizer, held = Tokenizer.from_file(str(scene.folder / "tokenizer.json")), []
    digits = [tokenizer.token_to_id(digit) for digit in "0123456789"]

    def sample(number, sampling):
        return getattr(scene, name)(sampling, digits) if number == 1 else on(engine)(sampling)

    for seed in range(groups):
        if len(checks := play(scene, engine, sample, seed)[0]) > 2:
            verdicts = verdicts_on(checker, checks)
            print(f"{name}: {[each.outcome.value for each in verdicts]} {verdicts[1].detail}", flush=True)
            held.append(all((each.outcome is Outcome.ACCEPT) == (n != 1) for n, each in enumerate(verdicts)))
    return bool(held) and all(held)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=25, help=f"honest ones, of {ROWS} episodes")
    parser.add_argument("--cheats", type=int, default=3, help="groups of each cheat")
    options = parser.parse_args()
    torch.set_num_threads(1)
    scene, engine = EpisodeScene(default_model(), DATA, problem(0), group_size=ROWS), TorchEngine(precision="bfloat16")
    engine.load(scene.folder)
    with tempfile.TemporaryDirectory() as scratch, closing(scene.checker(Path(scratch))) as checker:
        held = [honest(scene, checker, engine, options.groups)]
        held += [cheat(scene, checker, engine, name, options.cheats) for name in ("edit_token", "forge_results")]
    sys.exit(not all(held))
