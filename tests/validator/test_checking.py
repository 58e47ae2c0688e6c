import json
import math
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from prime_common.environments import Grader, Prompter
from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate, replay
from prime_common.protocol.judging import judge
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.work import sign_assignment, sign_receipt, sign_submission
from prime_common.replayer import Replayer
from prime_common.shardcast import content_hash
from prime_validator.cli import app
from prime_validator.evidence.auditing import audit
from prime_validator.evidence.bundles import EvidenceStore, read_evidence
from prime_validator.verdicts import Checker
from tests.support.shardcast import Folders
from tests.validator.scene import Scene


@pytest.fixture(scope="module")
def scene(tiny_calibration):
    return Scene(tiny_calibration)


def make_checker(scene, path, fetch=None, shadow=False):
    weights = Folders(fetch or (lambda *_: scene.folder))
    replayer = Replayer(scene.terms.rules, ["cpu"])
    return Checker(scene.validator, scene.terms, weights, replayer, Grader(), EvidenceStore(path), shadow)


def altered_model(scene, folder, change):
    shutil.copytree(scene.folder, folder)
    weights = load_file(scene.folder / "model.safetensors")
    save_file({name: change(name, weight) for name, weight in weights.items()}, folder / "model.safetensors")
    return folder


def no_model(*_):
    raise AssertionError("the paperwork must be refused before any weights are fetched")


def test_honest_work_is_accepted_with_the_validators_own_rewards_and_logprobs(scene, tmp_path):
    report = make_checker(scene, tmp_path).check(scene.check(3, target_tokens=4))
    verdict, group = report.verdict.verdict, scene.work(scene.sampling(3))
    assert (verdict.outcome, report.verdict.signer(scene.terms.domain)) == (Outcome.ACCEPT, scene.validator.address)
    assert verdict.tokens == sum(len(completion.tokens) for completion in group)
    right = [float(Prompter(scene.folder).decode(completion.tokens[:-1]).endswith(" 0")) for completion in group]
    assert list(verdict.task_rewards) == right and 0 < sum(right) < 8
    penalties = [0.01 * abs(len(completion.tokens) - 4) for completion in group]
    assert verdict.rewards == pytest.approx([reward - cost for reward, cost in zip(right, penalties, strict=True)])
    expected = [value for each in replay(scene.policy, scene.sampling(3), group) for value in each.logprobs]
    assert struct.unpack(f"<{verdict.tokens}f", report.logprobs) == pytest.approx(expected)
    assert verdict.logprobs_hash == hash_bytes(report.logprobs)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"node": "0x" + "66" * 20}, Reason.BAD_SIGNATURE),
        ({"pool_id": 2}, Reason.ASSIGNMENT_MISMATCH),
        ({"run_hash": "0x" + "66" * 32}, Reason.ASSIGNMENT_MISMATCH),
        ({"policy_hash": "0x" + "66" * 32}, Reason.ASSIGNMENT_MISMATCH),
        ({"seconds_late": 1}, Reason.LATE),
        ({"payload": b"not Parquet"}, Reason.BAD_PARQUET),
    ],
)
def test_bad_paperwork_is_rejected_before_any_model_runs(scene, tmp_path, changes, reason):
    verdict = make_checker(scene, tmp_path, no_model).check(scene.check(**changes)).verdict.verdict
    assert (verdict.outcome, verdict.reason) == (Outcome.REJECT, reason)


@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": 0.001},
        {"group_size": 9},
        {"max_tokens": 13},
        {"stop_tokens": ()},
        {"prompt_tokens": (5,) * 33},
        {"prompt_tokens": (10**6,)},
    ],
)
def test_a_lease_outside_the_rules_cannot_frame_a_worker(scene, tmp_path, changes):
    check = scene.check(cheat="garbage", sampling=scene.sampling(**changes))
    assert make_checker(scene, tmp_path, no_model).check(check).verdict.verdict.reason == Reason.ASSIGNMENT_MISMATCH


def test_the_lease_and_the_receipt_must_be_the_orchestrators_own(scene, tmp_path):
    check, domain = scene.check(), scene.terms.domain
    lease = sign_assignment(scene.node, domain, check.submission.assignment)
    forgeries = [
        {"submission": sign_submission(scene.node, domain, lease, check.submission.payload)},
        {"receipt": sign_receipt(scene.node, domain, check.receipt.submission_hash, 0)},
        {"receipt": scene.check(1).receipt},
    ]
    for forgery in forgeries:
        report = make_checker(scene, tmp_path, no_model).check(check.model_copy(update=forgery))
        assert report.verdict.verdict.reason == Reason.BAD_SIGNATURE


