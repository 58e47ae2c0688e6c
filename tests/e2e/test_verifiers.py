"""Environments written for verifiers, on the whole network. `make test-verifiers` runs this."""

import re
import shutil
import subprocess
from collections import defaultdict

import pytest
import tomli_w

from prime_trainer.records.rollouts import kept_steps, read_rollouts
from tests.support.devnet import Devnet, assert_books_balance, program
from tests.support.sidecars import FOLDER, ask_verifiers, needs_sidecars, source

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), needs_sidecars]
STEPS, TURNS = 3, 4


def start_devnet(folder, names, **run):
    sources = [source(name).model_dump(mode="json", exclude_defaults=True) for name in names]
    config = {
        "run": run | {"max_tokens": 16},
        "data": {"sources": sources, "held_out": 0, "episodes": {"max_turns": TURNS}},
    }
    (folder / "run.toml").write_text(tomli_w.dumps(config))
    roles = ("--workers", 1, "--validators", 1, "--cheater", "none")
    return Devnet(
        folder / "net", "--model", "tiny", "--config", folder / "run.toml", "--steps", STEPS, *roles, "--stay"
    )


def read_script(row, has_tool):
    """The model's turns, read again here from their text. A turn that was cut makes no call."""
    texts = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
    calls = [has_tool and re.match(r"calc \(([^()]*)\)", text) for text in texts]
    calls[-1] = row["ended_by"] != "cut" and calls[-1]
    return [
        ("calc", {"expression": call[1].strip()}) if call else text for call, text in zip(calls, texts, strict=True)
    ]


def assert_trained_on_the_rewards_of_verifiers(net, names, with_tool):
    report = net.report(1500)
    assert len(report["steps"]) == STEPS and all(step["groups"] for step in report["steps"])
    assert all(node["accepted"] and not node["rejected"] and int(node["earned"]) for node in report["nodes"])
    assert_books_balance(net, report)
    found = defaultdict(list)
    for step in kept_steps(net.folder / "run"):
        for row in read_rollouts(net.folder / "run", step):
            if row["outcome"] == "accept":
                found[row["problem"], row["submission"]].append(row)
    for name in names:
        groups = [rows for (problem, _), rows in found.items() if problem.startswith(f"{name}:")]
        assert any(rows[0]["use"] == "trained" for rows in groups), f"no group of {name} was trained on"
        assert any(row["tool_calls"] for rows in groups for row in rows) == (name == with_tool)
        scripts = [
            (int(rows[0]["problem"].partition(":")[2]), [read_script(row, name == with_tool) for row in rows])
            for rows in groups
        ]
        assert [tuple(row["reward"] for row in rows) for rows in groups] == ask_verifiers(name, scripts, TURNS)
        print(f"{name}: the rewards of {sum(map(len, groups))} episodes are those of verifiers")


def test_the_three_kinds_of_0_3_train(tmp_path):
    names = ["say-digit", "use-calc", "guess-digit"]
    with start_devnet(tmp_path, names, groups_per_step=4, group_size=6) as net:
        assert_trained_on_the_rewards_of_verifiers(net, names, with_tool="use-calc")


def test_a_taskset_of_0_4_trains_and_a_new_validator_sets_it_up(tmp_path):
    with start_devnet(tmp_path, ["add-up"], groups_per_step=1, group_size=3, max_lag=0) as net:
        assert_trained_on_the_rewards_of_verifiers(net, ["add-up"], with_tool="add-up")
        directory, state = net.directory(), tmp_path / "state"
        pool = ["--deployment", directory["deployment"], "--rpc-url", directory["rpc_url"], "--state-dir", state]
        start = [program("prime-validator"), "start", "--wallet", net.folder / "wallets/validator-1.key", *pool]
        setup = [program("prime-validator"), "env", "setup", *pool]

        def refusal(command):
            done = subprocess.run(command, capture_output=True, text=True, timeout=900)
            assert done.returncode, done.stdout
            return done.stderr

        assert re.search(r"package bridge-test-tasksets 1,.* not set up .*prime-validator env setup", refusal(start))
        assert "add-up: package bridge-test-tasksets 1" in refusal(setup)
        assert not (state / "sidecars").exists()
        edited = shutil.copytree(FOLDER / "tasksets", tmp_path / "edited", ignore=shutil.ignore_patterns("build"))
        (edited / "add_up_tools.py").write_text((edited / "add_up_tools.py").read_text().replace("% 10", "% 7"))
        assert "may give other rewards" in refusal([*setup, edited])
        subprocess.run([*setup, FOLDER / "tasksets"], check=True)
        with subprocess.Popen(start, stderr=subprocess.PIPE, text=True) as validator:
            try:
                assert any("validating" in line for line in validator.stderr)
            finally:
                validator.kill()
