"""Turns a row of any known layout into a conversation, a task type and what grades it."""

import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any

from prime_common.environments.data import code, prompts
from prime_common.environments.data.cells import read_object, squeeze, unpack
from prime_common.environments.data.choices import AnswerKey, find_options
from prime_common.environments.data.columns import export_columns
from prime_common.environments.data.damage import AnswerChecks
from prime_common.environments.data.layouts import Layouts, RoleCells
from prime_common.environments.data.limits import MAX_PROMPT_CHARACTERS
from prime_common.environments.data.prompts import CALLS, TOOLS, Turn
from prime_common.environments.data.rows import Row, list_names
from prime_common.environments.data.source import Role, Source
from prime_common.environments.data.tools import read_tools
from prime_common.environments.data.usage import ColumnUsage
from prime_common.environments.interface import CODE, MATHS, OWN_REWARDS, make_environment

_VOTING_ROWS = 2000
_LETTER_INSTRUCTION = "Answer with the letter of the right option."
# ASDiv writes "9 (apples)". The words that are left out here would change the number.
_UNIT_IN_BRACKETS = re.compile(
    r"([-$\d.,/: ]*\d%?) \((?!(?:hundred|thousand|[mb]illion|percent|pi|mod)s?\b)[A-Za-z]{2}[A-Za-z .'/-]*\)"
)


