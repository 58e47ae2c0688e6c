"""A SingleTurnEnv with weights, a reward that raises on some replies, and one for the whole group."""

import verifiers as vf
from datasets import Dataset


def closeness(completion, answer):
    return 1 - abs(int(completion[-1].content.split()[-1]) - int(answer)) / 9


def shortest(completions) -> list[float]:
    lengths = [len(completion[-1].content) if completion else 99 for completion in completions]
    return [float(length == min(lengths)) for length in lengths]


def load_environment(count):
    verbs = ("say", "repeat", "echo")
    rows = [{"question": f"{verbs[n // 10]} digit {n % 10} now", "answer": str(n % 10)} for n in range(count)]
    rubric = vf.Rubric(funcs=[closeness, shortest], weights=[2.0, -0.25])
    return vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=rubric)
