"""Moves payloads and log-probabilities into files, and lets a batch name its groups in place of holding them."""

import base64
import json

import sqlalchemy as sa
from alembic import context, op

from prime_common.errors import PrimeError

revision = "0009"
down_revision = "0008"


def _put(submission: str, data: bytes) -> str:
    if (files := context.config.attributes["groups"]) is None:
        raise PrimeError("This database is of an earlier release. Start its orchestrator once, to migrate it.")
    return str(files.put(submission, data))


def upgrade() -> None:
    op.add_column("submissions", sa.Column("signature", sa.String()))
    op.add_column("submissions", sa.Column("payload_hash", sa.String()))
    op.add_column("batches", sa.Column("outline", sa.LargeBinary()))
    db = op.get_bind()
    # One row at a time, since together they may be far larger than memory.
    read = sa.text("SELECT document FROM payloads WHERE submission = :name")
    write = sa.text("UPDATE submissions SET signature = :signature, payload_hash = :payload WHERE hash = :name")
    for name in db.scalars(sa.text("SELECT submission FROM payloads")).all():
        submission = json.loads(bytes(db.execute(read, {"name": name}).scalar_one()))
        payload = _put(name, base64.urlsafe_b64decode(submission["payload"]))
        db.execute(write, {"name": name, "signature": submission["signature"], "payload": payload})
    read = sa.text("SELECT logprobs FROM votes WHERE submission = :name AND validator = :validator")
    for name, validator in db.execute(
        sa.text("SELECT submission, validator FROM votes WHERE length(logprobs) > 0")
    ).all():
        _put(name, bytes(db.execute(read, {"name": name, "validator": validator}).scalar_one()))
    op.drop_table("payloads")
    with op.batch_alter_table("votes") as table:
        table.drop_column("logprobs")
