"""The schema. A change here needs a migration. A run's pay is kept in tokens, since its prices are fixed."""

from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    String,
    TypeDecorator,
    func,
    select,
    text,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

FIRST_WINDOW = 2
_IS_TURN = text("game IS NOT NULL")


class Table(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {int: BigInteger, float: Double}


class Money(TypeDecorator[int]):
    """Base units, as decimal text: they do not fit 64 bits."""

    impl = String
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> str:
        return str(value or 0)

    def process_result_value(self, value: str | None, dialect: Dialect) -> int:
        return int(value or 0)


class RunRow(Table):
    """The newest is the run that the database serves. Policies, batches, redos and games are of that one only."""

    __tablename__ = "runs"
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)  # as on chain; 1 with no charter
    rules: Mapped[bytes]
    folder: Mapped[str]  # its [run] dir, from the pool's
    steps: Mapped[int]
    groups_per_step: Mapped[int]


THIS_RUN = select(func.coalesce(func.max(RunRow.number), 1)).scalar_subquery()


class Fact(Table):
    """A single value: the run's identity, its data position, an evaluation."""

    __tablename__ = "facts"
    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[Any] = mapped_column(JSON)


class NodeRow(Table):
    __tablename__ = "nodes"
    address: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(index=True)
    first_seen: Mapped[float]
    last_seen: Mapped[float] = mapped_column(default=0)  # this and the next are up to a minute behind
    online_seconds: Mapped[float] = mapped_column(default=0)
    window: Mapped[int] = mapped_column(default=FIRST_WINDOW)  # leases that it may hold at once
    paused_until: Mapped[float] = mapped_column(default=0)
    paused_for: Mapped[str] = mapped_column(default="")
    bias: Mapped[bytes | None]
    tokens_per_second: Mapped[float] = mapped_column(default=0)
    turnaround_seconds: Mapped[float] = mapped_column(default=0)  # from lease to receipt, of its accepted work
    timed_at: Mapped[float] = mapped_column(default=0)
    submitted: Mapped[int] = mapped_column(default=0)
    accepted: Mapped[int] = mapped_column(default=0)
    rejected: Mapped[int] = mapped_column(default=0)
    fraud: Mapped[int] = mapped_column(default=0)
    expired: Mapped[int] = mapped_column(default=0)
    late: Mapped[int] = mapped_column(default=0)  # of `submitted`
    missed: Mapped[int] = mapped_column(default=0)  # deadlines, but for those of leases from before a restart
    trained: Mapped[int] = mapped_column(default=0)
    accepted_tokens: Mapped[int] = mapped_column(default=0)  # in this run
    earlier_pay: Mapped[int] = mapped_column(Money, default=0)  # for all the runs before it
    last_reason: Mapped[str | None]
    doubted_at: Mapped[float] = mapped_column(default=0)  # `verdicts.doubt` explains this and the next
    accepts_to_clear: Mapped[int] = mapped_column(default=0)


class ValidatorRow(Table):
    __tablename__ = "validators"
    address: Mapped[str] = mapped_column(primary_key=True)
    strikes: Mapped[float] = mapped_column(default=0)
    barred: Mapped[bool] = mapped_column(default=False)
    passed_over_until: Mapped[float] = mapped_column(default=0)  # because it held a check and gave no verdict
    replayed_tokens: Mapped[int] = mapped_column(default=0)  # of its replays in this run, held or settled
    forfeited_tokens: Mapped[int] = mapped_column(default=0)
    earlier_pay: Mapped[int] = mapped_column(Money, default=0)  # this and the next are of all the runs before
    earlier_forfeits: Mapped[int] = mapped_column(Money, default=0)


class DisputeRow(Table):
    """A running count of the groups on which two validators contradicted each other, with no majority for either."""

    __tablename__ = "disputes"
    first: Mapped[str] = mapped_column(primary_key=True)
    second: Mapped[str] = mapped_column(primary_key=True)
    since: Mapped[float]
    last_at: Mapped[float]
    groups: Mapped[int]
    frauds: Mapped[int]


class PolicyRow(Table):
    __tablename__ = "policies"
    version: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    document: Mapped[bytes]
    seconds: Mapped[float]
    weights_bytes_sent: Mapped[int]
    weights_bytes_full: Mapped[int]


