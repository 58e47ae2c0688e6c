"""The bridge on both releases of verifiers. `make test-verifiers` sets up their venvs, and runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

from prime_common.environments import Dataset, DataSettings, GraderFault, Prompter, RewardError, Source, read_problems
from prime_common.environments.bridge import sidecar
from prime_common.environments.bridge.environment import Bridge
from prime_common.environments.bridge.installation import read_pin, set_up
from prime_common.environments.episodes.interface import LostToAnother
from prime_common.environments.episodes.play import NotReplayed, Play
from prime_common.errors import Cancelled, FatalError, PrimeError
from prime_common.protocol.episode import EpisodeLimits
from prime_common.protocol.signing import Key
from prime_common.runtime.config import load_section
from prime_trainer.cli import app
from prime_trainer.cli.options import read_job
from prime_trainer.preparing import prepare_run
from prime_validator.sidecars import find_sidecars
from tests.support.namespaces import Host, NotPermitted
from tests.support.sidecars import FOLDER, ask_verifiers, needs_sidecars, source
from tests.support.tiny import cached_tiny_model
from tests.support.training import write_config

pytestmark = needs_sidecars
SEED, STOP, KEY = "0x" + "11" * 32, 0, Key(b"\x11" * 32)
TEMPLATE = """\
{%- if tools %}<|im_start|>system {{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}<|im_start|>assistant """


class Table:
    """Plays scripted turns. A turn is a text, or a tool's name and its arguments."""

    def __init__(self, folder):
        letters = ["<|im_end|>", "<|im_start|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "42"]
        self.tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(letters)}, [("4", "2")]))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(letters[:2])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        self.prompter = Prompter(folder)
        sidecars = load_section(FOLDER / "run.toml", "data", DataSettings).sidecars
        self.bridge = Bridge(sidecars, self.prompter, [STOP])

    def encode(self, turn):
        """Letter by letter, which is not how the tokenizer would split "42"."""
        if not isinstance(turn, str):
            turn = f"<tool_call>{json.dumps({'name': turn[0], 'arguments': turn[1]})}</tool_call>"
        return (*(token for letter in turn for token in self.tokenizer.encode(letter).ids), STOP)

    def open(self, name, row=0, turns=8, bridge=None):
        limits = EpisodeLimits(turns=turns, turn_tokens=400, tokens=4000)
        return Play(bridge or self.bridge, limits, [STOP], read_problems(source(name))[row])

    def play(self, name, scripts, between_turns=lambda: None, **options):
        with self.open(name, **options).begin(SEED, len(scripts)) as play:
            while running := play.group.running:
                play.advance([self.encode(scripts[each][len(play.group.episodes[each].turns)]) for each in running])
                between_turns()
            return play.group, play.score()

    def responses(self, episode):
        return [self.tokenizer.decode(list(turn.response), False) for turn in episode.turns[:-1]]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    table = Table(tmp_path_factory.mktemp("model"))
    with table.bridge:
        yield table


def divide(a, b):
    return "divide", {"a": a, "b": b}


def code(door):
    return "facts_code", {"door": door}


@pytest.mark.parametrize(
    ("name", "options", "scripts", "counts"),
    [
        ("say-digit", {"row": 7}, [["it is 7"], ["3"], ["no digit"], [""]], [(1, 0, 0)] * 4),
        (
            "use-tools",
            {},
            [[divide(42, 7), "6"], [divide(1, 0), ("sing", {}), "6"], [divide(42, 7)] * 4, ["42"]],
            [(2, 1, 0), (3, 2, 2), (4, 4, 0), (1, 0, 0)],
        ),
        ("guess-digit", {"row": 2}, [["42"], ["1", "3", "2"], ["0"] * 4], [(1, 0, 0), (3, 0, 0), (4, 0, 0)]),
        (
            "look-up",
            {"row": 9, "turns": 3},
            [[code(10), "420"], [code(0), code(10), "420"], [code(1)] * 3],
            [(2, 1, 0), (3, 2, 1), (3, 3, 0)],
        ),
        ("say-twice", {"row": 2}, [["42", "7"], ["", "2"]], [(2, 0, 0)] * 2),
    ],
)
def test_rewards_are_those_that_verifiers_gives(table, name, options, scripts, counts):
    group, scores = table.play(name, scripts, **options)
    assert [scores.rewards] == ask_verifiers(name, [(options.get("row", 0), scripts)], options.get("turns", 8))
    assert len(set(scores.rewards)) >= min(len(scripts), 3)
    assert [tuple(episode.count().values()) for episode in group.episodes] == counts
    for episode, script in zip(group.episodes, scripts, strict=True):
        assert [turn.sampled for turn in episode.turns] == [*map(table.encode, script)]


def test_the_model_sees_the_tools_and_their_results_as_text(table):
    group, scores = table.play("use-tools", [[divide(42, 7), "6"]])
    prompt, (episode,) = table.tokenizer.decode(list(group.prompt_tokens), False), group.episodes
    assert all(text in prompt for text in ("Divides a by b.", "system Use the tool.", "user What is 42 / 7?"))
    assert table.responses(episode) == ["<|im_start|>tool 6<|im_end|><|im_end|><|im_start|>assistant "]
    assert episode.turns[0].response.count(STOP) == 1
    assert scores.parts["correct"] == scores.parts["used_result"] == (1,)