class Schema:
    """Reads the rows of one source. A fault in a row is a ValueError that names the cause."""

    def __init__(self, source: Source, own_rewards: bool, usage: ColumnUsage) -> None:
        self.layouts = Layouts(source)
        self._own_rewards, self._usage = own_rewards, usage
        self._environment = cache(make_environment)
        self._key, self._answer_is = AnswerKey(), source.answer_is
        self._has_answer_column = False

    def look_ahead(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The same rows. Those with choices are held back until enough of them show how to read their answers."""
        for row in rows:
            if self._own_rewards or not self.layouts.plan(row.values).may_have_choices or not self._vote(row):
                yield row
                continue
            held = [row, *islice(rows, _VOTING_ROWS)]
            for each in held[1:]:
                self._vote(each)
            yield from chain(held, rows)

    def _vote(self, row: Row) -> bool:
        cells = self._read_cells(row)
        found = find_options(cells)
        if found and "answer" in cells.values:
            self._key.observe(found[0], cells.values["answer"])
        return bool(found)

    def understand(self, row: Row, checks: AnswerChecks) -> tuple[str | None, list[Turn], str, dict[str, Any]]:
        cells = self._read_cells(row)
        values = cells.values
        if "tests" not in values and code.holds_cases(values.get("answer")):
            values["tests"], cells.columns["tests"] = values.pop("answer"), cells.columns.pop("answer")
        is_code = "tests" in values and "verification_info" not in values
        is_code = is_code and ("answer" not in values or "entry_point" in values or code.holds_tests(values["tests"]))
        turns, is_chat, starter = self._read_prompt(cells, is_code)
        if turns[-1][0] == "assistant":
            values.setdefault("answer", turns.pop()[1])
        elif turns[-1][0] == CALLS and self._own_rewards:  # they find the expected call in the row's columns
            turns.pop()
        if all(role != "user" for role, _ in turns) or turns[-1][0] not in ("user", "tool"):
            raise ValueError(
                "the messages must end with the user's question or a tool's result, or with one reply to it"
            )
        if len(turns[-1][1]) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"the prompt is over {MAX_PROMPT_CHARACTERS:,} characters")
        if "system" in values and turns[0][0] != "system":
            turns.insert(0, ("system", prompts.read_text(values["system"])))
        if "tools" in values and (tools := read_tools(values["tools"])) is not None:
            self._usage.use([cells.columns["tools"]])
            turns[:0] = [(TOOLS, json.dumps(tools, ensure_ascii=False))] if tools else []
        is_choice = (
            turns[-1][0] == "user" and not is_code and cells.layout.may_have_choices and self._add_options(cells, turns)
        )
        if not is_code:
            cells.guess_answer(cells.layout.loose_answers)
        task_type = str(values.get("task_type", "")).strip()
        problem_id = str(values["id"]).strip().encode(errors="replace").decode() if "id" in values else None
        roles: list[Role] = ["id", "system", "task_type"]
        if self._own_rewards:
            return problem_id, turns, OWN_REWARDS, _gather_columns(cells, turns, is_chat, checks)
        if task_type == OWN_REWARDS:
            raise ValueError("it was written for a run's own reward functions. Set `rewards` in [data]")
        if "verification_info" in values:
            info = read_object(values["verification_info"])
            roles.append("verification_info")
        elif is_code:
            setup = list(cells.filled(cells.layout.test_setup).values())
            info = code.gather_tests(values["tests"], setup, str(values.get("entry_point", "")).strip(), starter)
            self._usage.use(cells.layout.test_setup if "test" in info else ())
            roles += ["tests", "entry_point"]
        elif "answer" in values:
            info = {"ground_truth": values["answer"] if is_choice else _read_answer(cells, turns[-1][1], checks)}
            roles.append("answer")
        else:
            raise ValueError(self._describe_missing("answer", cells))
        self._usage.use([cells.columns[role] for role in roles if role in cells.columns])
        task_type = sys.intern(task_type or (CODE if "test_cases" in info or "test" in info else MATHS))
        return problem_id, turns, task_type, self._environment(task_type).normalize(info)

    def _read_prompt(self, cells: RoleCells, is_code: bool) -> tuple[list[Turn], bool, str]:
        """The turns, whether the file gave them as a chat, and the code that runs before a solution."""
        parts = cells.filled(cells.layout.parts)
        first = next((name for name in cells.layout.required if name in parts), None)
        if first is None:
            raise ValueError(self._describe_missing("prompt", cells))
        entry_point = str(cells.values.get("entry_point", "")).strip()
        mapped = "prompt" in self.layouts.mapped
        starter, used = "", [first]
        if is_code and "prompt" in cells.row.values and code.is_preamble(cells.row.values["prompt"], entry_point):
            if parts.keys() - {"prompt", "starter_code"}:
                starter, used = prompts.read_text(cells.row.values["prompt"]), ["prompt", first]
                parts.pop("prompt", None)
            elif code.is_only_imports(cells.row.values["prompt"]):
                raise ValueError('the prompt is only imports. Name the task\'s column in columns = {prompt = "NAME"}')
        is_chat = prompts.is_chat(parts.get(first))
        if is_chat:
            turns = prompts.read_chat(parts.pop(first))
            said = squeeze("".join(text for _, text in turns)) if parts else ""
            used += [name for name, part in parts.items() if isinstance(part, str) and squeeze(part) in said]
        elif len(parts) == 1:
            ((name, part),) = parts.items()
            turns, used = [("user", prompts.read_text(part))], [*used, name]
        else:
            text, names = prompts.join_parts(parts, mapped)
            turns, used = [("user", text)], used + names
        self._usage.use(used)
        if is_code and not starter:
            own = next((text for role, text in reversed(turns) if role == "user"), "") if is_chat else parts.get(first)
            starter = prompts.read_text(own) if isinstance(own, str) and code.defines(own.strip(), entry_point) else ""
        return turns, is_chat, starter

    def _read_cells(self, row: Row) -> RoleCells:
        layout = self.layouts.plan(row.values)
        self._has_answer_column |= layout.has_answer
        return RoleCells(row, layout, may_guess_answer=not self._has_answer_column)

    def _add_options(self, cells: RoleCells, turns: list[Turn]) -> bool:
        """Lists the options in the prompt, and makes the answer a letter. Returns whether there were any."""
        found = find_options(cells)
        if "verification_info" in cells.values:
            return False
        if not found:
            letter = str(cells.values.get("answer")).strip()
            if (
                "choices" in cells.values
                and letter in set("ABCDE")
                and not re.search(rf"\b{letter}[.):]", turns[-1][1])
            ):
                raise ValueError(f"the answer is a letter, but {cells.columns['choices']!r} is not a list of options")
            return False
        options, names = found
        self._usage.use(names)
        is_listed = options.are_listed_in(turns[-1][1])
        if not is_listed:
            instruction = "" if self._own_rewards else f"\n\n{_LETTER_INSTRUCTION}"
            turns[-1] = ("user", f"{turns[-1][1]}\n\n{options.spell()}{instruction}")
        if self._own_rewards or "answer" not in cells.values:
            return True
        declared = "text" if names is cells.layout.distractors else self._answer_is
        reading, place = self._key.find(options, cells.values["answer"], declared)
        if not is_listed:
            cells.values["answer"] = ascii_uppercase[place]
        elif reading.startswith("index"):
            cells.values["answer"] = options.labels[place]
        return True

    def _describe_missing(self, role: Role, cells: RoleCells) -> str:
        names = [*self.layouts.names(role), *(cells.layout.loose_answers if role == "answer" else ())]
        if blank := next((name for name in names if name in cells.row.values), None):
            return f"the {role} (column {blank!r}) is empty"
        usual = "question" if role == "prompt" else "answer"
        return (
            f"no column holds the {role}; the columns are {list_names(cells.row.values)}. "
            f"Name it {next(iter(self.layouts.mapped.get(role, ())), usual)!r}, "
            f'or give the source columns = {{{role} = "NAME"}}'
        )


def _read_answer(cells: RoleCells, prompt: str, checks: AnswerChecks) -> Any:
    answer, column = cells.values["answer"], cells.columns.get("answer", "")
    if not isinstance(answer, str):
        return answer
    if column == "reward_model.ground_truth" and answer.startswith('["'):  # a list of right answers, as JSON
        return unpack(answer)
    if answer.endswith(")") and (number := _UNIT_IN_BRACKETS.fullmatch(answer)):
        answer = number[1]
    return checks.read(answer, prompt, column, cells.row)


def _gather_columns(cells: RoleCells, turns: list[Turn], is_chat: bool, checks: AnswerChecks) -> dict[str, Any]:
    if cells.values.get("task_type") == OWN_REWARDS:
        info = read_object(cells.values.get("verification_info"))
        if info.keys() != {"prompt", "columns"} or not isinstance(info["columns"], dict):
            raise ValueError("`verification_info` must hold `prompt` and `columns`")
        return info
    if isinstance(answer := cells.values.get("answer"), str):
        checks.check_cell(answer.strip(), turns[-1][1], cells.columns.get("answer", ""), cells.row)
    prompt = prompts.spell_turns(turns)["messages"] if is_chat else turns[-1][1]
    return {"prompt": prompt, "columns": export_columns(cells.row)}
