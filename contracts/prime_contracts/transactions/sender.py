"""Sends each transaction once, through crashes, lost replies, lagging nodes and reorgs.

A key has one transaction in flight at most, and it is in the journal before any node sees it. Whoever takes the key's
turn next finishes that transaction first. A call with the same intent gets its receipt instead of a second one.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import structlog
from prometheus_client import Counter

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.signing import Key, hash_bytes
from prime_contracts.errors import ChainUnavailable, OutOfGasFunds
from prime_contracts.rpc.failover import Json, NodeRefusal, quantity
from prime_contracts.rpc.state import ChainState
from prime_contracts.transactions.fees import Fees, l1_fee, quote_fees, raise_fees
from prime_contracts.transactions.inclusion import Replaced, Untraceable, find_confirmed, find_receipt
from prime_contracts.transactions.journal import Transaction
from prime_contracts.units import format_tokens

_MAX_GAS = 2**24
_KEPT_FOR_REORGS = 16
_NEEDS_WAITING = re.compile(r"already|known transaction|nonce.*(low|high)", re.IGNORECASE)
_UNDERPRICED = re.compile(r"underpriced|fee.*(too low|less than)", re.IGNORECASE)

_EVENTS = Counter("prime_transactions", "Transactions by what became of them.", ["event"])

log = structlog.get_logger()


@dataclass(frozen=True)
class SendingPace:
    poll_seconds: float = 0.25
    confirm_seconds: float = 2  # a block must last this long before its receipt counts
    bump_seconds: float = 6
    give_up_seconds: float = 180


@dataclass(frozen=True)
class Call:
    to: Address | None
    data: bytes
    wei: int = 0
    max_gas: int = _MAX_GAS
    description: str = ""  # for whoever signs it elsewhere
    fee_cap: int | None = None  # in wei per gas, however long it then waits


@dataclass(frozen=True)
class Mined:
    receipt: Json
    recovered: bool  # an earlier, interrupted call sent it


class Sender:
    def __init__(self, state: ChainState, pace: SendingPace | None = None) -> None:
        self._state = state
        self._pace = pace or SendingPace()

    def send(
        self, key: Key, intent: str, call: Call | Callable[[], Call], pays: bool = False, once: bool = False
    ) -> Mined:
        """A function for `call` runs in the key's turn, so that a permit's nonce is still free when it is used.

        `pays` marks a call that the contracts would accept twice. With `once`, the intent is never sent again.
        """
        with self._state.journal.turn(key.address, 4 * self._pace.give_up_seconds):
            turn = _Turn(self._state, self._pace, key)
            # Someone who saw a payment vanish in a reorg repeats the command, and means the same payment.
            restored = turn.restore()
            receipt = turn.recover(intent) or restored.get(intent) or turn.trace(intent)
            recovered = receipt is not None
            while receipt is None:
                receipt = turn.send(intent, call if isinstance(call, Call) else call(), pays or once)
                receipt = receipt or turn.trace(intent)
            if not once:
                turn.forget(intent)
            _EVENTS.labels("recovered" if recovered else "mined").inc()
            return Mined(receipt, recovered)

    def finish(self, key: Key, intent_prefix: str) -> None:
        """Finishes the key's interrupted transaction, if it has one whose intent starts so."""
        pending = self._state.journal.read(key.address).pending
        if pending and pending.intent.startswith(intent_prefix):
            with self._state.journal.turn(key.address, 4 * self._pace.give_up_seconds):
                _Turn(self._state, self._pace, key).recover(pending.intent)

    def earlier(self, key: Key, intent: str) -> Json | None:
        """The receipt that `send` would return for this intent without sending anything."""
        return _Turn(self._state, self._pace, key).earlier(intent)

    def forget(self, key: Key, *intents: str) -> None:
        """Ends `once` for these intents."""
        with self._state.journal.turn(key.address, 4 * self._pace.give_up_seconds):
            _Turn(self._state, self._pace, key).forget(*intents)


def _message(sender: Address, call: Call) -> Json:
    return {"from": sender, "data": call.data} | {name: it for name, it in (("to", call.to), ("value", call.wei)) if it}


def estimate_gas(state: ChainState, sender: Address, call: Call) -> int:
    tag = "pending" if state.rpc.simulated else state.tag()
    return int(state.contracts.simulate("estimate_gas", _message(sender, call), tag))


def _hash_of(done: Json | Hash) -> Hash:
    return done if isinstance(done, str) else str(done["transactionHash"])


def _succeeded(receipt: Json) -> bool:
    return quantity(receipt["status"]) == 1


