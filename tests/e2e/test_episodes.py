"""Episodes on the whole network, with the tiny model and its calculator."""

import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from statistics import fmean

import psutil
import pytest

from prime_common.protocol.reasons import Outcome
from prime_common.protocol.work import Submission
from prime_devnet.chain_setup import STAKE
from tests.support import invariants
from tests.support.chaos import Chaos
from tests.support.devnet import Devnet, assert_books_balance

pytestmark = pytest.mark.timeout(900)

SLOW_CALCULATOR = '''
import time


def calc(expression: str) -> int:
    """Does arithmetic."""
    time.sleep(1)
    return eval(expression)
'''


WAITING = "SELECT seed FROM games WHERE state = 'stepping' AND policy_version = (SELECT max(version) FROM policies)"
GRADED = "SELECT 1 FROM submissions WHERE game = ? AND grades AND NOT partial"


@contextmanager
def calculator_run(tmp_path, *flags, settings=""):
    (tmp_path / "run.toml").write_text(settings)
    flags = ("--model", "tiny", "--task", "calculator", "--config", tmp_path / "run.toml", "--stay", *flags)
    with Devnet(tmp_path / "net", "--workers", 1, *flags) as net:
        yield net


def finish(net):
    """The report, and the turns of each group as their nodes have them: with the node's name, and the outcome."""
    report, groups = net.report(seconds=800), defaultdict(list)
    net.wait_for(lambda: "The network stays up" in net.output)
    print(net.output)
    assert report["stop_reason"] is None
    assert_books_balance(net, report)
    invariants.assert_invariants(net, report)  # among them: the chain has paid for exactly the sampled tokens
    query = "SELECT submissions.body, outcome FROM submissions LEFT JOIN results ON hash = submission_hash"
    for ledger in net.folder.glob("*/ledger.sqlite"):
        for body, outcome in invariants.rows(ledger, query):
            sampling = Submission.decode(body).assignment.sampling
            groups[sampling.episode].append((ledger.parent.name, sampling, outcome))
    return report, list(groups.values())


def test_the_model_learns_to_use_its_tool_and_a_forged_result_is_slashed(tmp_path):
    with calculator_run(tmp_path, "--cheater", "forge-tool", "--steps", 14) as net:
        report, groups = finish(net)
    assert report["eval"]["after"] > report["eval"]["before"] + 0.15
    turns = [step["mean_turns"] for step in report["steps"]]
    assert 1 < fmean(turns[:3]) < fmean(turns[-3:])
    assert "Turns in an episode" in net.output
    honest, forger = report["nodes"]
    assert (honest["rejected"], honest["stopped"], honest["cut_off"]) == (0, None, False)
    assert (forger["cut_off"], forger["stake_after"]) == (True, str(STAKE // 2))
    forged = [outcome for group in groups for node, turn, outcome in group if node == "cheater-1" and turn.prefixes]
    assert forged and Outcome.ACCEPT not in forged


@pytest.mark.slow
def test_editing_a_call_or_abandoning_episodes_gains_nothing(tmp_path):
    with calculator_run(tmp_path, "--cheater", "edit-turn", "--cheater", "abandon", "--steps", 24) as net:
        report, groups = finish(net)
    honest, editor, quitter = report["nodes"]
    assert (honest["rejected"], honest["stopped"], honest["cut_off"]) == (0, None, False)
    assert editor["submitted"] and (editor["earned"], editor["trained_groups"]) == ("0", 0)
    edited = [turn for group in groups for node, turn, _ in group if node == "cheater-1" and not turn.prefixes]
    redone = [turn for group in groups for node, turn, _ in group if node != "cheater-1"]
    assert edited[0] in redone  # with the same seed

    assert int(quitter["earned"]) < int(honest["earned"]) / 2
    unanswered = (
        "SELECT game, issued_at FROM leases WHERE node = ? AND hash NOT IN (SELECT lease_hash FROM submissions)"
    )
    game, left_at = min(invariants.store_rows(net, unanswered, quitter["address"]), key=lambda row: row[1])
    finishers = "SELECT node FROM submissions WHERE game = ? AND grades AND outcome = 'accept' AND received_at > ?"
    assert invariants.store_rows(net, finishers, game, left_at) == [(honest["address"],)]


def catch_a_tool(net, chaos):
    """One of the orchestrator's sandboxes in mid-call, and the waiting groups of the newest version."""

    def find():
        with suppress(psutil.NoSuchProcess):
            for child in chaos.process("orchestrator").children():
                if child.name() == "bwrap" and time.time() - seen.setdefault(child, time.time()) > 0.1:
                    games = invariants.store_rows(net, WAITING)
                    return games and (child, [seed for (seed,) in games])
        return None

    seen = {}
    return net.wait_for(find)


@pytest.mark.slow
def test_episodes_go_on_after_a_kill_of_their_tool_their_worker_or_the_orchestrator(tmp_path):
    (tmp_path / "tools.py").write_text(SLOW_CALCULATOR)
    flags, settings = ("--cheater", "none", "--validators", 1, "--steps", 8), "[data]\ntools = ['tools.py:calc']\n"
    with calculator_run(tmp_path, *flags, settings=settings + "held_out = 2") as net:
        net.wait_for(lambda: net.api("steps"))
        chaos = Chaos(net, seed=0)
        for victim in ("tool", "worker-1", "orchestrator"):
            sandbox, games = catch_a_tool(net, chaos)
            with chaos.frozen(chaos.process("trainer")):  # or their version could go stale meanwhile
                sandbox.kill() if victim == "tool" else chaos.kill(victim)
                for game in games:
                    net.wait_for(lambda game=game: invariants.store_rows(net, GRADED, game), seconds=200)
        report, _ = finish(net)
    assert report["nodes"][0]["accepted"] == report["nodes"][0]["submitted"]
    assert not invariants.logged(net, "orchestrator", "a group of episodes is paid and left out")
