"""Adds the spot check that a submission's validator was offered."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("submissions", sa.Column("spot_check", sa.LargeBinary()))
