"""Issues leases to nodes in good standing, and expires those that never come back."""

import secrets

import structlog
from sqlalchemy import select
from sqlalchemy.orm import Session

from prime_common.protocol.base import Address, Hash
from prime_common.protocol.group import PolicyVersion, Sampling
from prime_common.protocol.work import Assignment, SignedAssignment, sign_assignment
from prime_common.runtime.metrics import counter_by
from prime_orchestrator.context import Run
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.leasing.seal import seal
from prime_orchestrator.members.reputation import narrow_window
from prime_orchestrator.store.database import count_rows
from prime_orchestrator.store.tables import GameRow, LeaseRow, LeaseState, NodeRow, RedoRow
from prime_orchestrator.verdicts.redo import next_redo, pass_on

log = structlog.get_logger()
_LEASES = counter_by(
    "prime_orchestrator_leases", "Leases issued, and those that expired.", "event", ("issued", "expired")
)


def issue_lease(
    db: Session, run: Run, prompts: Prompts, node: Address, proven: bool, policy: PolicyVersion, now: float
) -> SignedAssignment:
    """Only a proven node takes over what another left, so that new addresses cannot use up a problem's attempts."""
    if proven and (draw := next_redo(db, node)):
        db.delete(draw)
    else:
        draw = _new_draw(db, run, prompts, node)
    return sign_lease(db, run, draw, node, policy, now)[0]


def sign_lease(
    db: Session, run: Run, draw: RedoRow | GameRow, node: Address, policy: PolicyVersion, now: float
) -> tuple[SignedAssignment, LeaseRow]:
    assignment = Assignment(
        pool_id=run.pool_id,
        run_hash=run.run_hash,
        rules_hash=run.rules_hash,
        policy_version=policy.version,
        policy_hash=policy.hash,
        node=node,
        sampling=Sampling.decode(draw.sampling),
        issued_at=int(now),
        # A second more for each attempt, so that no two leases have the same hash.
        deadline=int(now) + run.settings.lease_seconds + draw.attempt - 1,
    )
    if run.charter:
        assignment = seal(db, assignment)
    lease = sign_assignment(run.key, run.domain, assignment)
    db.add(
        row := LeaseRow(
            hash=assignment.hash(),
            node=node,
            policy_version=policy.version,
            issued_at=now,
            deadline=assignment.deadline,
            target_tokens=draw.target_tokens,
            attempt=draw.attempt,
            problem=draw.problem,
            document=lease.encode(),
        )
    )
    _LEASES.labels("issued").inc()
    return lease, row


def _new_draw(db: Session, run: Run, prompts: Prompts, node: Address) -> RedoRow:
    """A first attempt, in the form of the later ones. It is never stored."""
    prompt = prompts.take(db, _speed_rank(db, db.get_one(NodeRow, node)) if prompts.sorts_by_speed else 0)
    problem, sampling = prompt.problem.encode(), new_sampling(run, prompt.tokens, prompt.draw).encode()
    return RedoRow(attempt=1, target_tokens=prompt.target_tokens, problem=problem, sampling=sampling)


def new_sampling(run: Run, prompt_tokens: tuple[int, ...], draw: int) -> Sampling:
    return Sampling(
        prompt_tokens=prompt_tokens,
        group_size=run.rules.group_size,
        temperature=run.rules.temperature,
        max_tokens=run.rules.max_tokens,
        stop_tokens=run.rules.model.stop_tokens,
        seed=new_seed(draw),
    )


def new_seed(draw: int) -> Hash:
    return f"0x{secrets.token_hex(24)}{draw:016x}"


def draw_of(sampling: Sampling) -> int:
    """A seed is 24 random bytes and its problem's place in the data, so that a lost lease still names its problem."""
    return int(sampling.seed[-16:], 16)


def _speed_rank(db: Session, node: NodeRow) -> float:
    """A node that has not been measured counts as the slowest."""
    measured = NodeRow.tokens_per_second > 0
    slower = count_rows(db, measured & (NodeRow.tokens_per_second < node.tokens_per_second))
    return (slower + 0.5) / (count_rows(db, measured) or 1) if node.tokens_per_second else 0


def expire_leases(db: Session, run: Run, now: float) -> None:
    query = select(LeaseRow).where(LeaseRow.state == LeaseState.OPEN, LeaseRow.deadline < int(now))
    for lease in db.scalars(query).all():
        expire_lease(db, run, lease, now)


def expire_lease(db: Session, run: Run, lease: LeaseRow, now: float) -> None:
    """Each expiry halves the node's window, so a node that drops the groups it dislikes gets less work."""
    pass_on(db, lease)
    lease.state, lease.problem, lease.document = LeaseState.EXPIRED, None, None
    node = db.get_one(NodeRow, lease.node)
    node.expired += 1
    if lease.issued_at >= run.started_at:
        node.missed += 1
        narrow_window(node, now + run.settings.lease_seconds, "This node let its leases expire.")
    _LEASES.labels("expired").inc()
    log.info("lease expired", node=node.address, lease=lease.hash)
