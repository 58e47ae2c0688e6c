"""Adds what holds back accusations and fraud votes, and marks the results that already have such votes."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("accusations", sa.Column("released", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "accusation_orders",
        sa.Column("sequence", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("document", sa.LargeBinary(), nullable=False),
    )
    withheld = op.create_table(
        "withheld",
        sa.Column("result", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("submission", sa.String(), sa.ForeignKey("submissions.hash"), nullable=False),
    )
    found = []
    query = sa.text("SELECT sequence, document FROM results").execution_options(yield_per=1000)
    for sequence, document in op.get_bind().execute(query):
        result = json.loads(bytes(document))
        if any(signed["verdict"]["outcome"] == "fraud" for signed in result["verdicts"]):
            found.append({"result": sequence, "submission": result["submission_hash"]})
    op.bulk_insert(withheld, found)
