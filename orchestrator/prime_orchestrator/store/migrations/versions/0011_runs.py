"""Adds a pool's runs. All that a database held so far is of run 1."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("rules", sa.LargeBinary(), nullable=False),
        sa.Column("folder", sa.String(), nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("groups_per_step", sa.BigInteger(), nullable=False),
    )
    for table in ("submissions", "epochs"):
        op.add_column(table, sa.Column("run", sa.BigInteger(), nullable=False, server_default="1"))
    for table, name in (("nodes", "earlier_pay"), ("validators", "earlier_pay"), ("validators", "earlier_forfeits")):
        op.add_column(table, sa.Column(name, sa.String(), nullable=False, server_default="0"))
