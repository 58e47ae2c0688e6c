"""Adds the repayments of accusations' gas."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "repayments",
        sa.Column("submission", sa.String, sa.ForeignKey("submissions.hash"), primary_key=True),
        sa.Column("validator", sa.String),
        sa.Column("wei", sa.BigInteger, nullable=False),
        sa.Column("due", sa.Boolean, nullable=False),
        sa.Column("tx_hash", sa.String),
    )
