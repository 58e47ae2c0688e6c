"""The work that may still earn, or is not yet paid. Settlement, draining and the reports all ask here."""

from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_orchestrator.context import Context
from prime_orchestrator.leasing.demand import open_leases
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.tables import EpochRow, ReplayRow
from prime_orchestrator.verdicts.pace import read_pace
from prime_orchestrator.verdicts.states import IN_QUEUE, IS_UNPAID, paid_in
from prime_orchestrator.verdicts.wages import IS_HELD


class Outstanding(NamedTuple):
    open_leases: int
    leases_coming: int  # the open ones that are not overdue
    queue: int
    unsettled: int  # accepted, and under no root on chain
    unsettled_replays: int  # held, or in an epoch that is not on chain

    @property
    def nothing_owed(self) -> bool:
        return not (self.open_leases or self.queue or self.unsettled or self.unsettled_replays)


def read_outstanding(db: Session, context: Context) -> Outstanding:
    leases = open_leases(db, context, read_pace(db, context.run, context.nodes))
    unposted = select(EpochRow.index).where(~EpochRow.posted)
    return Outstanding(
        open_leases=len(leases),
        leases_coming=sum(not lease.overdue for lease in leases),
        queue=count_rows(db, IN_QUEUE),
        unsettled=count_rows(db, IS_UNPAID) + count_rows(db, paid_in(unposted)),
        unsettled_replays=count_rows(db, IS_HELD) + count_rows(db, ReplayRow.epoch.in_(unposted)),
    )
