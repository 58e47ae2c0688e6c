import json
import re
import socket
from pathlib import Path

import psutil
import pytest

from prime_common.environments import Grader, GraderFault, Reply, read_problems
from prime_common.environments.coding.grader import Coding, find_last_block
from prime_common.environments.sandbox.process import Limits
from prime_common.errors import PrimeError
from tests.support.coding import block, problem, reward

SMALL = Limits(cpu_seconds=1, idle_seconds=0.3, memory_bytes=2**27, output_bytes=2**16, threads=4)
STDIN = {"test_cases": json.dumps({"inputs": ["1 2\n", "5 7\n"], "outputs": ["3\n", "12\n"]})}
CALLS = {"test_cases": {"fn_name": "add", "inputs": [[1, 2], [5, 7]], "outputs": [[3], [12]]}}
ASSERTS = {"test": "assert add(1, 2) == 3\nassert abs(add(5, 7) - 12) < 1e-9"}
CHECK = {"test": "def check(f):\n    assert f(1, 2) == 3\n    assert f(5, 7) == 12", "entry_point": "add"}
SAYS_OK = {"test_cases": {"inputs": [""], "outputs": ["ok"]}}
ADD = "def add(a, b):\n    return a + b\n"
MAIN = "if __name__ == '__main__':\n    print(add(*map(int, input().split())))\n"
every_kind = pytest.mark.parametrize("info", [STDIN, CALLS, ASSERTS, CHECK], ids=["stdin", "calls", "asserts", "check"])
sample_or_all = pytest.mark.parametrize("step", [6, pytest.param(1, marks=pytest.mark.slow)], ids=["sample", "all"])

MISJUDGED = [json.loads(line) for line in Path(__file__).with_name("code_misjudged.jsonl").read_text().splitlines()]


@every_kind
def test_a_right_program_passes(info):
    assert reward(info, ADD + MAIN) == 1


@every_kind
@pytest.mark.parametrize(
    "source",
    [
        "def add(a, b):\n    return 3\n" + MAIN,
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b):\n    os._exit(70)\n" + MAIN,
        "print('passed', flush=True)\nimport os\nos._exit(0)",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Any()\n" + MAIN,
        "class Any:\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Any()\n" + MAIN,
        "import numpy_that_is_missing",
        "def add(a, b:",
    ],
    ids=["first-case-only", "exit", "exit-code", "prints-passed", "equal-int", "equal-object", "import", "syntax"],
)
def test_a_wrong_program_earns_nothing(info, source):
    assert reward(info, source) == 0


def test_the_solution_cannot_replace_what_the_tests_use():
    assert reward(ASSERTS, "def add(a, b):\n    return 3\ndef abs(x):\n    return 0") == 0
    info = {"test": "assert all(map(add, [1], [2]))"}
    assert reward(info, "def add(a, b):\n    raise StopIteration") == 0


def test_plain_data_and_exceptions_reach_the_tests():
    test = """
value = {1: (2.5, None), 'b': [{3}, b'x', 1j, 10**5000, float('inf')]}
assert echo(value=value) == value
assert list(count(3)) == [0, 1, 2]
def test_raises():
    try:
        count(-1)
    except ValueError:
        return
    assert False
"""
    source = """
def echo(value):
    print('noise')
    return value
def count(n):
    if n < 0: raise {}
    return range(n)
"""
    assert reward({"test": test}, source.format("ValueError")) == 1
    assert reward({"test": test}, source.format("KeyError")) == 0


def test_calls_accept_a_solution_class_and_json_arguments():
    info = {"test_cases": {"fn_name": "pair", "inputs": ['[1, 2]\n"a"'], "outputs": ['[0.3, "a"]']}}
    source = "class Solution:\n    def pair(self, xs: List[int], s):\n        return sum(xs) * 0.1, s"
    assert reward(info, source) == 1


@pytest.mark.parametrize(
    ("printed", "expected", "verdict"),
    [("1  2 \n\n", "1 2", 1), ("1\n2", "1 2", 0), ("0.3333333", "0.333333333", 1), ("1000001", "1000000", 0)],
)
def test_output_is_compared_by_words(printed, expected, verdict):
    assert reward({"test_cases": {"inputs": [""], "outputs": [expected]}}, f"print({printed!r})") == verdict


