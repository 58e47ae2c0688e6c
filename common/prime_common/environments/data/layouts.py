"""Which columns of a row play which role."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from prime_common.environments.data.cells import find_cell, is_blank
from prime_common.environments.data.rows import Row, fold_name
from prime_common.environments.data.source import Role, Source

# A row that has one of these columns must fill one.
MAIN_QUESTIONS = ("messages", "conversations", "prompt", "problem", "question")
QUESTIONS = (*MAIN_QUESTIONS, "problem_statement", "problem_description", "question_content", "question_stem", "query")
CONTEXTS = ("context", "body", "passage", "paragraph", "story", "article", "background", "scenario", "premise", "table")
# Beside a main question, these as often hold a solution or a remark, so they are not given to the model.
_VAGUE = ("text", "description")
_PROMPTS = (*QUESTIONS, "instruction", "input", *_VAGUE)
_READING_ORDER = (*QUESTIONS[:2], "instruction", "prompt", *CONTEXTS, *QUESTIONS[3:], *_VAGUE, "input", "starter_code")

# For each of these roles, the first column that is not blank is used.
_COLUMNS: dict[Role, tuple[str, ...]] = {
    "answer": (
        *("ground_truth", "final_answer", "expected_answer", "answer", "answers.text", "answers", "gold"),
        *("reward_model.ground_truth", "correct_answer", "answer_key", "solution"),
    ),
    "choices": ("choices", "options", "answer_choices", "endings"),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "id": ("problem_id", "task_id", "id"),
    "task_type": ("task_type",),
    "verification_info": ("verification_info",),
    "tests": ("test", "tests", "test_list", "test_cases", "input_output"),
    "entry_point": ("entry_point",),
}
# These often mean something else, so they count only in a source with no other answer column.
_LOOSE_ANSWERS = ("target", "output")
_CHOICE_ANSWERS = ("answer_index", "answer_idx", "correct_option", "correct", "label")
_TEST_SETUP = ("test_imports", "test_setup_code", "test_setup")
_OPTION = re.compile(r"(?P<family>(?:option|choice|answer|ending|opt|op|sol)_?|)(?P<mark>[a-j]|\d\d?)")
_DISTRACTOR = re.compile(r"(?:distractor|incorrect_answer|wrong_answer)_?\d")


class ColumnLayout(NamedTuple):
    """Folded column names, of which a row has at least the part before any dot."""

    single: list[tuple[Role, str]]
    parts: list[str]  # of the prompt, in reading order
    required: list[str]  # one of these parts must not be blank
    options: list[str]  # one column for each choice
    options_need_letter: bool
    distractors: list[str]  # wrong answers, which make choices together with the right one
    loose_answers: list[str]
    choice_answers: list[str]
    test_setup: list[str]
    has_answer: bool
    may_have_choices: bool


class RoleCells:
    """A row's value for each role, and the column that it came from."""

    def __init__(self, row: Row, layout: ColumnLayout, may_guess_answer: bool) -> None:
        self.row, self.layout, self._may_guess_answer = row, layout, may_guess_answer
        self.values: dict[Role, Any] = {}
        self.columns: dict[Role, str] = {}
        self._take(layout.single)

    def guess_answer(self, names: list[str]) -> None:
        if self._may_guess_answer:
            self._take([("answer", name) for name in names])

    def filled(self, names: list[str]) -> dict[str, Any]:
        return {name: value for name in names if not is_blank(value := find_cell(self.row.values, name))}

    def _take(self, candidates: list[tuple[Role, str]]) -> None:
        for role, name in candidates:
            if role not in self.values and not is_blank(value := find_cell(self.row.values, name)):
                self.values[role], self.columns[role] = value, name