class LeaseState(StrEnum):
    OPEN = "open"
    SUBMITTED = "submitted"
    EXPIRED = "expired"


class LeaseRow(Table):
    __tablename__ = "leases"
    __table_args__ = (Index("ix_leases_state_node", "state", "node"),)
    hash: Mapped[str] = mapped_column(primary_key=True)
    node: Mapped[str] = mapped_column(ForeignKey("nodes.address"))
    state: Mapped[str] = mapped_column(default=LeaseState.OPEN)
    policy_version: Mapped[int]
    issued_at: Mapped[float]
    deadline: Mapped[int]
    target_tokens: Mapped[int | None]
    attempt: Mapped[int] = mapped_column(default=1)  # at this problem and seed
    held_back: Mapped[bool] = mapped_column(default=False)  # if its group goes stale, the node is to blame
    passed_on: Mapped[bool] = mapped_column(default=False)  # its problem and seed have been queued for another node
    game: Mapped[str | None]  # this and the next two are only for a turn. A restore can lose the two.
    turn: Mapped[int | None]  # from 0
    follows: Mapped[str | None]  # the submission of the turn before
    problem: Mapped[bytes | None] = mapped_column(deferred=True)
    document: Mapped[bytes | None] = mapped_column(deferred=True)


class RedoRow(Table):
    """A problem and seed that wait for another lease."""

    __tablename__ = "redos"
    sequence: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    node: Mapped[str]  # which had the last one
    attempt: Mapped[int]
    target_tokens: Mapped[int | None]
    problem: Mapped[bytes]
    sampling: Mapped[bytes]


class GameState(StrEnum):
    NEW = "new"  # the environment has made its prompt
    LEASED = "leased"
    STEPPING = "stepping"  # the environment owes an answer to its last turn
    PARKED = "parked"  # its next turn could not be leased, through no fault of its node's
    LEFT = "left"  # its next turn waits for another node
    STALE = "stale"  # it waits to start again, with another node and the newest version
    ENDED = "ended"  # it waits for verdicts, and then for a batch


class GameRow(Table):
    """A group of episodes that is under way. `verdicts.games` explains it."""

    __tablename__ = "games"
    seed: Mapped[str] = mapped_column(primary_key=True)  # of its environment; its leases' `episode`
    state: Mapped[str] = mapped_column(default=GameState.NEW, index=True)
    begun_at: Mapped[float]
    attempt: Mapped[int] = mapped_column(default=1)
    policy_version: Mapped[int | None]
    node: Mapped[str | None]  # which has it, or had it last
    lease: Mapped[str | None]  # while it is LEASED
    tip: Mapped[str | None]  # the submission of its last turn
    turn: Mapped[int] = mapped_column(default=0)  # the number of the next
    fault: Mapped[str | None]  # of its environment or its reward. It is public.
    fault_weight: Mapped[int] = mapped_column(default=0)
    counts: Mapped[list[dict[str, int]] | None] = mapped_column(JSON)  # each episode's, once all have ended
    target_tokens: Mapped[int | None]
    problem: Mapped[bytes] = mapped_column(deferred=True, deferred_group="documents")
    opening: Mapped[bytes] = mapped_column(deferred=True, deferred_group="documents")  # its first turn's sampling
    sampling: Mapped[bytes] = mapped_column(deferred=True, deferred_group="documents")  # its next turn's


class Use(StrEnum):
    """What a batch did with an accepted group."""

    TRAINED = "trained"
    NO_SIGNAL = "no-signal"
    STALE = "stale"