def test_an_episode_that_a_limit_ends_is_scored(table):
    group, scores = table.play("guess-digit", [["5", "5"], ["5", "0"]], turns=2)
    assert [episode.ended_by for episode in group.episodes] == ["turns", "environment"]
    assert scores.rewards == (-0.25, 0.875)


@pytest.mark.parametrize(
    ("name", "scripts"), [("guess-digit", [["1", "2", "0"], ["0"]]), ("look-up", [[code(1), "4200"]])]
)
def test_a_killed_sidecar_loses_nothing(table, name, scripts):
    killed = set()

    def kill():
        killed.add(pid := table.bridge.sidecar(f"verifiers:{name}").pid)
        os.kill(pid, signal.SIGKILL)

    assert table.play(name, scripts) == table.play(name, scripts, kill)
    assert len(killed) == len(scripts[0])


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("crash", "KeyError: 'a bug'"),
        ("outage", "service is down"),
        ("judge", "needs a network"),
        ("exit", "has died"),
        ("flood", "response of over 4 MiB"),
    ],
)
def test_a_failure_is_never_a_reward(table, turn, cause):
    with pytest.raises(GraderFault, match=cause) as caught:
        table.play("misbehave", [[turn, "end"]])
    assert not isinstance(caught.value, RewardError)


@pytest.fixture
def cramped(table, monkeypatch, request):
    monkeypatch.setattr(sidecar, "MAX_THREADS", 60)
    settings = source("misbehave").verifiers.model_copy(update={"timeout_seconds": request.param, "memory_gib": 1.5})
    with Bridge([settings], table.prompter, [STOP]) as bridge:
        yield bridge


@pytest.mark.parametrize(
    ("turn", "cramped", "cause"),
    [
        ("hang", 3, "no answer in 3 seconds"),
        ("spin", 3, "no answer in 3 seconds"),
        ("hoard", 60, "over 1.5 GiB of memory"),
        ("allocate", 60, "MemoryError"),
        ("multiply", 60, "over 60 processes|Resource temporarily unavailable"),
    ],
    indirect=["cramped"],
)
def test_a_group_that_goes_over_a_limit_costs_no_other(table, cramped, turn, cause):
    with table.open("misbehave", bridge=cramped).begin(SEED, 1) as other:
        other.advance([table.encode("look")])
        with pytest.raises(GraderFault, match=cause):
            table.play("misbehave", [[turn, "end"]], bridge=cramped)
        other.advance([table.encode("end")])
        assert other.score().rewards == (1,)


@pytest.mark.parametrize("cramped", [3], indirect=True)
def test_a_process_that_is_left_computing_is_ended(table, cramped):
    table.play("misbehave", [["leave", "end"]], bridge=cramped)
    running = cramped.sidecar("verifiers:misbehave")
    processes = psutil.Process(running.pid).children(recursive=True)
    assert len(processes) == 3 and not psutil.wait_procs(processes[1:], 120)[1]
    with pytest.raises(LostToAnother, match="while nothing was asked"):
        running.call("close", session=0)


def test_groups_outlast_another_that_kills_their_sidecar_twice(table):
    with ThreadPoolExecutor() as threads:
        killer = threads.submit(table.play, "misbehave", [["exit", "end"]])
        others = [threads.submit(table.play, "misbehave", [["look", "end"]] * 8) for _ in range(3)]
    assert "has died" in str(killer.exception())
    assert [other.result()[1].rewards for other in others] == [(1,) * 8] * 3


def test_closing_ends_a_call_in_progress_and_starts_no_other_sidecar(table):
    bridge = Bridge([source("misbehave").verifiers], table.prompter, [STOP])
    with ThreadPoolExecutor() as threads, bridge:
        hanging = threads.submit(table.open("misbehave", bridge=bridge).begin(SEED, 1).advance, [table.encode("hang")])
        time.sleep(0.5)
    assert isinstance(hanging.exception(), Cancelled)


def test_a_rewritten_history_stops_the_run(table):
    with pytest.raises(RewardError, match=r"(?s)misbehave cannot be trained on.*rewrites its history"):
        table.play("misbehave", [["rewrite", "end"]])


def test_a_response_that_reads_the_clock_is_not_replayed(table):
    group, _ = table.play("misbehave", [["clock", "end"]])
    with table.open("misbehave").resume(group) as play, pytest.raises(NotReplayed):
        play.score()


def test_the_sidecar_has_no_network_and_nothing_of_the_host(table, monkeypatch):
    monkeypatch.setenv("SECRET", "key")
    table.bridge.sidecar("verifiers:misbehave").close()
    look = f"look {FOLDER / 'run.toml'} {FOLDER / 'v3/misbehave.problems.jsonl'} /usr/local/etc /usr/src /etc/passwd"
    group, _ = table.play("misbehave", [[look, "end"], ["try", "end"]])
    assert "(['lo'], False, False, None)" in table.responses(group.episodes[0])[0]
    assert "['vsock', 'memfd', 'namespace']" in table.responses(group.episodes[1])[0]


