import math
import struct
import threading
from types import SimpleNamespace

import pytest

from prime_common.environments import RewardError
from prime_common.environments.interface import GraderFault, Scores
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.payload import decode_payload, encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.rules import Grading
from prime_common.protocol.spot_checks import SpotCheck, draw_completions
from prime_common.shardcast import content_hash
from prime_orchestrator.store.groups import GroupFiles
from prime_orchestrator.store.tables import LeaseRow, SubmissionRow
from prime_orchestrator.verdicts.scrutiny import find_verdict_fault
from prime_validator.evidence.auditing import audit
from tests.validator.scene import Scene
from tests.validator.test_checking import altered_model, make_checker

SPOT, ALL = SpotCheck(completions=2), tuple(range(8))
FLAT, MIXED = (1.0,) * 8, (0.0, 1.0) * 4


@pytest.fixture(scope="module")
def scene():
    scene = Scene()
    rules = scene.terms.rules.model_copy(update={"grading": Grading(plug_ins={})})
    scene.terms = scene.terms.model_copy(update={"rules": rules})
    return scene


class Watched:
    """A checker whose grader gives `rewards`, or raises them, once `graded` is set. It notes each replay."""

    def __init__(self, scene, folder, rewards, fetch=None):
        self.checker, self.replays, self.graded = make_checker(scene, folder, fetch), [], threading.Event()
        self.rewards, self._examine = rewards, self.checker.replayer.examine
        self.checker.grader, self.checker.replayer.examine = self, self.examine
        self.graded.set()

    def score(self, *_):
        assert self.graded.wait(60)
        if isinstance(self.rewards, Exception):
            raise self.rewards
        return Scores(self.rewards, self.rewards, {})

    def examine(self, *arguments, only, **options):
        self.replays.append(tuple(only))
        return self._examine(*arguments, only=only, **options)

    def verdict(self, check):
        return self.checker.check(check).verdict.verdict


def spot_check(scene, group=None, spot=SPOT, seed=3, **options):
    """The check, and the completions that it draws."""
    group = group or scene.work(scene.sampling(seed))
    check = scene.check(seed, payload=encode_payload(group), **options).model_copy(update={"spot": spot})
    return check, draw_completions(check.receipt, [len(each.tokens) for each in group], SPOT.completions)


def half_junk(scene, caught):
    """The odd completions are junk. Each second of the receipt gives another draw."""
    honest, junk = scene.work(scene.sampling(3)), scene.work(scene.sampling(3), "garbage")
    group = [(honest, junk)[place % 2][place] for place in ALL]
    checks = (spot_check(scene, group, seconds_late=-second, deadline=2**40) for second in range(1000))
    return next((check, drawn) for check, drawn in checks if any(place % 2 for place in drawn) == caught)


@pytest.mark.parametrize(("rewards", "any_rewards"), [(FLAT, False), (MIXED, True)])
def test_only_the_drawn_completions_are_replayed(scene, tmp_path, rewards, any_rewards):
    check, drawn = spot_check(scene, spot=SpotCheck(completions=2, any_rewards=any_rewards))
    watched = Watched(scene, tmp_path, rewards)
    report, whole = (watched.checker.check(each) for each in (check, check.model_copy(update={"spot": None})))
    verdict = report.verdict.verdict
    assert (verdict.outcome, verdict.sample, verdict.task_rewards) == (Outcome.ACCEPT, drawn, rewards)
    assert (watched.replays, whole.verdict.verdict.sample) == ([drawn, ALL], None)
    places = [place for place, each in enumerate(scene.work(scene.sampling(3))) for _ in each.tokens]
    assert (verdict.tokens, verdict.statistics.tokens) == (len(places), sum(place in drawn for place in places))
    values, exact = (struct.unpack(f"<{len(places)}f", each.logprobs) for each in (report, whole))
    expected = [value if place in drawn else math.nan for place, value in zip(places, exact, strict=True)]
    assert values == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_the_orchestrator_takes_what_a_validator_makes_of_a_spot_check(scene, tmp_path):
    run = SimpleNamespace(key=scene.orchestrator, domain=scene.terms.domain, rules=scene.terms.rules)
    run.groups = GroupFiles(tmp_path / "groups")
    honest, junk = spot_check(scene)[0], half_junk(scene, caught=True)[0]
    for check, rewards, sampled in ((honest, FLAT, True), (honest, MIXED, False), (junk, FLAT, False)):
        group = decode_payload(check.submission.payload, check.submission.assignment.sampling, run.rules.model)
        row = SubmissionRow(
            hash=check.receipt.submission_hash,
            received_at=check.receipt.received_at,
            tokens=sum(len(completion.tokens) for completion in group),
            spot_check=SPOT.encode(),
            payload_hash=run.groups.put(check.receipt.submission_hash, check.submission.payload),
            lease=LeaseRow(),
        )
        report = Watched(scene, tmp_path, rewards).checker.check(check)
        received = type(report).decode(report.encode())
        assert bool(received.verdict.verdict.sample) == sampled
        assert find_verdict_fault(run, row, scene.validator.address, received) is None