class SubmissionRow(Table):
    """`verdicts.states` says what its state columns mean, and is their only writer."""

    __tablename__ = "submissions"
    __table_args__ = (
        # For the API. None begins with the node: SQLite would use it for the queue, and read a node's whole history.
        Index("ix_submissions_owner", "owner", "received_at"),
        Index("ix_submissions_owner_node", "owner", "node", "received_at"),
        Index("ix_submissions_owner_epoch", "owner", "epoch", "received_at"),
        Index("ix_submissions_outcome_step", "outcome", "step"),
        Index("ix_submissions_outcome_epoch", "outcome", "epoch", "received_at"),
        Index("ix_submissions_outcome_received_at", "outcome", "received_at"),
        Index("ix_submissions_game", "game", sqlite_where=_IS_TURN, postgresql_where=_IS_TURN),
    )
    hash: Mapped[str] = mapped_column(primary_key=True)
    lease_hash: Mapped[str] = mapped_column(ForeignKey("leases.hash"), unique=True)
    node: Mapped[str] = mapped_column(ForeignKey("nodes.address"))
    owner: Mapped[str]
    run: Mapped[int] = mapped_column(default=1)
    policy_version: Mapped[int]
    received_at: Mapped[float] = mapped_column(index=True)
    tokens: Mapped[int]
    audited: Mapped[bool]
    suspect: Mapped[bool] = mapped_column(default=False)  # a validator has called it fraud
    checker: Mapped[str | None]  # the validator whose turn it is
    dealt_at: Mapped[float] = mapped_column(default=0)
    spot_check: Mapped[bytes | None]  # what that validator was told may do in place of a whole replay
    returned_by: Mapped[str | None]
    returns: Mapped[int] = mapped_column(default=0)
    not_before: Mapped[float] = mapped_column(default=0)
    outcome: Mapped[str | None]
    reason: Mapped[str | None]
    detail: Mapped[str] = mapped_column(default="")
    task_reward: Mapped[float | None]
    has_signal: Mapped[bool] = mapped_column(default=False)
    step: Mapped[int | None]
    use: Mapped[str | None]
    epoch: Mapped[int | None]
    signature: Mapped[str | None]  # the node's. This and the next are null if it was malformed, and once it is pruned.
    payload_hash: Mapped[str | None]  # names its file
    game: Mapped[str | None]  # this and the next four are only for a turn
    held: Mapped[bool] = mapped_column(default=False)
    record_hash: Mapped[str | None]  # names the file of its group, as the environment's answer to it left that
    grades: Mapped[bool] = mapped_column(default=False)  # it ended its group, so its accept has the rewards
    partial: Mapped[bool] = mapped_column(default=False)  # it does not stand for a group of accepted turns
    lease: Mapped[LeaseRow] = relationship()
    votes: Mapped[list["VoteRow"]] = relationship(order_by="VoteRow.cast_at", cascade="all, delete-orphan")


class VoteRow(Table):
    __tablename__ = "votes"
    submission: Mapped[str] = mapped_column(ForeignKey("submissions.hash"), primary_key=True)
    validator: Mapped[str] = mapped_column(primary_key=True)
    cast_at: Mapped[float]
    document: Mapped[bytes]


class ResultRow(Table):
    """What a node is told."""

    __tablename__ = "results"
    __table_args__ = (Index("ix_results_node_sequence", "node", "sequence"), {"sqlite_autoincrement": True})
    sequence: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    node: Mapped[str]
    document: Mapped[bytes]


class WithheldRow(Table):
    """A result whose fraud votes could still open a case. The node gets it without them."""

    __tablename__ = "withheld"
    result: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)  # its sequence
    submission: Mapped[str] = mapped_column(ForeignKey("submissions.hash"))


class ReasonRow(Table):
    """A running count of rejects or frauds."""

    __tablename__ = "reasons"
    outcome: Mapped[str] = mapped_column(primary_key=True)
    reason: Mapped[str] = mapped_column(primary_key=True)
    groups: Mapped[int]


class BatchRow(Table):
    __tablename__ = "batches"
    step: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    made_at: Mapped[float]
    task_reward: Mapped[float]
    mean_tokens: Mapped[float]
    max_lag: Mapped[int]
    no_signal: Mapped[int]
    stale: Mapped[int]
    episode_means: Mapped[dict[str, float] | None] = mapped_column(JSON(none_as_null=True))
    # It has one of these two, until the trainer has a later checkpoint.
    document: Mapped[bytes | None] = mapped_column(deferred=True)  # the whole batch, as release 0.1.0 stored it
    outline: Mapped[bytes | None] = mapped_column(deferred=True)