def test_problems_with_one_prompt_are_split_by_their_rows():
    dataset = Dataset(DataSettings(sources=(source("guess-digit"),), held_out=2), 0)
    held = {problem.id for problem in dataset.held_out}
    assert (len(held), dataset.training_count) == (2, 8)
    assert not held & {dataset.draw(number).problem.id for number in range(16)}


def test_changed_code_or_arguments_are_refused(table):
    settings = source("say-digit").verifiers
    with pytest.raises(FatalError, match="have changed since it was set up"):
        read_problems(Source(verifiers=settings.model_copy(update={"args": {"count": 20}})))
    (file,) = settings.venv.glob("lib/*/site-packages/say_digit.py")
    bridge = Bridge([settings], table.prompter, [STOP])
    kept = file.rename(file.with_suffix(".kept"))  # it may be a hard link into the installer's cache
    try:
        file.write_text(kept.read_text().replace("2.0", "3.0"))
        with pytest.raises(FatalError, match="have changed since it was set up"):
            read_problems(source("say-digit"))
        with pytest.raises(FatalError, match="was replaced while the run was using it"):
            bridge.sidecar(settings.task_type)
    finally:
        kept.replace(file)


def test_only_a_setup_that_may_fetch_has_a_network(table, tmp_path):
    """The "internet" is a server on the loopback of the test's own host."""
    (tmp_path / "rows").write_text('{"question": "a", "answer": "0.5"}\n{"question": "b", "answer": "1"}\n')
    settings = source("misbehave").verifiers.model_copy(update={"name": "download"})
    settings = settings.model_copy(update={"args": {"url": "http://127.0.0.1:8000/rows"}})
    (settings.home / "rows.jsonl").unlink(missing_ok=True)
    try:
        with Host() as host, host.inside():
            handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
            with HTTPServer(("127.0.0.1", 8000), handler) as server:
                threading.Thread(target=server.serve_forever, daemon=True).start()
                with pytest.raises(GraderFault, match="add --fetch"):
                    set_up(settings, FOLDER, fetch=False)
                set_up(settings, FOLDER, fetch=True)
                server.shutdown()
    except NotPermitted as reason:
        pytest.skip(str(reason))
    problem = read_problems(Source(verifiers=settings))[0]
    limits = EpisodeLimits(turns=1, turn_tokens=9, tokens=9)
    with Bridge([settings], table.prompter, [STOP]) as bridge, Play(bridge, limits, [STOP], problem) as play:
        play.begin(SEED, 1).advance([table.encode("hello")])
        assert play.score().rewards == (0.5,)


def configure(folder, name, **data):
    data |= {"sources": [source(name).model_dump(mode="json", exclude_defaults=True)], "held_out": 1}
    run = {"steps": 3, "groups_per_step": 1, "group_size": 3, "max_lag": 0}
    config = write_config(folder, cached_tiny_model(), run=run, data=data, trainer={"eval_samples": 1})
    config.write_text(re.sub(r"(?m)^calibration = .*\n", "", config.read_text()))  # episodes need relative limits
    return config


def run_trainer(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(("name", "replayable"), [("guess-digit", True), ("misbehave", False)])
def test_env_check_says_whether_it_can_be_replayed(tmp_path, name, replayable):
    status, report = run_trainer("env", "check", "--config", configure(tmp_path, name))
    assert (status, report["replayable"], report["episodes"], report["failures"]) == (not replayable, replayable, 8, [])
    assert report["responses"]


def test_a_pool_runs_what_cannot_be_replayed_only_if_its_rules_say_so(tmp_path):
    job = read_job(configure(tmp_path, "misbehave"))
    with pytest.raises(PrimeError, match=r"two different responses.*replayed = false"):
        prepare_run(job, KEY)
    assert not job.run.rules_path.exists()
    rules = prepare_run(read_job(configure(tmp_path, "misbehave", episodes={"replayed": False})), KEY)
    assert not rules.episodes.replayed and rules.grading.verifiers[0].package == "bridge-test-classes"
    assert find_sidecars(rules, tmp_path) == []


@pytest.mark.parametrize("name", ["guess-digit", "say-twice"])
def test_the_tiny_model_trains(tmp_path, name):
    config = configure(tmp_path, name)
    command = [Path(sys.executable).with_name("prime-trainer"), "local", "--config", config, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode and "left out" not in done.stderr, done.stderr
    result, job = json.loads(done.stdout), read_job(config)
    assert result["steps"] == 3
    weights = [
        (Path(folder) / "model.safetensors").read_bytes() for folder in (job.run.base_model_path, result["model"])
    ]
    assert weights[0] != weights[1]
    lines = [json.loads(line) for line in (job.run.dir / "metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "gradient_norm" in line]
    assert len(steps) == 3 and all(step["gradient_norm"] > 0 and step["mean_turns"] > 1 for step in steps)
    assert job.grading.verifiers == (read_pin(source(name).verifiers),)
