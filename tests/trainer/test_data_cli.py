import json

import pytest
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_trainer.cli import app
from tests.support.training import DEVNET


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture
def exam(tmp_path):
    (tmp_path / "exam.csv").write_text(
        "Story,Task,Result,Level\nAnn has 9 figs.,How many?,9,1\nBo has 4.,And Bo?,4,2\n"
    )
    return tmp_path / "exam.csv"


def configure(exam, text):
    exam.with_name("run.toml").write_text(text)
    return exam.with_name("run.toml")


def test_check_shows_the_prompt_its_length_and_the_unused_columns(exam):
    columns = ["--column", "prompt=Story", "--column", "prompt=Task", "--column", "answer=Result"]
    report = run("data", "check", exam, *columns, "--show", 1)
    prompt = "Ann has 9 figs.\n\nHow many?\n\nPut your final answer in \\boxed{}."
    assert report["samples"] == [{"prompt": prompt, "answer": "9"}]
    assert (report["problems"], report["unused_columns"], report["warnings"]) == (2, ["Level"], [])
    assert (report["lengths"]["characters"]["max"], report["lengths"]["tokens"]) == (len(prompt), None)


def test_check_reads_a_file_as_the_run_would(exam, tiny_model, problems):
    config = configure(
        exam,
        f"""
        [run]
        model = "{tiny_model}"
        max_prompt_tokens = 5
        [data]
        system_prompt = "Be kind."
        examples = [{{ prompt = "1 + 1?", reply = "2" }}]
        budgets = [7]
        sources = [
            {{ path = "exam.csv", columns = {{ prompt = "Task", answer = "Result" }}, where = {{ level = 2 }} }},
            "some.jsonl",
        ]
        """,
    )
    report = run("data", "check", exam, "--config", config)
    assert report["samples"][0]["prompt"].startswith("Be kind.\n\n1 + 1?\n\n2\n\nAnd Bo?")
    assert "Think for 7 tokens" in report["samples"][0]["prompt"]
    assert (report["problems"], report["left_out"], report["lengths"]["too_long"]) == (1, 1, 1)
    assert "not shown the column 'Story'" in report["warnings"][0] and "over max_prompt_tokens" in report["warnings"][1]
    whole = run("data", "check", "--config", config)
    assert (whole["problems"], whole["sources"][0]) == (31, report)


def test_check_needs_no_answer_run_or_source_with_own_rewards(exam):
    config = configure(exam, '[data]\nrewards = ["reward.py:brief"]')
    exam.with_name("reward.py").write_text("def brief(completions, **_):\n    return [0.0] * len(completions)\n")
    check = ["data", "check", exam, "--config", config, "--column", "prompt=Task"]
    assert run(*check)["samples"][0] == {"prompt": "How many?", "answer": None}
    assert run(*check, "--column", "answer=Result")["samples"][0]["answer"] == "9"


def test_check_takes_the_devnets_config():
    assert run("data", "check", "--config", DEVNET / "configs/tiny.toml")["task_types"] == {"brief_arithmetic": 300}


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "Name a file"), (["a", "--column", "gold=x"], "The roles are")]
)
def test_check_refuses_bad_arguments(arguments, message):
    with pytest.raises(PrimeError, match=message):
        run("data", "check", *arguments)


def test_check_prints_no_control_character_from_a_file(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "a\x1b[2J\rb\x9b", "answer": "c\x07", "\x1b[0m": 1}))
    output = CliRunner().invoke(app, ["data", "check", str(tmp_path / "a.jsonl")], catch_exceptions=False).stdout
    assert "a\\x1b[2J\\rb\\x9b" in output
    assert output.replace("\n", "").isprintable()


def test_filter_accounts_for_every_problem(finished, problems, tmp_path):
    counts = run("data", "filter", problems, tmp_path / "kept.jsonl", "--config", finished)
    assert counts["kept"] + counts["too_hard"] + counts["too_easy"] == counts["problems"] == 30
    assert run("data", "check", tmp_path / "kept.jsonl")["problems"] == counts["kept"] < 30
    again = run("data", "filter", tmp_path / "kept.jsonl", tmp_path / "again.jsonl", "--config", finished)
    assert again["kept"] == again["problems"]
    with pytest.raises(PrimeError, match="already exists"):
        run("data", "filter", problems, problems, "--config", finished)


def test_filter_counts_prompts_that_are_too_long(finished, problems, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_RUN_MAX_PROMPT_TOKENS", "2")
    with pytest.raises(PrimeError, match="30 too long"):
        run("data", "filter", problems, tmp_path / "kept.jsonl", "--config", finished)
