"""Adds each node's late submissions and missed deadlines, from its work so far."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for name in ("late", "missed"):
        op.add_column("nodes", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("UPDATE nodes SET missed = expired")
    counts = sa.text(
        "SELECT node, count(*) AS late FROM submissions WHERE outcome = 'reject' AND reason = 'late' GROUP BY node"
    )
    write = sa.text("UPDATE nodes SET late = :late WHERE address = :node")
    for row in op.get_bind().execute(counts).mappings().all():
        op.get_bind().execute(write, dict(row))
