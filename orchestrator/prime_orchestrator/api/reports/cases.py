"""The pool's cases, as the chain shows them."""

from starlette.exceptions import HTTPException

from prime_common.protocol.base import Address, Amount, Hash
from prime_contracts.records import Case, CaseStatus
from prime_orchestrator.api.reports.base import Filter, Page, Report
from prime_orchestrator.api.view import WriterView


class CaseReport(Report):
    id: int
    node: Address
    owner: Address | None
    """Null until the orchestrator has read the node from the chain."""
    status: CaseStatus
    opened_at: int
    deadline: int
    """To appeal while it is open, and to rule once it is appealed."""
    penalty: Amount
    """Taken from the stake only if the case is executed or upheld."""
    appeal_bond: Amount
    """Taken on top of `penalty` if an appeal is lost."""
    burned: Amount
    """What the case has taken from the node's stake."""
    submission: Hash
    accusers: tuple[Address, ...]


def case_reports(
    view: WriterView, only: Filter, page: Page, accuser: Address | None = None, closed: bool | None = None
) -> list[CaseReport]:
    if view.cases is None:
        raise HTTPException(503, "The orchestrator has not read the cases from the chain yet.")

    def owner_of(case: Case) -> Address | None:
        return node.owner if (node := view.nodes.get(case.node)) else None

    cases = [
        it
        for it in reversed(view.cases)
        if only.node in (None, it.node)
        and only.owner in (None, owner_of(it))
        and accuser in (None, *it.accusers)
        and closed in (None, it.closed)
    ]
    return [
        CaseReport.of(case, owner=owner_of(case), submission=case.submission_hash, burned=_burned(case))
        for case in cases[page.offset :][: page.limit]
    ]


def _burned(case: Case) -> int:
    return {CaseStatus.EXECUTED: case.penalty, CaseStatus.UPHELD: case.penalty + case.appeal_bond}.get(case.status, 0)