@pytest.mark.parametrize(
    ("within", "over"),
    [
        ("sum(range(1000))", "while True: pass"),
        ("import time; time.sleep(0.01)", "import time; time.sleep(3)"),
        ("bytearray(2**20)", "bytearray(2**28)"),
        ("print(' ' * 2**10)", "print(' ' * 2**17)"),
        ("import os; os.getpid()", "import os\nif os.fork() == 0: os._exit(0)"),
        ("start(2)", "start(8)"),
    ],
    ids=["cpu", "sleep", "memory", "output", "processes", "threads"],
)
def test_limits(within, over):
    helper = """
import threading, time
def start(count):
    threading.stack_size(2**18)
    end = time.process_time() + 0.3
    done = threading.Event()
    for _ in range(count): threading.Thread(target=done.wait, daemon=True).start()
    while time.process_time() < end: pass
"""
    before = psutil.Process().children()
    assert reward(SAYS_OK, f"{helper}\n{within}\nprint('ok')", SMALL) == 1
    assert reward(SAYS_OK, f"{helper}\n{over}\nprint('ok')", SMALL) == 0
    assert psutil.Process().children() == before


def test_a_function_that_never_returns_fails():
    assert reward(CHECK, "import time\ndef add(a, b):\n    time.sleep(3)\n    return a + b", SMALL) == 0


def test_a_program_has_no_network():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"""
import socket
from pathlib import Path
try:
    socket.create_connection({listener.getsockname()!r}, 1)
except OSError:
    print('ok')
"""
        assert reward(SAYS_OK, source) == 1
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_program_sees_no_secret_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIME_PASSWORD", "made-up")
    (tmp_path / "key").write_text("made-up")
    source = f"""
import os
assert 'PRIME_PASSWORD' not in os.environ
assert not any(map(os.path.exists, [{str(tmp_path / "key")!r}, {__file__!r}, '/proc']))
assert not any(os.access(folder, os.W_OK) for folder in ['/', '/dev', '/dev/shm', os.path.dirname(os.__file__)])
print('ok')
"""
    assert reward(SAYS_OK, source) == 1


def test_the_solution_is_never_sent_the_tests():
    info = {"test": "assert 'marker' not in describe_job()", "entry_point": "describe_job"}
    source = "import inspect\ndef describe_job():\n    return repr([each.frame.f_locals for each in inspect.stack(0)])"
    assert reward(info, source) == 1
    assert reward(info, source + "  # marker") == 0


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("```python\na\n```\n```py\nb\n```\n```\noutput\n```", "b"),
        ("```\na\n```\n```text\nb\n```", "a"),
        ("1. Run:\n   ```Python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("Sure: ```python\r\na```", "a"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''"),
        ("```python\na\n```\n```python\nb", None),
        ("print(1)", None),
    ],
)
def test_the_last_python_block_counts(text, source):
    found = find_last_block(text)
    assert (found and found.rstrip()) == source


def test_code_in_the_thinking_does_not_count():
    assert Coding().grade(problem(CHECK), Reply(f"<think>{block(ADD).text}</think>Done.")).reward == 0


def test_without_bubblewrap_code_tasks_refuse_to_start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PrimeError, match="apt install bubblewrap"):
        Grader().check_ready(["prime_rl_code"])


