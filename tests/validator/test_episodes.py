"""Turns of episodes with real tools, from the checks to their verdicts."""

import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer

from prime_common.environments import DataSettings, GraderFault
from prime_common.environments.tools import environment as tools
from prime_common.errors import Cancelled, FatalError, PrimeError
from prime_common.policy import Policy, generate
from prime_common.protocol.episode import GroupScores
from prime_common.protocol.group import PolicyVersion, Problem
from prime_common.protocol.judging import compare_accepts
from prime_common.protocol.messages import ValidatorJob
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.rewards import find_reward_fault
from prime_common.protocol.spot_checks import SpotCheck
from prime_common.replayer import Replayer
from prime_common.shardcast import Store
from prime_validator.calibration.samples import plan_groups
from prime_validator.evidence.auditing import audit
from tests.support.chain import dev_chain  # noqa: F401
from tests.support.tiny import cached_tiny_model
from tests.validator.episode_scene import EpisodeScene, verdicts_on
from tests.validator.test_service import open_network
from tests.validator.test_turns import passes

ACCEPT = Outcome.ACCEPT
OWN = '''
import time

def calc(expression: str):
    """Does arithmetic."""
    return time.time_ns()

def used(transcripts, scale, **columns):
    return [len(messages) * float(factor) for messages, factor in zip(transcripts, scale)]
'''


def ask(scale):
    info = {"prompt": "find 3 + 4", "columns": {"scale": scale}}
    messages = [{"role": "user", "content": info["prompt"]}]
    return Problem(id="secret-id", messages=messages, task_type="own_rewards", verification_info=info)


