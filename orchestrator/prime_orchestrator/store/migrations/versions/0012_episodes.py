"""Adds the groups of episodes that are under way, and each turn's place in its group."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "games",
        sa.Column("seed", sa.String(), primary_key=True),
        sa.Column("state", sa.String(), nullable=False, index=True),
        sa.Column("begun_at", sa.Double(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in ("attempt", "turn", "fault_weight")),
        *(sa.Column(name, sa.BigInteger()) for name in ("policy_version", "target_tokens")),
        *(sa.Column(name, sa.String()) for name in ("node", "lease", "tip", "fault")),
        sa.Column("counts", sa.JSON()),
        *(sa.Column(name, sa.LargeBinary(), nullable=False) for name in ("problem", "opening", "sampling")),
    )
    op.add_column("leases", sa.Column("turn", sa.BigInteger()))
    for table, names in (("leases", ("game", "follows")), ("submissions", ("game", "record_hash"))):
        for name in names:
            op.add_column(table, sa.Column(name, sa.String()))
    for name in ("held", "grades", "partial"):
        op.add_column("submissions", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    only_turns = sa.text("game IS NOT NULL")
    op.create_index(
        "ix_submissions_game", "submissions", ["game"], sqlite_where=only_turns, postgresql_where=only_turns
    )
    op.add_column("batches", sa.Column("episode_means", sa.JSON()))