class Layouts:
    """Applies a source's column map, and the usual names for the roles that it leaves out."""

    def __init__(self, source: Source) -> None:
        self.mapped: dict[Role, tuple[str, ...]] = {
            role: tuple(fold_name(name) for name in ([names] if isinstance(names, str) else names) if name)
            for role, names in source.columns.items()
        }
        self._taken = {name for role, names in self.mapped.items() if role != "id" for name in names}
        self._cached_plan = lru_cache(256)(self._plan)

    def plan(self, values: dict[str, Any]) -> ColumnLayout:
        return self._cached_plan(tuple(values), isinstance(values.get("question"), dict))

    def names(self, role: Role) -> tuple[str, ...]:
        return self._choose(role, _PROMPTS if role == "prompt" else _COLUMNS[role])

    def rank(self, names: Collection[str]) -> int:
        """How much these look like the columns of problems, from 0 (no prompt) to 4 (a main question and an answer)."""
        prompts = _present(self.names("prompt"), names)
        if not prompts:
            return 0
        is_main = "prompt" in self.mapped or prompts[0] in MAIN_QUESTIONS
        graders = (*self.names("answer"), *_LOOSE_ANSWERS, *self.names("tests"), *self.names("verification_info"))
        return 1 + is_main + 2 * bool(_present(graders, names))

    def _choose(self, role: Role, usual: Iterable[str]) -> tuple[str, ...]:
        return self.mapped.get(role, tuple(name for name in usual if name not in self._taken))

    def _plan(self, names: tuple[str, ...], question_has_fields: bool) -> ColumnLayout:
        free = [name for name in names if name not in self._taken]
        choices = self.mapped.get("choices")
        options = _find_options(free) if choices is None else _present(choices, names) if len(choices) > 1 else []
        roles = [role for role in _COLUMNS if role != "choices" or len(choices or ()) < 2]
        context = _present(self.mapped.get("context", ()), names)
        required = _present(self.names("prompt"), names)
        if "prompt" in self.mapped:
            parts = context + required
        else:
            main = [name for name in required if name in MAIN_QUESTIONS]
            required = main or [name for name in required if name not in _VAGUE] or required
            left_out = (_VAGUE if main else ()) + (CONTEXTS if "context" in self.mapped else ())
            parts = context + [name for name in _present(_READING_ORDER, free) if name not in left_out]
        single = [(role, name) for role in roles for name in _present(self.names(role), names)]
        if question_has_fields and choices is None:  # the original files of ARC and CommonsenseQA
            single.append(("choices", "question.choices"))
        distractors = sorted(filter(_DISTRACTOR.fullmatch, free)) if choices is None else []
        return ColumnLayout(
            single=single,
            parts=parts,
            required=required,
            options=options,
            options_need_letter=choices is None and options[:1] == ["a"],
            distractors=distractors,
            loose_answers=[] if "answer" in self.mapped else _present(_LOOSE_ANSWERS, free),
            choice_answers=[] if "answer" in self.mapped else _present(_CHOICE_ANSWERS, free),
            test_setup=_present(self._choose("test_setup", _TEST_SETUP), names),
            has_answer="answer" in dict(single),
            may_have_choices=bool(options or distractors or "choices" in dict(single)),
        )


def names_a_part(name: str) -> bool:
    """Whether a column of this name may well hold a part of the problem."""
    return name in (
        *_READING_ORDER,
        *_COLUMNS["choices"],
        "a",
        "b",
        "c",
        "d",
        "hint",
        "tools",
        "image",
        "images",
        "figure",
    )


def _present(wanted: Iterable[str], names: Collection[str]) -> list[str]:
    return [name for name in wanted if name in names or name.partition(".")[0] in names]


def _find_options(names: Iterable[str]) -> list[str]:
    """A run of columns such as A, B, C or option_1, option_2."""
    families: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_OPTION.fullmatch, names)):
        families.setdefault(match["family"], {})[match["mark"]] = match[0]
    for family, marks in sorted(families.items(), reverse=True):
        # Columns such as answer_1 and answer_2 are more often attempts than choices.
        numbered = [] if family in ("", "answer", "answer_") else [list(map(str, range(n, 27))) for n in (0, 1)]
        for run in [list("abcdefghij"), *numbered]:
            if len(marks) > 1 and marks.keys() == set(run[: len(marks)]):
                return [marks[mark] for mark in run[: len(marks)]]
    return []
