import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from structlog.testing import capture_logs

from prime_common.environments import read_problems, summarize, write_problems
from prime_common.environments.data import json_objects
from prime_common.errors import PrimeError

PAIRS = [
    ("Zo\u00eb has 9 eggs, and buys 9; how many now?", "18"),
    ('Halve 5.\nGive the "exact" value.', "2.5"),
    ("What is 50 times 25?", "1250"),
    ("Simplify $\\sqrt{12}$.", "2\\sqrt{3}"),
]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(delimiter=",", header=("question", "answer"), pairs=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *pairs])
    return text.getvalue()


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def with_answers(*answers):
    return lines({"question": question, "answer": answer} for (question, _), answer in zip(PAIRS, answers, strict=True))


SAME_PROBLEMS = {
    "gzip": gzip.compress(lines(RECORDS).encode()),
    "bom-crlf-blank": "\ufeff\n" + lines(RECORDS).replace("\n", "\r\n\r\n"),
    "utf-16": lines(RECORDS).encode("utf-16"),
    "array": json.dumps(RECORDS),
    "indented-array": json.dumps(RECORDS, indent=2),
    "wrapped-array": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "parquet": parquet(RECORDS),
    "csv": table(),
    "tsv": table("\t"),
    "semicolons": "sep=;\n" + table(";"),
    "windows-1252": table().replace("\n", "\r\n").encode("cp1252"),
    "title-and-blank-rows": "Question\nSpring term,\n,\n" + table() + ",\n\n",
    "header-case": table(header=(" Problem ", "FINAL ANSWER")),
    "fenced": f"```json\n{lines(RECORDS)}```\n",
    "fenced-csv": f"```csv\n{table()}```\n",
    "wide-digits-and-hard-spaces": with_answers("\uff11\uff18", 2.5, 1250, "2\\sqrt{3}").replace("t is", "t\u00a0is"),
    "joined-files": table(pairs=PAIRS[:2]) + "\ufeff" + table(pairs=PAIRS[2:]),
    "numbers": with_answers(18.0, 2.5, 1250, "2\\sqrt{3}"),
    "spelled-numbers": with_answers(" +18", "2.50", "1,250", ["2\\sqrt{3}"]),
    "worked-solutions": with_answers("9+9\n#### 18", "Half.\nA: 2.5", "#### 1,250", "So $\\boxed{2\\sqrt{3}}$."),
    "intellect-2": parquet(
        [
            {
                "problem_id": f"p{index}",
                "prompt": question,
                "task_type": "verifiable_math",
                "verification_info": json.dumps({"ground_truth": answer}),
                "solve_rate": 0.25,
            }
            for index, (question, answer) in enumerate(PAIRS)
        ]
    ),
    "chat": lines(
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in PAIRS
    ),
    "chat-in-a-cell": table(
        header=("prompt", "answer"),
        pairs=[(json.dumps([{"role": "user", "content": question}]), answer) for question, answer in PAIRS],
    ),
}


@pytest.mark.parametrize("name", SAME_PROBLEMS)
def test_the_same_problems_give_the_same_digest(read, name):
    problems = read(SAME_PROBLEMS[name])
    assert [(each.messages[0].content, each.verification_info["ground_truth"]) for each in problems] == PAIRS
    assert summarize(problems) == summarize(read(lines(RECORDS))) | {"task_types": {"verifiable_math": 4}}


def test_the_digest_covers_prompts_answers_and_order(read):
    variants = [RECORDS, RECORDS[::-1], *([RECORDS[0] | {name: "7"}, *RECORDS[1:]] for name in ("question", "answer"))]
    assert len({summarize(read(lines(records)))["digest"] for records in variants}) == 4


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_rows_may_span_reads(read, monkeypatch, chunk):
    monkeypatch.setattr(json_objects, "_CHUNK", chunk)
    assert list(read(json.dumps(RECORDS, indent=1))) == list(read(lines(RECORDS)))


def test_a_column_map_reaches_into_nested_fields(read):
    records = [{"Task": question, "reward_model": {"gold": answer}, "answer": "decoy"} for question, answer in PAIRS]
    problems = read(parquet(records), columns={"prompt": "task", "answer": "reward_model.gold"})
    assert summarize(problems) == summarize(read(lines(RECORDS)))


def test_options_settle_what_is_ambiguous(read):
    text = "question;answer\n\u0421\u043a\u043e\u043b\u044c\u043a\u043e?;1.250,5\n"
    (problem,) = read(text.encode("cp1251"), encoding="cp1251", decimal_mark=",")
    assert (problem.messages[0].content, problem.verification_info) == (text[16:24], {"ground_truth": "1250.5"})


def test_a_float32_answer_keeps_its_short_form(read):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"question": ["?"], "answer": pyarrow.array([0.1], "float32")}), file)
    assert read(file.getvalue())[0].verification_info == {"ground_truth": "0.1"}


def test_lines_that_are_not_rows_are_logged(read):
    with capture_logs() as logs:
        read("My title\n" + table() + "question,answer\n")
    assert [entry["event"] for entry in logs] == [
        "lines above the header are not rows",
        "a repeated header is not a row",
    ]