def make_scene(folder, tool="calculator", **episodes):
    (folder / "own.py").write_text(OWN)
    fields = {"sources": ["x"], "tools": [tool], "rewards": ["own.py:used"], "episodes": {"max_turns": 2} | episodes}
    data = DataSettings.model_validate(fields, context={"folder": folder})
    # The tiny model calls no tool if its prompt states a budget.
    data = data.model_copy(update={"budgets": (3,), "budget_prompt": " "})
    return EpisodeScene(cached_tiny_model(calculator=True), data, ask("2"))


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return make_scene(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def honest(scene):
    policy = Policy(scene.folder, dtype=torch.bfloat16)
    return lambda _, sampling: generate(policy, [sampling])[0]


@pytest.fixture(scope="module")
def played(scene, honest):
    checks, scores = scene.play(honest)
    assert 0 < checks[1].submission.assignment.sampling.group_size < 8, "some episodes must end in each turn"
    return checks, scores


@pytest.fixture
def checker(scene, tmp_path):
    with closing(scene.checker(tmp_path)) as checker:
        yield checker


def with_turn(check, **changes):
    return check.model_copy(update={"turn": check.turn.model_copy(update=changes)})


def test_turns_share_a_prefill_and_a_control_and_the_last_has_the_whole_groups_rewards(
    scene, honest, checker, monkeypatch
):
    checks, scores = scene.play(honest, target_tokens=3)
    checks = [check.model_copy(update={"spot": SpotCheck(completions=1, any_rewards=True)}) for check in checks]
    types, episodes = passes(monkeypatch), checks[1].turn.group.episodes
    first, last = verdicts_on(checker, checks)
    assert types == [torch.float32, torch.bfloat16]
    assert (first.outcome, first.sample, first.rewards, last.outcome, last.sample) == (ACCEPT, None, (), ACCEPT, None)
    assert first.tokens + last.tokens == sum(len(episode.sampled) for episode in episodes)
    assert last.task_rewards == scores.rewards == tuple(2 * (2 * len(each.turns) - 1) for each in episodes)
    penalties = [0.01 * abs(len(episode.sampled) - 3) for episode in episodes]
    assert last.rewards == pytest.approx([own - cost for own, cost in zip(scores.rewards, penalties, strict=True)])
    for verdict, grades in ((first, False), (last, True)):
        assert find_reward_fault(verdict, scene.terms.rules, 3, grades) is None
        assert find_reward_fault(verdict, scene.terms.rules, 3, not grades)


def test_a_turn_alone_gets_the_accept_that_it_gets_among_others(scene, honest, played, checker):
    job = [*played[0], *scene.play(honest, seed=1)[0]][::-1]
    for check, together in list(checker.check_job(job)):
        alone = checker.check(check)
        both = together.verdict.verdict, together.logprobs, alone.verdict.verdict, alone.logprobs
        assert both[0].outcome is ACCEPT and compare_accepts(*both, scene.terms.rules) is None


@pytest.mark.parametrize(("cheat", "turn"), [("edit_token", 0), ("forge_results", 1)])
def test_a_cheat_is_refused_in_its_own_turn_with_the_verdict_of_a_lone_replay(scene, honest, checker, cheat, turn):
    digits = Tokenizer.from_file(str(scene.folder / "tokenizer.json")).encode("0 1 2 3 4 5 6 7 8 9").ids
    checks, _ = scene.play(
        lambda n, sampling: getattr(scene, cheat)(sampling, digits) if n == turn else honest(n, sampling)
    )
    found = verdicts_on(checker, checks)
    assert [each.outcome is ACCEPT for each in found] == [turn != 0, turn != 1]
    assert verdicts_on(checker, [checks[turn]]) == [found[turn]]


def test_only_a_groups_longest_turn_is_tested_against_the_version_before(scene, played, checker, monkeypatch):
    compared = []
    monkeypatch.setattr(Replayer, "compare", lambda _, group, seed: compared.append(group.sampling))
    previous = PolicyVersion(version=0, hash=scene.terms.rules.model.hash)
    found = verdicts_on(checker, [check.model_copy(update={"previous": previous}) for check in played[0]])
    longest = max(range(2), key=lambda number: found[number].tokens)
    assert compared == [played[0][longest].submission.assignment.sampling]


def test_a_turn_is_evidence_on_its_own(scene, honest, checker, tmp_path):
    other_seed = {"seed": f"0x{7:064x}"}
    checks, _ = scene.play(lambda n, sampling: honest(n, sampling.model_copy(update=other_seed if n else {})))
    first, last = verdicts_on(checker, checks)
    assert (first.outcome, last.outcome, last.rewards) == (ACCEPT, Outcome.FRAUD, ())
    assert [bundle.name for bundle in tmp_path.iterdir()] == [last.submission_hash]
    found = audit(tmp_path / last.submission_hash, None, ["cpu"])
    assert (found.outcome, found.statistics) == (Outcome.FRAUD, last.statistics)


def change_turns(group, number, **changes):
    """In the episodes that have two turns."""

    def change(episode):
        turns = [turn.model_copy(update=changes if place == number else {}) for place, turn in enumerate(episode.turns)]
        return episode.model_copy(update={"turns": tuple(turns)}) if len(turns) > 1 else episode

    return group.model_copy(update={"episodes": tuple(map(change, group.episodes))})


LIES = {
    "is of another group": lambda group: group.model_copy(update={"seed": f"0x{7:064x}"}),
    "is not of a whole group": lambda group: group.model_copy(update={"episodes": group.episodes[1:]}),
    "is outside the run's limits": lambda group: change_turns(group, 0, response=(2**62,)),
    "does not end with this turn": lambda group: change_turns(group, 1, sampled=(5, 1)),
    "did not respond as": lambda group: change_turns(group, 0, tool_errors=5),
}


@pytest.mark.parametrize("fault", LIES)
def test_a_false_record_costs_the_rewards_and_never_the_pay(scene, played, checker, fault):
    first, last = played[0]
    true, report = checker.check(last), checker.check(with_turn(last, group=LIES[fault](last.turn.group)))
    verdict, rules = report.verdict.verdict, scene.terms.rules
    assert (verdict.outcome, verdict.tokens, verdict.rewards) == (ACCEPT, true.verdict.verdict.tokens, (0,) * 8)
    assert fault in verdict.environment_error and b"secret" not in verdict.encode()
    assert find_reward_fault(verdict, rules, None) is None
    assert compare_accepts(verdict, report.logprobs, true.verdict.verdict, true.logprobs, rules) is None
    early = checker.check(first.model_copy(update={"turn": last.turn.model_copy(update={"number": 0})}))
    assert "does not end with this turn" in early.verdict.verdict.environment_error


def test_prefixes_that_do_not_follow_are_the_orchestrators_own_and_the_work_is_accepted(scene, honest, played, checker):
    first, last = played[0]
    sampling = last.submission.assignment.sampling
    forged = sampling.model_copy(update={"prefixes": tuple(prefix[::-1] for prefix in sampling.prefixes)})
    from_forged = scene.check(payload=encode_payload(honest(1, forged)), sampling=forged)
    found = verdicts_on(checker, [first, from_forged.model_copy(update={"turn": last.turn})])
    assert [each.outcome for each in found] == [ACCEPT] * 2 and "does not end" in found[1].environment_error
    (unrecorded,) = verdicts_on(checker, [from_forged])
    assert (unrecorded.outcome, unrecorded.rewards, unrecorded.environment_error) == (ACCEPT, (), None)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"episode": None}, "names no episode"),
        ({"prefixes": None, "group_size": 1}, "group size"),
        ({"prefixes": ((5,),) * 9, "group_size": 9}, "group size"),
        ({"prefixes": ((5,) * 1049,), "group_size": 1}, "episode is longer"),
        ({"prefixes": ((10**6,),), "group_size": 1}, "episode has a token"),
    ],
)
def test_a_turn_outside_the_rules_is_rejected_unread(scene, played, checker, changes, fault):
    assert scene.terms.rules.max_prefix_tokens == 1048
    sampling = played[0][1].submission.assignment.sampling.model_copy(update=changes)
    (verdict,) = verdicts_on(checker, [scene.check(payload=b"", sampling=sampling)])
    assert (verdict.outcome, verdict.reason) == (Outcome.REJECT, Reason.ASSIGNMENT_MISMATCH) and fault in verdict.detail


