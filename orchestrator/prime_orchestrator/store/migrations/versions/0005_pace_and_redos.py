"""Adds each node's turnaround, from its accepted work so far, and the problems that wait to be leased again."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for name in ("turnaround_seconds", "timed_at"):
        op.add_column("nodes", sa.Column(name, sa.Double(), nullable=False, server_default="0"))
    timings = sa.text(
        "SELECT s.node AS node, avg(s.received_at - l.issued_at) AS seconds, max(s.received_at) AS at "
        "FROM submissions s JOIN leases l ON l.hash = s.lease_hash WHERE s.outcome = 'accept' GROUP BY s.node"
    )
    write = sa.text("UPDATE nodes SET turnaround_seconds = :seconds, timed_at = :at WHERE address = :node")
    for row in op.get_bind().execute(timings).mappings().all():
        op.get_bind().execute(write, dict(row))
    op.add_column("leases", sa.Column("attempt", sa.BigInteger(), nullable=False, server_default="1"))
    for name in ("held_back", "passed_on"):
        op.add_column("leases", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_table(
        "redos",
        sa.Column("sequence", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("target_tokens", sa.BigInteger(), nullable=True),
        sa.Column("problem", sa.LargeBinary(), nullable=False),
        sa.Column("sampling", sa.LargeBinary(), nullable=False),
    )
