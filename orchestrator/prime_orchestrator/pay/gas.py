"""Repays the gas of the accusations that validators were asked to send. It is ETH, so it cannot go through a root."""

import structlog
from sqlalchemy import select

from prime_common.errors import PrimeError
from prime_contracts.errors import ChainUnavailable, OutOfGasFunds, WrongChain
from prime_contracts.records import Case
from prime_contracts.transactions.fees import fair_fee
from prime_orchestrator.cases.watcher import CaseWatcher
from prime_orchestrator.context import Context
from prime_orchestrator.store.tables import AccusationRow, RepaymentRow

log = structlog.get_logger()

_RETRY_SECONDS = 60
_GIVE_UP_SECONDS = 24 * 3600
# Caps, with room to spare. The sender chooses the gas and its price, and could otherwise burn the key's ETH for free.
_ACCUSATION_GAS, _VOTE_GAS, _ACCUSATION_BYTES = 250_000, 100_000, 4096

_OFFERED = select(AccusationRow.submission).where(
    AccusationRow.offered_at > 0, AccusationRow.submission.not_in(select(RepaymentRow.submission))
)


class GasRepayer:
    """It learns of the transaction from the chain, so it takes no validator's word, and needs none."""

    def __init__(self, context: Context, watcher: CaseWatcher) -> None:
        self._context, self._watcher = context, watcher
        self._retry_at: dict[int, float] = {}

    def repay_gas(self) -> None:
        with self._context.database.transaction() as db:
            offered = set(db.scalars(_OFFERED))
        for case in self._watcher.of_pool() or ():
            if case.submission_hash in offered and self._context.clock() >= self._retry_at.get(case.id, 0):
                self._assess(case)
        with self._context.database.transaction() as db:
            due = db.scalars(select(RepaymentRow).where(RepaymentRow.due)).all()
        for row in due:
            self._send(row)

    def _assess(self, case: Case) -> None:
        """Stores what is owed before anything is sent, so that a restart sends the same amount."""
        chain, cause = self._context.chain, "the RPC node does not show it"
        row = RepaymentRow(submission=case.submission_hash, wei=0, due=False)
        try:
            receipt = chain.accusation_receipt(case)
            if receipt and receipt.sender in case.accusers:  # the contract has checked that they are validators
                gas = min(receipt.gas_used, _ACCUSATION_GAS + _VOTE_GAS * len(case.accusers))
                row.wei = min(receipt.fee, fair_fee(chain.state, receipt.block, gas, _ACCUSATION_BYTES))
                row.validator, row.due = receipt.sender, row.wei > 0
        except ChainUnavailable as error:  # some providers serve no logs
            receipt, cause = None, str(error)
        if receipt is None:
            self._retry_at[case.id] = self._context.clock() + _RETRY_SECONDS
            if chain.time() < case.opened_at + _GIVE_UP_SECONDS:
                log.info("an accusation's transaction is not found yet", case=case.id, cause=cause)
                return
            log.error("an accusation's gas is not repaid: its transaction is not found", case=case.id, cause=cause)
        with self._context.database.transaction() as db:
            db.add(row)

    def _send(self, row: RepaymentRow) -> None:
        context, tx_hash = self._context, None
        assert row.validator is not None
        try:
            # After a crash, the key's journal gives the first transaction's receipt, and sends no second one.
            tx_hash = context.chain.send_eth(context.run.key, row.validator, row.wei, once=row.submission).tx_hash
            log.info("repaid an accusation's gas", validator=row.validator, wei=str(row.wei), transaction=tx_hash)
        except (ChainUnavailable, OutOfGasFunds, WrongChain):
            raise
        except PrimeError as error:  # it may have been paid already, or the address burns gas: another try could cost
            log.error("gave up repaying gas", validator=row.validator, wei=str(row.wei), cause=str(error))
        with context.database.transaction() as db:
            stored = db.get_one(RepaymentRow, row.submission)
            stored.due, stored.tx_hash = False, tx_hash