class EpochRow(Table):
    """Written before its transaction is sent, so that a restart sends the same root."""

    __tablename__ = "epochs"
    index: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    run: Mapped[int] = mapped_column(default=THIS_RUN)  # all that it pays for is of one run
    closed_at: Mapped[float]
    posted: Mapped[bool] = mapped_column(default=False)
    tx_hash: Mapped[str | None]
    owners: Mapped[int]  # this and the next two add up its payments
    groups: Mapped[int]
    tokens: Mapped[int]
    leaves_hash: Mapped[str]
    leaves: Mapped[bytes] = mapped_column(deferred=True)  # last, so that SQLite need not read past it


class PaymentRow(Table):
    """What one epoch added to one owner's pay."""

    __tablename__ = "payments"
    owner: Mapped[str] = mapped_column(primary_key=True)
    epoch: Mapped[int] = mapped_column(primary_key=True, index=True)
    groups: Mapped[int]
    tokens: Mapped[int]


class ReplayRow(Table):
    """A replay that earns pay. Unlike a vote, it stays whatever is decided."""

    __tablename__ = "replays"
    __table_args__ = (Index("ix_replays_epoch", "epoch", "forfeited", "done_at"),)
    submission: Mapped[str] = mapped_column(ForeignKey("submissions.hash"), primary_key=True)
    validator: Mapped[str] = mapped_column(primary_key=True)
    tokens: Mapped[int]
    done_at: Mapped[float]
    forfeited: Mapped[bool] = mapped_column(default=False)
    epoch: Mapped[int | None]


class WageRow(Table):
    """What one epoch added to one validator's pay."""

    __tablename__ = "wages"
    validator: Mapped[str] = mapped_column(primary_key=True)
    epoch: Mapped[int] = mapped_column(primary_key=True, index=True)
    tokens: Mapped[int]


class RepaymentRow(Table):
    """The gas of the transaction that opened a case on this submission."""

    __tablename__ = "repayments"
    submission: Mapped[str] = mapped_column(ForeignKey("submissions.hash"), primary_key=True)
    validator: Mapped[str | None]  # null if no accuser sent it, or it was never found
    wei: Mapped[int]
    due: Mapped[bool]
    tx_hash: Mapped[str | None]  # of the repayment


class AccusationState(StrEnum):
    PENDING = "pending"
    HELD = "held"  # by the breaker, until the operator releases or dismisses it
    DISMISSED = "dismissed"
    OPENED = "opened"  # the node's stake is frozen on chain
    CLOSED = "closed"
    DROPPED = "dropped"


class AccusationRow(Table):
    __tablename__ = "accusations"
    submission: Mapped[str] = mapped_column(ForeignKey("submissions.hash"), primary_key=True)
    node: Mapped[str]
    owner: Mapped[str]
    state: Mapped[str] = mapped_column(default=AccusationState.PENDING, index=True)
    found_at: Mapped[float]
    offered_at: Mapped[float] = mapped_column(default=0)
    offers: Mapped[int] = mapped_column(default=0)
    clean_history: Mapped[bool]
    released: Mapped[bool] = mapped_column(default=False)  # by the operator, so the breaker cannot hold it again


class OrderRow(Table):
    """An order that the operator has signed. Each series of orders has a table."""

    __abstract__ = True
    sequence: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    received_at: Mapped[float]
    document: Mapped[bytes]


class AdminActionRow(OrderRow):
    __tablename__ = "admin_actions"


class AccusationOrderRow(OrderRow):
    __tablename__ = "accusation_orders"


class BanRow(Table):
    __tablename__ = "bans"
    address: Mapped[str] = mapped_column(primary_key=True)  # a node, an owner or a validator
    reason: Mapped[str]


class NoticeRow(Table):
    """A webhook call that has yet to succeed."""

    __tablename__ = "notices"
    sequence: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    hook: Mapped[str]  # the hash of the URL, which is a secret
    made_at: Mapped[float]
    attempts: Mapped[int] = mapped_column(default=0)
    not_before: Mapped[float] = mapped_column(default=0)
    document: Mapped[bytes]


IS_KEPT = BatchRow.outline.is_not(None) | BatchRow.document.is_not(None)
AWAITS_CASE = AccusationRow.state.in_((AccusationState.PENDING, AccusationState.HELD))
UNRESOLVED = AccusationRow.state.in_((AccusationState.PENDING, AccusationState.HELD, AccusationState.OPENED))
