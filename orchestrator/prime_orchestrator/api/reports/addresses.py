"""All about one address: an owner, a node or a validator."""

from typing import Literal

from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.exceptions import HTTPException

from prime_common.protocol.base import Address, Amount
from prime_orchestrator.api.reports.base import PAGE, Filter, Report
from prime_orchestrator.api.reports.nodes import leases_returned
from prime_orchestrator.api.reports.pay import newest_roll
from prime_orchestrator.api.reports.submissions import SubmissionReport, submission_reports
from prime_orchestrator.api.reports.validators import ValidatorReport, validator_report
from prime_orchestrator.api.view import WriterView
from prime_orchestrator.store.tables import THIS_RUN, EpochRow, NodeRow, PaymentRow

_RECENT = 10

Role = Literal["owner", "node", "validator"]


class AddressReport(Report):
    address: Address
    role: Role
    """The first of these that fits."""
    owner: Address
    ban_reason: str | None
    """The operator's own text. Null unless it or its owner is banned."""
    nodes: tuple[Address, ...]
    """The first 500 that it staked in this pool, or the node itself. The figures cover all."""
    nodes_staked: int
    nodes_seen: int
    """Those that have ever connected."""
    stake: Amount
    accepted: int
    rejected: int
    fraud: int
    leases_returned: float | None
    earned: Amount
    settled: Amount | None
    """The part of `earned` that roots on chain cover, claimed or not. Null for a node: its owner is paid."""
    leaf: Amount
    """Its leaf in the newest root on chain: all its settled pay, as an owner and as a validator, claimed or not."""
    validator: ValidatorReport | None
    """If the pool has ever admitted it."""
    recent: tuple[SubmissionReport, ...]
    """The last 10 submissions."""


def address_report(db: Session, view: WriterView, address: Address) -> AddressReport:
    terms, bond = view.terms, view.bonds.get(address)
    role: Role
    if nodes := [node for node in view.nodes.values() if node.owner == address]:
        role, owner, only = "owner", address, Filter(owner=address)
    elif node := view.nodes.get(address):
        role, owner, only, nodes = "node", node.owner, Filter(node=address), [node]
    elif bond:
        role, owner, only = "validator", address, Filter(owner=address)
    else:
        raise HTTPException(404, "The chain shows no node, owner or validator with that address in this pool.")
    rows = db.scalars(select(NodeRow).where(*only.on(owner=NodeRow.owner, node=NodeRow.address))).all()
    settled = select(func.sum(PaymentRow.tokens)).join(EpochRow, EpochRow.index == PaymentRow.epoch)
    settled = settled.where(PaymentRow.owner == address, EpochRow.posted, EpochRow.run == THIS_RUN)
    earlier_pay = sum(row.earlier_pay for row in rows)
    return AddressReport(
        address=address,
        role=role,
        owner=owner,
        ban_reason=view.why_banned(address, owner),
        nodes=tuple(node.address for node in nodes[:PAGE]),
        nodes_staked=len(nodes),
        nodes_seen=len(rows),
        stake=sum(node.stake for node in nodes),
        accepted=sum(row.accepted for row in rows),
        rejected=sum(row.rejected for row in rows),
        fraud=sum(row.fraud for row in rows),
        leases_returned=leases_returned(rows),
        earned=earlier_pay + terms.rules.pay(sum(row.accepted_tokens for row in rows)),
        settled=earlier_pay + terms.rules.pay(db.scalar(settled)) if only.owner else None,
        leaf=newest_roll(db)[address],
        validator=validator_report(db, view, bond) if bond else None,
        recent=tuple(submission_reports(db, only, None, _RECENT)),
    )
