"""A ToolEnv with the one tool that the tiny model knows how to call."""

import verifiers as vf
from datasets import Dataset


def calc(expression: str) -> str:
    """Does arithmetic."""
    return str(sum(map(int, expression.split("+"))) % 10)


def near_result(completion):
    results = [message.content for message in completion if message.role == "tool"]
    return 1 - abs(int(completion[-1].content[-1]) - int(results[-1])) / 10


def load_environment():
    rows = [{"question": f"compute {a} + {b}"} for a in range(4) for b in range(4)]
    return vf.ToolEnv(tools=[calc], max_turns=4, dataset=Dataset.from_list(rows), rubric=vf.Rubric([near_result]))