def test_turns_that_fail_together_are_replayed_alone(played, checker, monkeypatch):
    def fail(*_, **__):
        raise PrimeError("out of memory")

    monkeypatch.setattr(Replayer, "examine_turns", fail)
    assert [each.outcome for each in verdicts_on(checker, played[0])] == [ACCEPT] * 2


def test_other_turns_do_not_wait_for_the_environment_and_this_machines_fault_is_no_verdict(
    played, checker, monkeypatch
):
    replayed = threading.Event()

    def fail(*_):
        assert replayed.wait(60)
        raise GraderFault("no sandbox")

    monkeypatch.setattr(tools, "call_tool", fail)
    answers = checker.check_job(played[0][::-1])
    check, report = next(answers)
    assert (check.turn.number, report.verdict.verdict.outcome) == (0, ACCEPT)
    replayed.set()
    assert [str(answer) for _, answer in answers] == ["no sandbox"]


def test_a_sidecar_that_loads_and_fails_on_a_group_costs_the_rewards_and_not_the_pay(played, checker, monkeypatch):
    def fail(*_):
        raise GraderFault("It quotes a secret.")

    checker.code = checker.code._replace(sidecars=["stood in for by the tools"])
    monkeypatch.setattr(tools.ToolEnvironment, "score", fail)
    (verdict,) = verdicts_on(checker, played[0][1:])
    assert (verdict.outcome, verdict.environment_error) == (ACCEPT, "The environment failed on this group")
    monkeypatch.setattr(tools.ToolEnvironment, "check_ready", fail)
    assert isinstance(*verdicts_on(checker, played[0][1:]), GraderFault)


@pytest.fixture
def slow_tool(monkeypatch):
    """Each call takes 1,000 s of a clock that otherwise stands still."""
    calls, call_tool = [], tools.call_tool
    monkeypatch.setattr(tools, "call_tool", lambda *arguments: calls.append(1) or call_tool(*arguments))
    for module in ("prime_common.environments.episodes.play", "prime_validator.episodes", "prime_validator.verdicts"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: 1000 * len(calls)))
    return calls


def test_a_replay_that_would_outlast_its_check_costs_the_rewards_and_not_the_pay(played, checker, slow_tool):
    (verdict,) = verdicts_on(checker, [played[0][1].model_copy(update={"grade_seconds": 480})])
    assert verdict.outcome is ACCEPT and "check_seconds" in verdict.environment_error


