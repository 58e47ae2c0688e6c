"""What a model would be given from a source, for `prime-trainer data check`."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import Any

from blake3 import blake3

from prime_common.environments.data.layouts import Layouts, RoleCells
from prime_common.environments.data.problems import read_problems, summarize
from prime_common.environments.data.rows import Row, fold_name
from prime_common.environments.data.source import Source
from prime_common.environments.interface import OWN_REWARDS
from prime_common.environments.prompter import Prompter, conversation
from prime_common.environments.settings import DataSettings
from prime_common.environments.tools.calling import describe_tools
from prime_common.environments.tools.code import read_tool_code
from prime_common.environments.tools.environment import check_tool_names, offer_tools
from prime_common.environments.tools.forms import PlainForm
from prime_common.protocol.group import Problem

MAX_MEASURED_PROBLEMS = 5000
_MAX_TESTS_CHARACTERS = 2000


def preview_source(
    source: Source, data: DataSettings, samples: int, prompter: Prompter | None, max_prompt_tokens: int
) -> dict[str, Any]:
    """Lengths are taken on evenly spaced problems, with the largest budget. Tokens need a `prompter`."""
    problems = read_problems(source, own_rewards=bool(data.rewards))
    budget = max(data.budgets, default=None)

    schemas = describe_tools(code) if (code := read_tool_code(data.tools)) else {}
    if schemas:
        check_tool_names(problems.tool_names, schemas)

    def frame(problem: Problem) -> Problem:
        return data.frame(offer_tools(problem, schemas) if schemas else problem)

    def spell(problem: Problem) -> str:
        """Tools and calls are in the plain form, since a template's own needs its markers."""
        messages = conversation(problem, budget, data.budget_prompt)
        chat, _ = PlainForm("tool", "system").arrange(messages, problem.tools or ())
        return "\n\n".join(message["content"] for message in chat)

    characters, tokens = [], []
    measured = min(len(problems), MAX_MEASURED_PROBLEMS)
    for step in range(measured):
        problem = frame(problems[step * len(problems) // measured])
        characters.append(len(spell(problem)))
        if prompter:
            tokens.append(len(prompter.encode(problem, budget)))
    too_long = sum(count > max_prompt_tokens for count in tokens)
    warnings = list(problems.warnings)
    if problems.tool_names and not schemas:
        warnings.append(
            f"{source.name}: the model is told of the rows' tools, but none is run. To run them, set [data] tools."
        )
    if too_long:
        warnings.append(
            f"{source.name}: {too_long} of the {measured} measured prompts are over max_prompt_tokens "
            f"({max_prompt_tokens}), and would be skipped."
        )
    return summarize(problems) | {
        "source": source.name,
        "left_out": problems.left_out_rows,
        "unused_columns": problems.unused_columns,
        "tools": sorted(schemas or problems.tool_names),
        "lengths": {
            "measured": measured,
            "characters": _describe_lengths(characters),
            "tokens": _describe_lengths(tokens) if prompter else None,
            "too_long": too_long if prompter else None,
        },
        "warnings": warnings,
        "samples": [
            {"prompt": spell(frame(each)), "answer": _find_answer(each, source)} for each in problems[:samples]
        ],
    }


def merge_previews(previews: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The totals of several sources, with each one's own preview under `sources`."""
    task_types = sum((Counter(each["task_types"]) for each in previews), Counter[str]())
    return {
        "problems": task_types.total(),
        "task_types": dict(sorted(task_types.items())),
        "digest": blake3("".join(each["digest"] for each in previews).encode()).hexdigest(),
        **{key: [item for each in previews for item in each[key]] for key in ("unused_columns", "warnings", "samples")},
        "tools": sorted({name for each in previews for name in each["tools"]}),
        "sources": list(previews),
    }


def _describe_lengths(lengths: list[int]) -> dict[str, int]:
    return {"min": min(lengths), "median": median_low(lengths), "max": max(lengths)}


def _find_answer(problem: Problem, source: Source) -> Any:
    """The gold answer, or the start of the tests. For own rewards it is the answer column, if there is one."""
    info = problem.verification_info
    if problem.task_type == OWN_REWARDS:
        values = {fold_name(name): value for name, value in info["columns"].items()}
        layout = Layouts(source).plan(values)
        cells = RoleCells(Row("", values, ()), layout, may_guess_answer=not layout.has_answer)
        cells.guess_answer(layout.loose_answers)
        return cells.values.get("answer")
    if "ground_truth" in info:
        return info["ground_truth"]
    tests = str(info.get("test") or info.get("test_cases") or info)
    return tests if len(tests) <= _MAX_TESTS_CHARACTERS else f"{tests[:_MAX_TESTS_CHARACTERS]}..."