def test_a_replay_that_is_not_finite_gives_no_verdict(scene, tmp_path):
    broken = altered_model(scene, tmp_path / "m", lambda name, weight: weight * (math.inf if "head" in name else 1))
    with pytest.raises(PrimeError, match="NaN"):
        make_checker(scene, tmp_path, lambda *_: broken).check(scene.check())


@pytest.mark.parametrize("head", [1, 0])  # with a head of zeros, only the hidden states show the upset
def test_honest_bf16_on_a_checkpoint_that_rounding_upsets_is_not_fraud(scene, tmp_path, head):
    def cancel_out(name, weight):
        """Each MLP becomes the large difference of two nearly equal halves."""
        if "down_proj" in name:
            return 4096 * torch.cat([weight[:, :128], -weight[:, :128]], dim=1)
        if "mlp" in name:
            weight = weight[:128].repeat(2, 1)
            weight[128:, 0] *= 1.01
        return weight * head if "lm_head" in name else weight

    chaotic = altered_model(scene, tmp_path / "m", cancel_out)
    group = generate(Policy(chaotic, dtype=torch.bfloat16), [scene.sampling()])[0]
    check = scene.check(payload=encode_payload(group), policy_version=1, policy_hash=content_hash(chaotic))
    verdict = make_checker(scene, tmp_path, lambda *_: chaotic).check(check).verdict.verdict
    assert judge(verdict.statistics, scene.terms.rules).outcome == Outcome.FRAUD
    assert verdict.outcome == Outcome.REJECT


def test_weights_are_loaded_only_when_the_version_changes(scene, tmp_path):
    other = altered_model(scene, tmp_path / "m", lambda name, weight: -weight if "head" in name else weight)
    checker = make_checker(scene, tmp_path, lambda version, _: other if version else folders.pop())
    folders = [scene.folder] * 3  # for the tokenizer, the first load and the way back
    next_version = scene.check(policy_version=1, policy_hash=content_hash(other))
    checks = [scene.check(0), scene.check(1), next_version, scene.check(2)]
    outcomes = [checker.check(check).verdict.verdict.outcome for check in checks]
    assert outcomes == [Outcome.ACCEPT, Outcome.ACCEPT, Outcome.FRAUD, Outcome.ACCEPT]


def test_a_shadow_validator_signs_no_vote_but_keeps_the_evidence(scene, tmp_path):
    verdict = make_checker(scene, tmp_path, shadow=True).check(scene.check(cheat="prefill")).verdict.verdict
    assert verdict.outcome == Outcome.REJECT
    assert audit(tmp_path / verdict.submission_hash, None, ["cpu"]).outcome == Outcome.FRAUD


@pytest.fixture
def bundle(scene, tmp_path):
    """Made from weights that are gone afterwards, and then moved."""
    weights = shutil.copytree(scene.folder, tmp_path / "weights")
    verdict = make_checker(scene, tmp_path, lambda *_: weights).check(scene.check(cheat="prefill")).verdict.verdict
    shutil.rmtree(weights)
    return (tmp_path / verdict.submission_hash).rename(tmp_path / "elsewhere")


def test_audit_reproduces_a_fraud_verdict_from_the_bundle_alone(scene, bundle):
    result = CliRunner().invoke(app, ["audit", str(bundle), "--json"])
    found = json.loads(result.stdout)
    assert (result.exit_code, found["outcome"], found["validator"]) == (0, "fraud", scene.validator.address)
    assert found["statistics"] == read_evidence(bundle / "evidence.json").verdict.verdict.statistics.model_dump()


def test_audit_exposes_a_false_accusation(scene, bundle):
    honest, evidence = scene.check(), read_evidence(bundle / "evidence.json")
    lie = evidence.verdict.verdict.model_copy(update={"submission_hash": honest.receipt.submission_hash})
    signed = type(evidence.verdict)(verdict=lie, signature=scene.validator.sign(lie.digest(scene.terms.domain)))
    forged = evidence.model_copy(update={"submission": honest.submission, "receipt": honest.receipt, "verdict": signed})
    (bundle / "evidence.json").write_bytes(forged.encode())
    result = CliRunner().invoke(app, ["audit", str(bundle), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["outcome"]) == (3, "accept")


def test_audit_refuses_a_checkpoint_that_is_not_the_leases(scene, bundle, tmp_path):
    other = altered_model(scene, tmp_path / "m", lambda _, weight: -weight)
    with pytest.raises(PrimeError, match="does not hold policy version 0"):
        audit(bundle, other, ["cpu"])