def test_a_jobs_groups_share_its_time_and_one_that_waited_for_the_others_is_returned(played, checker, slow_tool):
    check = played[0][1].model_copy(update={"grade_seconds": 480})
    (late,) = verdicts_on(checker, [check.model_copy(update={"waited_seconds": 500})])
    assert "waited behind" in str(late) and not slow_tool

    begin = threading.Event()
    checker._grading.submit(begin.wait, 60)
    first, second = (checker._open(check, received=0).scores for _ in range(2))
    begin.set()
    assert "check_seconds" in str(first.exception()) and "waited behind" in str(second.exception())
    assert len(slow_tool) == 1


def test_the_wait_for_a_jobs_weights_is_part_of_its_time(played, checker, slow_tool, monkeypatch):
    monkeypatch.setattr(type(checker.weights), "prefetch", lambda *_: slow_tool.append("download"))
    (late,) = verdicts_on(checker, [played[0][1].model_copy(update={"grade_seconds": 480})])
    assert "waited behind" in str(late) and set(slow_tool) == {"download"}


def test_closing_ends_a_grade_that_is_under_way(played, checker, monkeypatch):
    calls, called, closed, call_tool = [], threading.Event(), threading.Event(), tools.call_tool

    def hang(*arguments):
        calls.append(called.set() or closed.wait(20))
        return call_tool(*arguments)

    monkeypatch.setattr(tools, "call_tool", hang)
    monkeypatch.setattr(tools.ToolEnvironment, "close", lambda _: closed.set())
    answers = checker.check_job(played[0])
    next(answers)
    assert called.wait(60)
    checker.close()
    assert calls == [True] and isinstance(next(answers)[1], Cancelled)


def test_a_failing_reward_is_reported_for_the_whole_group(played, checker):
    (verdict,) = verdicts_on(checker, [played[0][1].model_copy(update={"problem": ask("none")})])
    assert (verdict.outcome, verdict.rewards) == (ACCEPT, (0,) * 8) and "used raised ValueError" in verdict.reward_error


@pytest.mark.parametrize("replayed", [True, False])
def test_a_tool_that_reads_the_clock_needs_the_operators_rewards(honest, tmp_path, replayed):
    scene = make_scene(tmp_path, "own.py:calc", replayed=replayed)
    (_, last), scores = scene.play(honest)
    with closing(scene.checker(tmp_path)) as checker:
        (given,) = verdicts_on(
            checker, [with_turn(last, scores=GroupScores(rewards=scores.rewards, parts=scores.parts))]
        )
        (short,) = verdicts_on(checker, [with_turn(last, scores=GroupScores(rewards=(1,)))])
    assert (given.outcome, given.task_rewards) == (ACCEPT, (0,) * 8 if replayed else scores.rewards)
    assert bool(given.environment_error) == replayed and short.environment_error


def test_the_daemon_fetches_the_tools_by_their_hash(dev_chain, honest, tmp_path):  # noqa: F811
    scene = make_scene(tmp_path)
    for code in (scene.code.tools, scene.code.rewards):
        Store(tmp_path / "origin").put_document(code.encode())
    with open_network(dev_chain, scene, tmp_path) as network, network.running():
        checks, scores = scene.play(honest)
        network.jobs.put(ValidatorJob(checks=checks))
        found = [network.answers.get(timeout=60).verdict.verdict for _ in checks]
    assert [(each.outcome, each.task_rewards) for each in found] == [(ACCEPT, ()), (ACCEPT, scores.rewards)]
    with pytest.raises(FatalError, match="tools are not those of the run's rules"):
        make_scene(tmp_path, "own.py:calc").code.check(scene.terms.rules.grading)


def test_a_calibration_for_episodes_has_short_turns_of_one_row_after_the_longest_prefix(played):
    template = played[0][0].submission.assignment.sampling.model_copy(update={"prefixes": None, "episode": None})
    planned = plan_groups([(4, 5, 6), (7, 8)], template, 48, None, 0, max_prefix_tokens=90)
    turns = {(each.group_size, len(each.prefixes[0]), each.max_tokens) for each in planned if each.prefixes}
    assert {(1, 90, 2), (1, 45, 16), (2, 90, 4)} <= turns and len(planned[0].prompt_tokens) == 38
    assert not any(each.prefixes for each in plan_groups([(4, 5, 6)], template, 48, None, 0))
