"""A file from a later release is refused with the advice to upgrade, and left as it is."""

import ast
import gzip
import json
import re
import sqlite3
from contextlib import closing
from functools import reduce
from operator import getitem

import pytest

from prime_common.environments.rewards.code import RewardCode
from prime_common.environments.tools.code import ToolCode
from prime_common.errors import PrimeError
from prime_common.p2p import frames as wire
from prime_common.protocol import messages
from prime_common.protocol.merkle import Leaves, Shares
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import InvalidSubmission, Reason
from prime_common.shardcast import Client, serve
from prime_contracts.deployment import load_deployment
from prime_contracts.transactions.journal import Journal
from prime_devnet.chain.server import serve_chain
from prime_devnet.plan import choose_plan
from prime_node.defence.findings import Finding
from prime_node.pay.earnings import saved_entitlement
from prime_node.state.activity import read_snapshot
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger
from prime_orchestrator.store.database import Database
from prime_trainer.cli import options
from prime_trainer.learning.checksums import CHECKSUMS, write_checksums
from prime_trainer.origin import Origin
from prime_trainer.preparing import prepare_run
from prime_trainer.records.metrics import MetricsLog
from prime_trainer.records.rollouts import read_rollouts
from prime_trainer.supply.local_folder import LocalFolder
from prime_validator.calibration.samples import Samples
from prime_validator.evidence.auditing import audit
from tests.formats.conftest import after_the_first
from tests.formats.miniature import documents_path, key, read_checkpoint, read_job
from tests.formats.surface import ROOT
from tests.support.training import ALONE, Swarm, train

_EVIDENCE = "validator/evidence/*/evidence.json"
_LEDGER = "worker/ledger.sqlite"


def decoding(kind):
    return lambda _, path: kind.decode(path.read_bytes(), str(path))


def fetch_newest(folder, _):
    with serve(folder / "run/origin") as origin, Client(folder / "cache", [origin.url], key("trainer").address) as new:
        new.fetch_newest(wait_seconds=0)


def run_audit(_, path):
    audit(path, None, ["cpu"])


def resume(folder, _):
    job = read_job(folder)
    train(job, Swarm(job), key=key("trainer"))


def open_chain(_, path):
    with serve_chain(path.parent):
        pass


def in_ledger(read):
    def reader(_, path):
        with closing(Ledger(path)) as ledger:
            read(ledger)

    return reader


def later(*names):
    """Raises the format of a file's first JSON value, or of the object that these names lead to in it."""

    def change(path):
        text = path.read_text()
        content, end = json.JSONDecoder().raw_decode(text)
        document = reduce(getitem, names, content)
        assert document["format"] < 999
        document["format"] = 999
        path.write_text(json.dumps(content) + text[end:])

    return change