def test_mixed_rewards_are_replayed_whole_and_once(scene, tmp_path, monkeypatch):
    monkeypatch.setattr("prime_validator.schedule._GRADER_PATIENCE_SECONDS", 60)
    watched = Watched(scene, tmp_path, MIXED)
    verdict = watched.verdict(spot_check(scene)[0])
    assert (verdict.outcome, verdict.sample, watched.replays) == (Outcome.ACCEPT, None, [ALL])


def test_a_refused_sample_is_followed_by_a_whole_replay_that_an_audit_repeats(scene, tmp_path):
    (check, drawn), watched = half_junk(scene, caught=True), Watched(scene, tmp_path, FLAT)
    verdict = watched.verdict(check)
    assert (verdict.outcome, verdict.sample, watched.replays) == (Outcome.FRAUD, None, [drawn, ALL])
    assert verdict.culprits == (1, 3, 5, 7)
    assert audit(tmp_path / verdict.submission_hash, None, ["cpu"]).statistics == verdict.statistics


@pytest.mark.parametrize("failure", [GraderFault("no sandbox"), RewardError("It raised", "", ""), KeyError("a bug")])
def test_junk_cannot_hide_behind_a_failure_that_it_causes_in_the_grader(scene, tmp_path, failure):
    watched = Watched(scene, tmp_path, failure)
    verdict = watched.verdict(half_junk(scene, caught=False)[0])
    assert (verdict.outcome, verdict.reward_error) == (Outcome.FRAUD, None)
    if isinstance(failure, RewardError):
        verdict = watched.verdict(spot_check(scene)[0])
        assert (verdict.outcome, verdict.sample, verdict.reward_error) == (Outcome.ACCEPT, None, "It raised")
    else:
        with pytest.raises(type(failure)):
            watched.verdict(spot_check(scene)[0])


@pytest.mark.parametrize("rewards", [FLAT, MIXED])
def test_the_device_goes_on_while_the_grader_is_busy(scene, tmp_path, monkeypatch, rewards):
    monkeypatch.setattr("prime_validator.schedule._GRADER_PATIENCE_SECONDS", 0)
    (first, sample), (junk, junk_sample) = spot_check(scene), half_junk(scene, caught=True)
    watched = Watched(scene, tmp_path, rewards)
    watched.graded.clear()
    answers = watched.checker.check_job([first, scene.check(1), junk])
    check, report = next(answers)
    assert (check, report.verdict.verdict.outcome) == (junk, Outcome.FRAUD)
    assert watched.replays == [ALL, sample, junk_sample, ALL]
    watched.graded.set()
    samples = {check is first: report.verdict.verdict.sample for check, report in answers}
    assert samples == {True: sample if rewards == FLAT else None, False: None}
    assert watched.replays[4:] == ([] if rewards == FLAT else [ALL])


def test_a_job_loads_the_version_before_once_and_repeats_no_replay(scene, tmp_path, monkeypatch):
    before = altered_model(scene, tmp_path / "m", lambda name, weight: weight * (1.05 if "down_proj" in name else 1))
    watched = Watched(scene, tmp_path, FLAT, lambda version, _: (before, scene.folder)[version])
    watched.verdict(scene.check(policy_version=1))
    policy, loads = watched.checker.replayer._policy, []
    monkeypatch.setattr(policy, "reload", lambda folder, reload=policy.reload: (loads.append(folder), reload(folder)))
    tested = {"previous": PolicyVersion(version=0, hash=content_hash(before))}
    checks = [spot_check(scene, seed=seed, policy_version=1)[0] for seed in range(4)]
    checks[::2] = [check.model_copy(update=tested) for check in checks[::2]]
    verdicts = [report.verdict.verdict for _, report in watched.checker.check_job(checks)]
    assert {verdict.outcome for verdict in verdicts} == {Outcome.ACCEPT}
    assert [verdict.staleness and abs(verdict.staleness.slope) < 0.5 for verdict in verdicts] == [
        None,
        None,
        True,
        True,
    ]
    assert (loads, len(watched.replays), watched.checker.loaded_version) == ([before], 1 + 4, 0)