def test_bad_rows_are_skipped_only_on_request_and_are_counted(read):
    with capture_logs() as logs:
        assert len(read(table() + "a,\n,1\n", skip_bad_rows=True)) == 4
    assert [(entry["log_level"], entry["rows"]) for entry in logs] == [("warning", 2)]


def test_code_layouts(read):
    cases = {"inputs": ["1\n" * 2000], "outputs": ["2"]}
    info = json.dumps({"test_cases": json.dumps(cases)})
    problems = read(
        lines(
            [
                {"prompt": "a", "task_type": "prime_rl_code", "verification_info": info},
                {"question": "b", "input_output": json.dumps(cases)},
                {"prompt": "c", "test_list": ["assert f(1)", "assert f(2)"]},
                {"task_id": "T/1", "prompt": "def f():\n", "entry_point": "f", "test": "def check(f): assert f()"},
            ]
        )
    )
    assert summarize(problems)["task_types"] == {"prime_rl_code": 4}
    assert [problem.id for problem in problems] == ["0", "1", "2", "T/1"]
    assert [problem.verification_info for problem in problems] == [
        {"test_cases": cases},
        {"test_cases": cases},
        {"test": "assert f(1)\nassert f(2)"},
        {"test": "def check(f): assert f()", "entry_point": "f", "starter": "def f():"},
    ]


@pytest.mark.parametrize("name", ["kept.jsonl", "kept.jsonl.gz"])
def test_written_problems_read_back_the_same(read, tmp_path, name):
    problems = read(lines([*RECORDS, {"system": "Be kind.", "prompt": "c", "tests": "assert f(1)"}]))[1:]
    write_problems(tmp_path / name, problems)
    assert list(read_problems(tmp_path / name)) == problems
    assert summarize(read_problems(tmp_path / name)) == summarize(problems)


GOOD = lines(RECORDS[:1])
FAULTS = {
    "holds no problems": "\n",
    r"line 2: the answer \(column 'answer'\) is empty": GOOD + '{"question": "a", "answer": null}',
    r"line 3: the prompt \(column 'question'\) is empty": "question,answer\na,1\n,2\n",
    "line 1: no column holds the prompt; the columns are 'q', 'a'": '{"q": "a", "a": 1}',
    "line 2: no column holds the answer": "question\nHow many?\n",
    "7 rows are not usable": "question,answer\n" + "a,\n" * 7,
    "line 2: this row is not valid JSON.*backslash twice": GOOD + '{"question": "\\sqrt 4", "answer": 2}',
    "line 1: the answer has a control character": '{"question": "a", "answer": "\\frac12"}',
    "line 2: this row is not valid JSON": GOOD + '{"question": "a", "answer": 1\n' + GOOD,
    "line 2: the file ends in the middle": GOOD + '{"question": "a',
    "the file ends in the middle": json.dumps(RECORDS)[:-1],
    "line 2: each row must be a JSON object": GOOD + "null\n",
    "line 1: it has a broken Unicode character": '{"question": "\\ud800", "answer": 1}',
    "line 2: the row has 3 cells, but the header has 2": "question,answer\nAdd 1,2,3\n",
    "line 2: a quoted cell is not closed": 'question,answer\n"a,1\nb,2\n',
    "more than one column is named 'answer'": "question,Answer,answer\na,1,2\n",
    "no header with a known column": "What is 1 + 1?,2\n",
    "line 2: the answer '2,5' is ambiguous": "question;answer\na;2,5\n",
    "line 2: a spreadsheet seems to have changed the answer": "question,answer\na,02-Jan\n",
    "line 2: the answer 'NaN' marks a missing value": "question,answer\na,NaN\n",
    "line 2: the answer .* may be a negative number": "question,answer\na,(7)\n",
    "not valid utf-8 text near .*Zo": (GOOD * 3000).encode() + GOOD.encode("cp1252"),
    "worked solution with no final answer": lines([{"question": "a", "answer": "She has 9 eggs.\nSo she has 18."}]),
    "No environment grades the task type 'poetry'": lines([RECORDS[0] | {"task_type": "poetry"}]),
    "`verification_info` is not valid JSON": lines([{"prompt": "a", "verification_info": "{'ground_truth': 1}"}]),
    "two lists of the same length": lines([{"prompt": "a", "test_cases": {"inputs": [], "outputs": []}}]),
    "any program would pass": lines([{"prompt": "a", "test": "f(1)"}]),
    "role 'robot'": lines([{"messages": [{"role": "robot", "content": "a"}], "answer": 1}]),
    "damaged gzip": gzip.compress(lines(RECORDS).encode())[:-12],
    "damaged Parquet": parquet(RECORDS)[:-20],
    "Save the sheet as CSV": b"PK\x03\x04",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_the_row_and_the_cause(read, message):
    with pytest.raises(PrimeError, match=message):
        read(FAULTS[message])


def test_a_missing_file_is_not_looked_up_on_the_hub():
    with pytest.raises(PrimeError, match="No such file"):
        read_problems("no-such-folder/problems.jsonl")


def test_public_sets_are_recognised(public_data):
    problems = read_problems(public_data / "gsm8k_test_300.jsonl")
    assert summarize(problems)["task_types"] == {"verifiable_math": 300}
    assert all(problem.verification_info["ground_truth"].lstrip("-").isdigit() for problem in problems)
