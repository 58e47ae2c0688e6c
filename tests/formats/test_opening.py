"""What each release stored opens in this one, and means the same. Mend a failure in the product, not in the fixture."""

import json
from contextlib import closing

import pytest
from sqlalchemy import select

from prime_common.p2p import frames as wire
from prime_common.protocol import messages
from prime_common.protocol.calibration import Calibration
from prime_common.protocol.merkle import Leaves, verify_proof
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import hash_bytes
from prime_common.replayer import Replayer
from prime_common.runtime.wallets import load_wallet
from prime_common.shardcast import Client, Store, content_hash, fetch_document, serve
from prime_contracts.deployment import load_deployment
from prime_contracts.units import TOKEN
from prime_devnet.plan import choose_plan
from prime_node.defence.findings import read_finding
from prime_node.pay.earnings import saved_entitlement
from prime_node.pool.heartbeat import Policies
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger
from prime_orchestrator.monitoring.webhooks import Notice
from prime_orchestrator.store.tables import NoticeRow
from prime_validator.calibration.fitting import fit
from prime_validator.calibration.samples import Samples
from prime_validator.evidence.auditing import audit
from prime_validator.evidence.bundles import EvidenceStore
from tests.formats.miniature import (
    PASSWORD,
    VALIDATORS,
    documents_path,
    key,
    open_pool,
    read_checkpoint,
    read_job,
    run_worker,
    weights_path,
)
from tests.support.training import train

_VALIDATORS = {key(name).address for name in VALIDATORS}


