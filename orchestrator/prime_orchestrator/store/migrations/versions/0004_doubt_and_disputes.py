"""Adds the doubt on a node, and the disputes between validators."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("nodes", sa.Column("doubted_at", sa.Double(), nullable=False, server_default="0"))
    op.add_column("nodes", sa.Column("accepts_to_clear", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_table(
        "disputes",
        sa.Column("first", sa.String(), primary_key=True),
        sa.Column("second", sa.String(), primary_key=True),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.Column("groups", sa.BigInteger(), nullable=False),
        sa.Column("frauds", sa.BigInteger(), nullable=False),
    )
