import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import prime_devnet
from prime_common.environments import (
    Grade,
    Grader,
    GraderFault,
    Reply,
    RewardError,
    grade_file,
    penalize_lengths,
    read_problems,
)
from prime_common.errors import PrimeError
from tests.support.plug_ins import plug_ins  # noqa: F401

TASKS = Path(prime_devnet.__file__).parent / "tasks"


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        (Reply("2 + 2 = 4.", 12), Grade(1, 1)),
        (Reply("2 + 2 = 4.", 13), Grade(0, 1)),
        (Reply("4", 1, stopped=False), Grade(0, 1)),
        (Reply("4.0"), Grade(1, 1)),
        (Reply("Well, when you add 2 and 2 together, you always get 4"), Grade(0, 1)),
        *((Reply(text, 5), Grade(0, 0)) for text in ["4 or 5", "-4", "14", "4.5", "0.4", "4,000", "four", ""]),
    ],
)
def test_the_default_task_wants_the_last_number_right_and_soon(reply, grade):
    assert Grader().grade(read_problems(TASKS / "arithmetic.jsonl")[0], reply) == grade


@pytest.mark.parametrize("name", ["arithmetic", "tiny"])
def test_the_shipped_answers_are_right(name):
    for problem in read_problems(TASKS / f"{name}.jsonl"):
        total = sum(map(int, re.findall(r"\d+", problem.messages[-1].content)))
        assert problem.verification_info["ground_truth"] == str(total)


def test_the_length_penalty_is_the_distance_from_the_budget():
    assert penalize_lengths([1, 1, 1], [range(100), range(50), range(150)], 100, 0.001) == (1, 0.95, 0.95)
    assert penalize_lengths([1], [range(5000)], None, 0.001) == (1,)


def test_a_plug_in_adds_a_task_type_and_its_faults_are_not_rewards(plug_ins, tmp_path):  # noqa: F811
    (problem,) = read_problems(save(tmp_path / "p", [{"prompt": "?", "answer": 2, "task_type": "ratio"}]))
    with Grader() as grader:
        assert grader.score(problem, [Reply("4"), Reply("2"), Reply("4")], [()] * 3).rewards == (0.5, 1, 0.5)
        with pytest.raises(RewardError, match=r"(?s)ZeroDivisionError at ratio_task\.py, line 9.*Traceback"):
            grader.grade(problem, Reply("0"))
        with pytest.raises(GraderFault, match="from 0 to 1"):
            grader.grade(problem, Reply("1"))
        with pytest.raises(PrimeError, match="broken failed to load"):
            grader.check_ready(["broken"])
        assert grader.grade(read_problems(TASKS / "arithmetic.jsonl")[0], Reply("It is 4")).reward == 1


def test_reasoning_gym(plug_ins, tmp_path):  # noqa: F811
    gym = pytest.importorskip("reasoning_gym")

    def generate(name):
        entries = gym.create_dataset(name, size=3, seed=1)
        rows = [{"prompt": e["question"], "task_type": "reasoning_gym", "verification_info": e} for e in entries]
        return read_problems(save(tmp_path / name, rows))

    with Grader() as grader:
        for problem in [*generate("leg_counting"), *generate("basic_arithmetic"), *generate("word_sorting")]:
            answer = problem.verification_info["answer"]
            texts = [f"<answer>\n{answer}</answer>", f"<answer>7, {answer}</answer>", answer]
            assert [grader.grade(problem, Reply(text)).reward for text in texts] == [1, 0, 0]
    for name in ("spiral_matrix", "countdown"):
        with pytest.raises(PrimeError, match="runs the answer as Python"):
            generate(name)


def test_grading_a_file_gives_a_reward_for_each_line(tmp_path):
    lines = [{"index": 1, "completion": "5"}, {"index": 0, "completion": ""}]
    lines.append({"index": 1, "completion": "5", "tokens": 13})
    assert grade_file(TASKS / "arithmetic.jsonl", save(tmp_path / "c", lines)) == [
        {"index": 1, "reward": 1},
        {"index": 0, "reward": 0},
        {"index": 1, "reward": 0},
    ]


@pytest.mark.parametrize("change", [{"index": -1}, {"index": 232}, {"index": True}, {"completion": 4}, {"tokens": "x"}])
def test_a_bad_completion_line_is_named(tmp_path, change):
    good = {"index": 0, "completion": "4"}
    with pytest.raises(PrimeError, match=f"line 2: `{next(iter(change))}` must be"):
        grade_file(TASKS / "arithmetic.jsonl", save(tmp_path / "c", [good, good | change]))


def test_reading_and_grading_import_nothing_heavy():
    script = (
        "import sys; from prime_common.environments import *; from prime_common.environments import maths, coding;"
        f"read_problems({str(TASKS / 'tiny.jsonl')!r});"
        "print({'torch', 'transformers', 'sympy', 'pyarrow', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