def within(old, new):
    """`new`, less the fields that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: within(old[name], value) for name, value in new.items() if name in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


def assert_kept(old, new):
    new = new.model_dump(mode="json") if hasattr(new, "model_dump") else new
    assert within(old, new) == old


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def ledger(folder):
    with closing(Ledger(StateFolder(folder / "worker").ledger_path)) as ledger:
        yield ledger


def test_the_deployment_file_and_the_rules_match_the_chain(release, old_chain):
    chain, _ = old_chain
    deployment = load_deployment(release / "deployment.json")
    assert_kept(read_json(release / "deployment.json"), deployment)
    assert all(chain.receipt(tx_hash).succeeded for tx_hash in deployment.creation_txs)
    stored = (release / "run/rules.json").read_bytes()
    pool = chain.choose_pool(None)
    assert Rules.decode(stored).hash() == hash_bytes(stored) == (pool.run.rules_hash if pool.steward else pool.run_hash)


def test_the_settings_and_the_calibration_still_give_the_runs_rules(release):
    rules = read_job(release).rules
    calibration = Calibration.decode((release / "calibration.json").read_bytes())
    assert (rules.calibration, rules.limits) == (None if calibration.relative else calibration, calibration.relative)
    samples = Samples.decode((release / "samples.json").read_bytes())
    assert_kept(read_json(release / "samples.json"), samples)
    refitted = fit([samples])
    assert (refitted.model_hash, refitted.tokens) == (rules.model.hash, calibration.tokens)


def test_keys_and_the_devnets_plan_open(release, expected, monkeypatch):
    monkeypatch.setenv("PRIME_PASSWORD", PASSWORD)
    assert load_wallet(f"{release}/keystore.json").address == expected["keystore"]
    assert StateFolder(release / "worker").existing_key().address == key("node").address
    assert_kept(read_json(release / "plan.json"), choose_plan(release))


def test_the_shardcast_store_serves_every_version_and_document(folder, expected):
    origin, publisher = Store(folder / "run/origin"), key("trainer").address
    assert [origin.manifest(version).is_full for version in origin.versions()] == [True, False, False]
    with serve(origin.path) as server, Client(folder / "cache", [server.url], publisher, keep=1) as client:
        for version in (2, 1, 0):  # by deltas forwards, and then backwards
            assert content_hash(client.fetch(version, expected["versions"][version])) == expected["versions"][version]
        assert client.fetch_newest()[0] == origin.manifest(2)
    with serve(documents_path(folder)) as server:
        documents = read_json(documents_path(folder) / "index.json")["documents"]
        assert [hash_bytes(fetch_document([server.url], name)) for name in documents] == documents != []


def test_a_clients_cache_needs_no_relay(folder, expected):
    with Client(weights_path(folder), [], key("trainer").address) as client:
        assert content_hash(client.fetch(2, expected["versions"][2], wait_seconds=0)) == expected["versions"][2]


def test_the_pay_roll_and_the_workers_saved_claim_match_the_root(folder, ledger, old_chain):
    epoch, owner = old_chain[0].latest_epoch(1), key("owner").address
    leaves = Leaves.decode(Store(documents_path(folder)).document(epoch.leaves_hash))
    assert (leaves.hash(), leaves.tree().root, leaves.total()) == (epoch.leaves_hash, epoch.root, epoch.total)
    saved = saved_entitlement(ledger)
    assert saved.cumulative == leaves.cumulative(owner) > 0
    assert verify_proof(epoch.root, 1, owner, saved.cumulative, saved.proof)


def test_a_workers_signed_records_hold_and_its_groups_replay(folder, ledger, old_chain):
    domain, rules = old_chain[0].domain, read_job(folder).rules
    results, replayer = [result for _, result in ledger.recent_results(100)], Replayer(rules, ["cpu"])
    assert len(results) == ledger.totals().accept > 0
    with serve(folder / "run/origin") as origin, Client(folder / "cache", [origin.url], rules.publisher) as client:
        for result in results:
            submission, (signed,) = ledger.submission(result.submission_hash), result.verdicts
            assignment, verdict = submission.assignment, signed.verdict
            assert submission.hash(domain) == verdict.submission_hash == result.submission_hash
            assert submission.signer(domain) == key("node").address
            assert submission.lease.signer(domain) == key("operator").address
            assert signed.signer(domain) in _VALIDATORS
            assert Policies(ledger).find(assignment).reference
            replayer.load(client.fetch(assignment.policy_version, assignment.policy_hash), assignment.policy_hash)
            completions = decode_payload(submission.payload, assignment.sampling, rules.model)
            finding = replayer.examine(assignment.sampling, completions)
            assert (finding.judgement.outcome, finding.statistics.tokens) == (Outcome.ACCEPT, verdict.tokens)


def test_a_workers_state_folder_reports_the_same_and_claims_with_no_relay(folder, expected, old_chain):
    chain, url = old_chain
    status = expected["worker_status"]
    assert_kept(status, run_worker(folder, url, "status"))
    (folder / "wallet").write_text(key("owner").secret.hex())
    claim = run_worker(folder, url, "claim", "--wallet", str(folder / "wallet"))
    assert int(claim["claimed"]) == int(status["claimable"]) == chain.claimed(1, key("owner").address) > 0


def test_evidence_reproduces_the_open_case_and_the_saved_appeal_fits_it(folder, old_chain):
    chain, _ = old_chain
    case = chain.open_case(key("cheater").address)
    evidence = EvidenceStore(folder / "validator/evidence").find(case.submission_hash)
    bundle = folder / "validator/evidence" / case.submission_hash
    assert evidence.encode() == (bundle / "evidence.json").read_bytes()
    found = audit(bundle, None, ["cpu"])
    assert (found.submission_hash, found.node) == (case.submission_hash, case.node)
    assert found.recorded == found.outcome == Outcome.FRAUD
    assert found.validator in _VALIDATORS
    assert read_finding(StateFolder(folder / "accused"), case).signature == chain.sign_appeal(key("cheater"), case.id)


def test_a_payment_that_a_crash_left_in_the_journal_is_not_made_twice(old_chain):
    chain, _ = old_chain
    assert chain.transfer(key("operator"), key("payee").address, TOKEN).recovered
    assert chain.token_balance(key("payee").address) == TOKEN


def test_the_orchestrators_store_migrates_and_serves(folder, expected, ledger, old_chain):
    chain, _ = old_chain
    with open_pool(folder, chain, lambda: expected["time"]) as pool:
        assert_kept(expected["api"], pool.get(expected["api"]))
        told = pool.call("node", messages.Heartbeat()).results
        assert told == tuple(result for _, result in reversed(ledger.recent_results(100)))
        unsent = ledger.next_unsent()
        receipt = pool.call("node", messages.Submit(submission=unsent)).receipt
        assert receipt.submission_hash == unsent.hash(chain.domain)
        checks = [check for name in VALIDATORS * 2 for check in pool.call(name, messages.RequestJob(capacity=4)).checks]
    waiting = {check.receipt.submission_hash: check for check in checks}
    assert len(waiting) == ledger.totals().submitted - ledger.totals().accept == 2
    for submission_hash, check in waiting.items():
        assert check.submission == ledger.submission(submission_hash)
        assert check.receipt.signer(chain.domain) == key("operator").address


def test_the_operators_order_and_the_unsent_notice_outlast_the_upgrade(folder, expected, old_chain):
    chain, _ = old_chain
    with open_pool(folder, chain, lambda: expected["time"]) as pool:
        state = pool.call("operator", messages.GetAdminState())
        pool.announce_cases()
        with pool.context.database.transaction() as db:
            (stored,) = db.scalars(select(NoticeRow.document))
    assert state.bans == {key("cheat-owner").address: "fraud"}
    assert [order.signed.signer(chain.domain) for order in state.orders] == [key("operator").address]
    notice = Notice.decode(stored)
    assert_kept(json.loads(stored), notice)
    assert (notice.event, notice.case.node) == ("case.opened", key("cheater").address)


def test_the_trainer_resumes_its_checkpoint_and_finishes_on_the_stored_batch(folder, expected, old_chain, monkeypatch):
    monkeypatch.setenv("PRIME_RUN_STEPS", "3")
    job = read_job(folder)
    assert read_checkpoint(job) == expected["checkpoint"]
    metrics = (job.run.dir / "metrics.jsonl").read_bytes()
    with open_pool(folder, old_chain[0], lambda: expected["time"]) as pool:
        assert train(job, pool.link("trainer"), key=key("trainer"))
        status = pool.get(["/v1/status"])["/v1/status"]
    assert (status["state"], status["before"]) == ("finished", expected["api"]["/v1/status"]["before"])
    newest = Store(job.run.store_path).newest()
    assert (newest.version, newest.delta.base) == (3, expected["versions"][2])
    assert content_hash(job.run.dir / "final-model") == newest.content_hash
    added = (job.run.dir / "metrics.jsonl").read_bytes().removeprefix(metrics)
    assert json.loads(added)["step"] == 3


def test_an_earlier_peers_frames_are_understood(release):
    assert_frames_are_understood(release)


def assert_frames_are_understood(folder):
    for kind, (asked, answered) in read_json(folder / "frames.json").items():
        request = wire.unpack_request(asked.encode())
        assert type(request).__name__ == kind
        for frame, message in ((asked, request), (answered, wire.unpack_reply(request, answered.encode()))):
            assert_kept(json.loads(frame.partition("\n")[2]), message)
