"""Adds validators' pay."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name in ("replayed_tokens", "forfeited_tokens"):
        op.add_column("validators", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "replays",
        sa.Column("submission", sa.String, sa.ForeignKey("submissions.hash"), primary_key=True),
        sa.Column("validator", sa.String, primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("done_at", sa.Double, nullable=False),
        sa.Column("forfeited", sa.Boolean, nullable=False),
        sa.Column("epoch", sa.BigInteger),
        sa.Index("ix_replays_epoch", "epoch", "forfeited", "done_at"),
    )
    op.create_table(
        "wages",
        sa.Column("validator", sa.String, primary_key=True),
        sa.Column("epoch", sa.BigInteger, primary_key=True, index=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
    )
