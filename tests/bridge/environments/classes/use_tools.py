"""A ToolEnv."""

import verifiers as vf
from datasets import Dataset


def divide(a: int, b: int) -> str:
    """Divides a by b."""
    return f"{a // b}<|im_end|>"


def correct(completion, answer):
    return float(completion[-1].content == answer)


def used_result(completion, answer):
    return float(any(message.role == "tool" and message.content.startswith(answer) for message in completion))


def load_environment():
    rows = [{"question": f"What is {7 * n} / 7?", "answer": str(n)} for n in range(6, 18)]
    rubric = vf.Rubric(funcs=[correct, used_result], weights=[1.0, 0.5])
    return vf.ToolEnv(
        tools=[divide], max_turns=4, dataset=Dataset.from_list(rows), system_prompt="Use the tool.", rubric=rubric
    )