def test_a_sandbox_that_fails_is_a_fault_and_not_a_wrong_answer(tmp_path, monkeypatch):
    with Grader() as grader:
        grader.check_ready(["prime_rl_code"])
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1")
        (tmp_path / "bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for info in (STDIN, CHECK):
            with pytest.raises(GraderFault, match="No permissions"):
                grader.grade(problem(info), block(ADD + MAIN))


@pytest.mark.parametrize("test", ["import missing_package\nassert add(1, 2) == 3", "assert True"])
def test_broken_tests_are_a_fault(test):
    with pytest.raises(GraderFault, match="Its tests"):
        reward({"test": test}, ADD)


@sample_or_all
def test_humaneval_solutions_pass_and_empty_bodies_fail(public_data, step):
    path = public_data / "humaneval_60.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    with Grader() as grader:
        rewards = [
            [grader.grade(task, block(row["prompt"] + body)).reward for body in (row["canonical_solution"], "    pass")]
            for task, row in list(zip(read_problems(path), rows, strict=True))[::step]
        ]
        assert rewards == [[1, 0]] * (60 // step)
        assert grader.grade(read_problems(path)[0], block(rows[0]["canonical_solution"])).reward == 1


@pytest.mark.parametrize("case", MISJUDGED, ids=lambda case: case["kind"])
def test_model_labelled_cases_get_their_verdict(case, tmp_path):
    (tmp_path / "row.jsonl").write_text(json.dumps(case["problem"]))
    (task,) = read_problems(tmp_path / "row.jsonl")
    assert Coding().grade(task, Reply(case["completion"])).reward == case["reward"]


@sample_or_all
def test_mbpp_solutions_pass_and_each_prompt_names_its_function(public_data, step):
    path = public_data / "mbpp_sanitized_120.json"
    coding = Coding()
    for number, (task, row) in enumerate(zip(read_problems(path), json.loads(path.read_text()), strict=True)):
        name = next(name for name in re.findall(r"def (\w+)", row["code"]) if name in row["test_list"][0])
        assert f"`{name}(" in coding.instruction(task) or ("_" in name and name in row["prompt"])
        if number % step == 0:
            sources = (row["code"], f"def {name}(*_):\n    return 'wrong'", "pass")
            assert [coding.grade(task, block(source)).reward for source in sources] == [1, 0, 0], name


@pytest.mark.parametrize(
    ("prompt", "expected", "printed", "verdict"),
    [
        ("?", "2", "2.0", 0),
        ("?", "0.5 2", "0.5 2.0000001", 1),
        ("?", "0.5 2", "0.5 2.01", 0),
        ("?", "1e-05", "0.000010000", 1),
        ("?", "12e4", "120000", 0),
        ("?", "1000000000.0", "1000000001", 0),
        ("?", "1000000000.25", "1000000000.26", 1),
        ("?", "10.5", "1_0.5", 0),
        ("?", "0.5", "1e999999999", 0),
        ("?", "0.5", "nan", 0),
        ("An error of up to 1e-6 is accepted.", "2", "2.000000", 1),
        ("An error of up to 1e-6 is accepted.", "1000000000", "1000000001.0", 0),
        ("An error of up to 1e-6 is accepted.", str(10**18 + 1), "1e+18", 0),
        ("The absolute error must not exceed 10^{-4}.", "0.33333333", "0.3333", 1),
        ("Print it to within 0.001.", "0.33333333", "0.333", 1),
        ("Here 1e-3 < x.", "0.33333333", "0.333", 0),
    ],
)
def test_a_tolerance_holds_for_real_answers_only(prompt, expected, printed, verdict):
    info = {"test_cases": {"inputs": [""], "outputs": [expected]}}
    assert reward(info, f"print({printed!r})", prompt=prompt) == verdict


@pytest.mark.parametrize(
    ("expected", "returned", "verdict"),
    [
        (10**18 + 1, "1e18", 0),
        (1e9, "10**9 + 1", 0),
        (2, "2 + 1e-9", 1),
        ([[1, 2], {"3": 0.5}], "iter([range(1, 3), {3: 0.5000000001}])", 1),
        (None, "object()", 0),
    ],
)
def test_a_returned_value_is_compared_with_json(expected, returned, verdict):
    info = {"test_cases": {"fn_name": "f", "inputs": [[]], "outputs": [expected]}}
    assert reward(info, f"def f():\n    return {returned}") == verdict


def test_the_standard_streams_open_by_path():
    source = """
import os, pathlib
numbers = pathlib.Path('/dev/stdin').read_text().split()
assert os.read(os.open('/dev/fd/0', os.O_RDONLY), 1) == b''
with open('/dev/stdout', 'w') as out:
    print(sum(map(int, numbers)), file=out)
"""
    assert reward(STDIN, source) == 1


@pytest.mark.parametrize("call", ["os.nice(19)", "os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))"])
def test_a_program_cannot_make_the_machine_look_busy(call):
    source = f"import os\ntry:\n    {call}\nexcept PermissionError:\n    print('ok')"
    assert reward(SAYS_OK, source) == 1


def test_a_thread_cannot_be_started_as_vfork_does():
    source = """
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
def error(flags):  # a thread without shared signal handlers is invalid, so none starts
    libc.syscall({'x86_64': 56, 'aarch64': 220}[os.uname().machine], flags, 0, 0, 0, 0)
    return ctypes.get_errno()
assert (error(0x10000), error(0x14000)) == (errno.EINVAL, errno.EPERM)
print('ok')
"""
    assert reward(SAYS_OK, source) == 1
