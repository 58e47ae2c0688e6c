"""The whole loop with several trainers, each of which is killed in turn."""

import json
import os
import signal

import pytest

from prime_common.shardcast import Store, content_hash
from tests.support import invariants
from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work
from tests.support.prometheus import island_faults, prometheus  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def lines_of(net, name):
    path = net.folder / name / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_the_run_goes_on_whichever_island_dies(tmp_path, prometheus):  # noqa: F811
    (config := tmp_path / "own.toml").write_text("[run]\nmax_lag = 0\n[islands]\ntimeout_seconds = 5\n")
    flags = ("--model", "tiny", "--islands", 3, "--steps", 30, "--config", config, "--cheater", "none", "--stay")
    with Devnet(tmp_path / "net", *flags) as net:
        names = [each["name"] for each in net.directory()["processes"] if each["role"] == "trainer"]
        assert len(names) == 3
        if prometheus:
            prometheus.watch(net.directory()["processes"])

        def send(name, number):
            os.kill(next(each["pid"] for each in net.directory()["processes"] if each["name"] == name), number)

        def await_step(name, islands):
            seen = len(lines_of(net, name))
            net.wait_for(lambda: any(line["islands"] == islands for line in lines_of(net, name)[seen:]))

        for name in names[:2]:
            await_step(name, 3)
            send(name, signal.SIGKILL)
        await_step(names[1], 3)
        send(names[2], signal.SIGSTOP)  # until the pool has left it behind
        for _ in range(3):
            await_step(names[0], 2)
        send(names[2], signal.SIGCONT)
        await_step(names[2], 3)

        report = net.report(seconds=1200)
        print(net.output)
        assert (report["islands"]["count"], report["islands"]["outer_steps"], len(report["steps"])) == (3, 30, 30)
        assert report["eval"]["after"] >= report["eval"]["before"] + 0.25
        published = Store(net.folder / "run" / "origin").newest().content_hash
        assert {content_hash(net.folder / name / "final-model") for name in names} == {published}
        assert_books_balance(net, report)
        assert_trained_on_verified_work(net, report)
        assert all(node["rejected"] == 0 for node in report["nodes"])
        assert "other weights" not in str(invariants.logged(net, "orchestrator"))
        if prometheus:
            assert island_faults(prometheus) == []
