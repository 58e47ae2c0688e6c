"""Oversized files, each read by a process that has 1 GiB of address space and little CPU time."""

import gzip
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

# Forks for each path that it is given, which saves the imports, and reports what the child printed and its status.
READER = """
import os, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from prime_common.environments import read_problems
from prime_common.errors import PrimeError
from prime_common.runtime.config import read_toml
for line in sys.stdin:
    if os.fork() == 0:
        path = Path(line.strip())
        try:
            print(len(read_toml(path) if path.suffix == ".toml" else read_problems(path, "own" in path.name)), "loaded")
        except PrimeError as error:
            print(error)
        sys.stdout.flush()
        os._exit(0)
    print("status", os.wait()[1], flush=True)
"""
ROW = b'{"question": "a", "answer": 1}\n'
KEYS = [f"k{number}" for number in range(100_000)]


def bomb(start, filling, mebibytes):
    return gzip.compress(start) + gzip.compress(filling * (2**20 // len(filling))) * mebibytes


def parquet(copies, text):
    questions = pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, copies), [text])
    sink = pyarrow.BufferOutputStream()
    table = pyarrow.table(
        {"question": pyarrow.repeat("a", copies), "answer": pyarrow.repeat(1, copies), "x": questions}
    )
    pyarrow.parquet.write_table(table, sink, compression="zstd", store_schema=False, write_statistics=False)
    return sink.getvalue().to_pybytes()


CASES = {
    "one-line.gz": (lambda: bomb(b'{"question": "', b"a", 8000), "the line is over 512 MiB"),
    "short-line.gz": (lambda: bomb(b"question,answer\n", b"a", 400), "unpacks to over"),
    "rows.gz": (lambda: bomb(b"", ROW, 8000), "unpacks to over"),
    "blank-json.gz": (lambda: bomb(ROW, b"\n", 8000), "unpacks to over"),
    "blank-csv.gz": (lambda: bomb(b"question,answer\n", b"\r", 100), "unpacks to over"),
    "objects.gz": (lambda: bomb(b'{"question": [', b"{}, ", 120), "does not fit in memory"),
    "empty-rows.gz": (lambda: bomb(b"", b"{}", 20), "Over 10,000 rows are not usable"),
    "empty-arrays.gz": (lambda: bomb(b"", b"[]", 100), "each row must be a JSON object"),
    "keys.jsonl": (lambda: json.dumps(dict.fromkeys(["question", "Question", *KEYS])).encode(), "over 4096 columns"),
    "columns.csv": (lambda: ",".join(["question", "answer", *KEYS]).encode() + b"\na,1\n", "over 4096 columns"),
    "own-keys.jsonl": (lambda: "".join(f'{{"prompt": "a", "{k}": 1}}' for k in KEYS).encode(), "over 4096 columns"),
    "deep.json": (lambda: b'{"question": ' + b"[" * 10**6, "nesting is too deep"),
    "own-deep.json": (lambda: b'{"prompt": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}", "over 100 levels"),
    "rows.parquet": (lambda: parquet(3 * 10**6, "a"), "unpacks to over"),
    "copies.parquet": (lambda: parquet(1000, "a" * 2**24), "unpacks to over"),
    "brackets.toml": (lambda: b"[run]\nx = " + b"[" * 10**5, "nested too deeply"),
    "dots.toml": (lambda: b"[run]\n" + b"a." * 10**5 + b"a = 1", "nested too deeply"),
    "large.toml": (lambda: b"#" * 2**21, "over 1 MiB"),
    "real-tests.gz": (
        lambda: (
            bomb(b'{"prompt": "Add.", "test_cases": {"outputs": ["1"], "inputs": ["', b"1 ", 60)
            + gzip.compress(b'"]}}')
        ),
        "1 loaded",
    ),
}


@pytest.fixture(scope="module")
def reader():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", READER], text=True, **pipes) as process:
        yield process


@pytest.mark.parametrize("name", CASES)
def test_a_limit_applies_before_memory_or_time_runs_out(reader, tmp_path, name):
    make, message = CASES[name]
    (tmp_path / name).write_bytes(make())
    print(tmp_path / name, file=reader.stdin, flush=True)
    output = ""
    for line in reader.stdout:
        output += line
        if line.startswith("status "):
            break
    assert output.endswith("status 0\n"), output
    assert message in output
