"""Runs docs/agents.md as a researcher would type it, with the tiny model and its sums."""

import re

from prime_common.environments.tools.calling import call_tool
from prime_common.protocol.group import ToolCall
from prime_common.shardcast import content_hash
from prime_trainer.cli.options import read_job
from tests.support.tiny import cached_tiny_model
from tests.trainer.test_research_page import ROOT, follow, read_lines


def test_the_page_goes_from_a_function_to_a_trained_agent(tmp_path):
    page = (ROOT / "docs/agents.md").read_text().replace("steps = 12", "steps = 1")
    page = page.replace("What is $a times $b?,$((a * b))", "find $((a % 4)) + $((b % 3)),$((a % 4 + b % 3))")
    model = cached_tiny_model(calculator=True)
    follow(re.sub(r"\[\[data.examples]]\n(.+\n)+", "", page), tmp_path, model)
    (step,) = read_lines(tmp_path / "run/metrics.jsonl")
    assert step["mean_tool_calls"] > step["mean_tool_errors"]
    assert content_hash(tmp_path / "run/final-model") != content_hash(model)
    row = next(row for row in read_lines(tmp_path / "held-out.jsonl") if row["tool_calls"] > row["tool_errors"])
    assert row["messages"][1] == {"role": "tool", "content": str(int(row["prompt"][5]) + int(row["prompt"][9]))}

    (tmp_path / "whole.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    for job in map(read_job, [tmp_path / "whole.toml", ROOT / "examples/calculator/run.toml"]):
        assert job.dataset.held_out
        for call in (call for example in job.data.examples for call in example.calls):
            result = call_tool(job.tools, ToolCall(name=call.name, arguments=call.arguments), "", job.episode_rules)
            assert result.text == call.result