class _Turn:
    """One caller's time with a key and its history."""

    def __init__(self, state: ChainState, pace: SendingPace, key: Key) -> None:
        self._state, self._pace, self._key = state, pace, key
        self._history = state.journal.read(key.address)

    def _record(self, **changes: Any) -> None:
        self._history = self._history.model_copy(update=changes)
        self._state.journal.write(self._key.address, self._history)

    def restore(self) -> dict[str, Json]:
        """Sends again what a reorg dropped, since later nonces wait for it. Returns the new receipts by intent."""
        restored = {}
        nonce = self._state.nonce(self._key.address) if self._history.recent else 0
        for index, transaction in enumerate(self._history.recent):
            if transaction.nonce != nonce:
                continue

            def keep(bumped: Transaction, index: int = index) -> None:
                self._record(recent=(*self._history.recent[:index], bumped, *self._history.recent[index + 1 :]))

            log.warning("a reorg dropped a transaction: sending it again", hash=transaction.hashes[-1])
            _EVENTS.labels("restored").inc()
            receipt = self._drive(transaction, keep)
            done = {k: v for k, v in self._history.done.items() if _hash_of(v) not in transaction.hashes}
            if receipt and _succeeded(receipt):
                restored[transaction.intent] = receipt
                done = dict.fromkeys(self._history.done, receipt) | done
            else:
                log.error("a transaction that a reorg dropped can no longer succeed", intent=transaction.intent)
            self._record(done=done)
            nonce += 1
        return restored

    def recover(self, intent: str) -> Json | None:
        """Finishes an interrupted transaction. Returns the receipt of one with this intent, if there is one."""
        pending = self._history.pending
        if pending and (not pending.refused or self._is_used(pending.nonce)):
            log.info("finishing an interrupted transaction", intent=pending.intent, hash=pending.hashes[-1])
            try:
                receipt = self._finish(pending)
            except _Refused:
                receipt = None
            if receipt and _succeeded(receipt) and pending.intent == intent:
                return receipt
        return self.earlier(intent)

    def trace(self, intent: str) -> Json | None:
        """Looks once more for an untraceable payment with this intent. Failing that, its caller must decide."""
        lost = next((one for one in self._history.untraceable if one.intent == intent), None)
        if lost is None:
            return None
        receipt = find_receipt(self._state, lost)
        self._record(untraceable=tuple(one for one in self._history.untraceable if one is not lost))
        if receipt is None:
            raise PrimeError(
                f"This payment may already have been made, as transaction {' or '.join(lost.hashes)}, and the RPC "
                "node is too far past it to tell. Look on a block explorer, and repeat the command only if it was not."
            )
        return receipt if _succeeded(receipt) else None

    def earlier(self, intent: str) -> Json | None:
        if (done := self._history.done.get(intent)) is None:
            return None
        tx_hash = _hash_of(done)
        # The node's receipt comes first: a reorg may have moved the transaction to another block.
        if receipt := self._state.recall("eth_getTransactionReceipt", tx_hash, outlast_lag=done == tx_hash):
            return receipt
        if isinstance(done, str):
            raise PrimeError(
                f"This was already done, as transaction {tx_hash}, and the RPC node has pruned its receipt. "
                "Nothing was sent. To go on, repeat the command with an archive node's --rpc-url."
            )
        block = self._state.old_block(number := quantity(done["blockNumber"]))
        if number > self._state.head().number or (block and block.hash != done["blockHash"]):
            raise ChainUnavailable(f"Transaction {tx_hash} was mined, and the chain no longer has it. Try again.")
        return done

    def forget(self, *intents: str) -> None:
        """The caller is about to learn the result, so its next call with this intent means a new transaction."""
        if self._history.done.keys() & intents:
            self._record(done={name: value for name, value in self._history.done.items() if name not in intents})

    def send(self, intent: str, call: Call, pays: bool) -> Json | None:
        """None if another machine with this key took the nonce."""
        address = self._key.address
        nonce = self._state.nonce(address)
        gas = min(estimate_gas(self._state, address, call) * 5 // 4, call.max_gas)
        fees = quote_fees(self._state)
        if call.fee_cap is not None and fees.max_fee > call.fee_cap:
            raise ChainUnavailable("Gas has just become too dear for this transaction, so it was not sent.")
        refused = self._history.pending
        transaction = Transaction(
            intent=intent,
            pays=pays,
            nonce=nonce,
            to=call.to,
            data=call.data,
            wei=call.wei or None,
            gas=gas,
            max_fee=fees.max_fee,
            tip=fees.tip,
            fee_cap=call.fee_cap,
            hashes=refused.hashes if refused and (refused.intent, refused.nonce) == (intent, nonce) else (),
        )
        cost = call.wei + gas * fees.max_fee + l1_fee(self._state, self._sign(transaction))
        if (balance := self._state.balance(address)) < cost:
            raise OutOfGasFunds(
                f"{address} holds {format_tokens(balance)} ETH, and this transaction may cost {format_tokens(cost)}. "
                f"Send it ETH on chain {self._state.rpc.chain_id}, then try again."
            )
        try:
            receipt = self._finish(transaction)
        except _Refused as refusal:
            error = OutOfGasFunds if "insufficient funds" in str(refusal).lower() else PrimeError
            raise error(f"The RPC node refused the transaction from {address}: {refusal}.") from None
        if receipt and not _succeeded(receipt):
            # The estimate passed, so another transaction got in between. A receipt has no reason: ask again.
            self._state.contracts.simulate("call", _message(address, call), receipt["blockNumber"])
            raise PrimeError(f"Transaction {_hash_of(receipt)} failed on chain, and only its fee was spent. Try again.")
        return receipt

    def _finish(self, transaction: Transaction) -> Json | None:
        try:
            receipt = self._drive(transaction, lambda signed: self._record(pending=signed))
        except _Refused:
            assert self._history.pending
            self._record(pending=self._history.pending.model_copy(update={"refused": True}))
            raise
        recent, done = self._history.recent, self._history.done
        # A simulator loses blocks only when its user resets it, and then nothing should come back.
        if receipt and not self._state.rpc.simulated:
            earlier = tuple(one for one in recent if one.nonce < transaction.nonce)
            recent = (*earlier, self._history.pending or transaction)[-_KEPT_FOR_REORGS:]
        if receipt and transaction.pays and _succeeded(receipt):
            done = done | {transaction.intent: receipt}
        self._record(pending=None, recent=recent, done=done)
        return receipt

    def _drive(self, transaction: Transaction, save: Callable[[Transaction], None]) -> Json | None:
        """Broadcasts, with higher fees as time passes, until the nonce is used. None if another transaction used it."""
        deadline = time.monotonic() + self._pace.give_up_seconds
        taken = False
        while True:
            raw = self._sign(transaction)
            if (tx_hash := hash_bytes(raw)) not in transaction.hashes:
                transaction = transaction.model_copy(update={"hashes": (*transaction.hashes, tx_hash)})
                save(transaction)
            wait_seconds = self._pace.bump_seconds
            try:
                self._state.rpc.request("eth_sendRawTransaction", "0x" + raw.hex(), refusals=True)
            except NodeRefusal as refusal:
                if _UNDERPRICED.search(str(refusal)):
                    wait_seconds = self._pace.poll_seconds
                elif not (taken or _NEEDS_WAITING.search(str(refusal)) or self._is_used(transaction.nonce)):
                    raise _Refused(str(refusal)) from None
            taken = True
            try:
                if receipt := self._wait(transaction, wait_seconds):
                    return receipt
            except Replaced as outcome:
                # A creation is simply sent again: a spare contract costs only gas.
                if isinstance(outcome, Untraceable) and transaction.pays and transaction.to:
                    self._record(untraceable=(*self._history.untraceable, transaction))
                log.warning("the nonce is used, and this transaction has no receipt", hash=tx_hash)
                return None
            if time.monotonic() > deadline:
                raise ChainUnavailable(
                    f"Transaction {tx_hash} is not mined yet. Try again: that finishes it, and sends no second one."
                )
            if (nonce := self._state.nonce(self._key.address)) < transaction.nonce:
                self.restore()
            if nonce != transaction.nonce:
                continue
            fees = raise_fees(Fees(transaction.max_fee, transaction.tip), quote_fees(self._state))
            if fees and fees.max_fee <= (transaction.fee_cap or fees.max_fee):
                transaction = transaction.model_copy(update={"max_fee": fees.max_fee, "tip": fees.tip})
                _EVENTS.labels("bumped").inc()

    def _is_used(self, nonce: int) -> bool:
        return self._state.nonce(self._key.address) > nonce

    def _wait(self, transaction: Transaction, seconds: float) -> Json | None:
        until = time.monotonic() + seconds
        while True:
            if receipt := find_confirmed(self._state, self._key.address, transaction, self._pace.confirm_seconds):
                return receipt
            if time.monotonic() >= until:
                return None
            time.sleep(self._pace.poll_seconds)

    def _sign(self, transaction: Transaction) -> bytes:
        from eth_account import Account  # slow to import, so not at the top

        fields = {
            "type": 2,
            "chainId": self._state.rpc.chain_id,
            "nonce": transaction.nonce,
            "data": transaction.data,
            "value": transaction.wei or 0,
            "gas": transaction.gas,
            "maxFeePerGas": transaction.max_fee,
            "maxPriorityFeePerGas": transaction.tip,
        } | ({"to": transaction.to} if transaction.to else {})
        return bytes(Account.sign_transaction(fields, self._key.secret).raw_transaction)


class _Refused(PrimeError):
    """The first broadcast was refused outright."""