def sql(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as db, db:
            assert db.execute(statement).rowcount

    return change


def later_note(name):
    def change(path):
        Ledger(path).close()  # a later release would have migrated the file before it wrote to it
        sql(f"UPDATE notes SET value = json_set(value, '$.format', 999) WHERE name = '{name}'")(path)

    return change


def document(word, store=documents_path):
    """Finds the one document of a store that holds this word. Its name is its hash."""
    return lambda folder: [path for path in store(folder).glob("documents/*") if word in path.read_bytes()]


def later_lines(path):
    path.write_bytes(gzip.decompress(path.read_bytes()))
    later()(path)
    path.write_bytes(gzip.compress(path.read_bytes()))


def open_local_run(folder, _):
    LocalFolder(options.read_job(folder / "local.toml"))


def later_position(path):
    later()(path)
    (path.parent / CHECKSUMS).unlink(missing_ok=True)
    write_checksums(path.parent, ALONE)  # as the later release would have


def later_order(path):
    head, _, body = json.loads(path.read_bytes())["GiveOrder"][0].partition("\n")
    path.write_text(body)
    later("signed", "order")(path)
    path.write_text(f"{head}\n{path.read_text()}")


# By the name of the format's class: its file, a change that dates it later, and the product's reader.
FORMATS = {
    "Deployment": ("deployment.json", later(), lambda _, path: load_deployment(path)),
    "Rules": ("run/rules.json", later(), lambda folder, _: read_job(folder)),
    "Calibration": ("calibration.json", later(), lambda folder, _: prepare_run(read_job(folder), key("trainer"))),
    "Samples": ("samples.json", later(), decoding(Samples)),
    "Plan": ("plan.json", later(), lambda folder, _: choose_plan(folder)),
    "Manifest": ("run/origin/versions/2/manifest.json", later(), fetch_newest),
    "Index": ("run/origin/index.json", later(), fetch_newest),
    "Leaves": (document(b'"leaves"'), later(), decoding(Leaves)),
    "Position": (
        "run/trainer/checkpoints/step-2/position.json",
        later_position,
        lambda f, _: read_checkpoint(read_job(f)),
    ),
    "Note": ("run/trainer/versions/2.json", later(), lambda f, _: Origin(read_job(f).run).announcement(0, "")),
    "SavedEvaluation": ("run/trainer/evaluations/0.json", later(), resume),
    "Evidence": (_EVIDENCE, later(), run_audit),
    "Receipt": (_EVIDENCE, later("receipt"), run_audit),
    "Submission": (_EVIDENCE, later("submission"), run_audit),
    "Assignment": (_EVIDENCE, later("submission", "lease", "assignment"), run_audit),
    "Verdict": (_EVIDENCE, later("verdict", "verdict"), run_audit),
    "Profile": ("worker/profile.json", later(), lambda _, path: StateFolder(path.parent).profile()),
    "Entitlement": (_LEDGER, later_note("entitlement"), in_ledger(saved_entitlement)),
    "Snapshot": (_LEDGER, later_note("activity"), in_ledger(read_snapshot)),
    "Finding": ("accused/appeals/*.json", later(), decoding(Finding)),
    "KeyHistory": ("transactions/*/0x*.json", later(), lambda _, path: Journal(path.parent).read(path.stem)),
    "Order": ("frames.json", later_order, lambda _, path: wire.unpack_request(path.read_bytes())),
    "the worker's ledger": (_LEDGER, sql("PRAGMA user_version = 999"), lambda _, path: Ledger(path)),
    "the orchestrator's store": (
        "run/orchestrator/store.sqlite",
        sql("UPDATE alembic_version SET version_num = '9999'"),
        lambda _, path: Database(f"sqlite:///{path}"),
    ),
    "the trainer's metrics": ("run/metrics.jsonl", later(), lambda _, path: MetricsLog(path.parent)),
    "the embedded chain": ("chain/*.jsonl", later(), open_chain),
}
# Release 0.1.0 had none of these.
ADDED_FORMATS = {
    "Charter": ("run/charter.json", later(), lambda folder, _: read_job(folder).run.read_charter()),
    "Shares": (document(b'"model_hash"', lambda f: documents_path(f / "episodes")), later(), decoding(Shares)),
    "Checksums": ("run/trainer/checkpoints/step-2/checksums.json", later(), lambda f, _: read_checkpoint(read_job(f))),
    "LocalRun": ("local/trainer/local.json", later(), open_local_run),
    "PinnedCode": (document(b"def ones", lambda f: f / "episodes/run/origin"), later(), decoding(RewardCode)),
    "the tools' code": (document(b"def flip", lambda f: f / "episodes/run/origin"), later(), decoding(ToolCode)),
    "a step's rollouts": ("run/rollouts/step-1.jsonl.gz", later_lines, lambda f, _: list(read_rollouts(f / "run", 1))),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_later_format_is_refused_and_kept(folder, name):
    assert_refused_and_kept(folder, *FORMATS[name])


@after_the_first
@pytest.mark.parametrize("name", ADDED_FORMATS)
def test_a_later_version_of_an_added_format_is_refused_and_kept(folder, name):
    assert_refused_and_kept(folder, *ADDED_FORMATS[name])


def assert_refused_and_kept(folder, pattern, change, read):
    (path,) = pattern(folder) if callable(pattern) else folder.glob(pattern)
    change(path)
    content = path.read_bytes()
    with pytest.raises(PrimeError, match="Upgrade prime-swarm"):
        read(folder, path)
    assert path.read_bytes() == content


def test_a_later_payload_is_rejected_by_name(folder):
    with closing(Ledger(folder / _LEDGER)) as ledger:
        submission = ledger.next_unsent()
    payload, changes = re.subn(rb"(payload_format..)1", rb"\g<1>9", submission.payload, flags=re.DOTALL)
    assert changes == 1
    with pytest.raises(InvalidSubmission) as refusal:
        decode_payload(payload, submission.assignment.sampling, read_job(folder).rules.model)
    assert refusal.value.reason is Reason.UNKNOWN_FORMAT


def test_a_later_peer_protocol_is_refused_by_name():
    with pytest.raises(wire.Refused) as refusal:
        wire.unpack_request(b"999 " + wire.pack(messages.GetRules()).partition(b" ")[2])
    assert refusal.value.code is messages.RefusalCode.UPGRADE


@pytest.mark.parametrize("place", [(), ("model",), "limits"])
def test_rules_with_a_later_field_say_to_upgrade_in_a_file_and_in_a_reply(folder, place):
    rules = json.loads((folder / "run/rules.json").read_bytes())
    if place == "limits":
        place = ("calibration", "reject") if "calibration" in rules else ("limits", "ratios")
    reduce(getitem, place, rules)["max_turns"] = 4
    (folder / "run/rules.json").write_text(json.dumps(rules))
    advice = rf"{'.'.join((*place, 'max_turns'))}\). Upgrade prime-swarm"
    with pytest.raises(PrimeError, match=advice):
        read_job(folder)
    with pytest.raises(PrimeError, match=advice):
        wire.unpack_reply(messages.GetRules(), b"1 RulesReply\n" + json.dumps({"rules": rules, "time": 0}).encode())


def test_a_misspelt_required_field_is_named_and_not_blamed_on_the_release(folder):
    path = folder / "run/rules.json"
    path.write_text(path.read_text().replace('"max_lag"', '"max_lga"'))
    with pytest.raises(PrimeError, match="max_lag: Field required; max_lga") as caught:
        read_job(folder)
    assert "Upgrade" not in str(caught.value)


def test_every_document_that_states_a_format_has_a_fixture():
    sources = (path.read_text() for path in ROOT.glob("*/prime_*/**/*.py"))
    versioned = {
        kind.name
        for source in sources
        if "    format: " in source
        for kind in ast.parse(source).body
        if isinstance(kind, ast.ClassDef)
        and any(re.match(r"format: Literal\[\d", ast.unparse(field)) for field in kind.body)
    }
    # A notice is passed on unread, so its format is for the webhook's receiver.
    assert versioned == {*filter(str.isidentifier, FORMATS | ADDED_FORMATS), "Notice"}
