"""The typed client of the contracts: synchronous, and safe to share between threads.

Each write takes first the key that pays its gas, and returns once the transaction is confirmed. Given an
`Unsigned` key, it sends nothing and raises `Unsent`.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash, Signature
from prime_common.protocol.charter import Charter
from prime_common.protocol.merkle import Leaf, Leaves, Shares
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Domain, Key, hash_bytes, unhex
from prime_common.protocol.verdict import Accusation, SignedVerdict
from prime_contracts.deployment import Deployment
from prime_contracts.errors import OutOfGasFunds, Reverted
from prime_contracts.reader import ChainReader
from prime_contracts.records import NOBODY, Cap, Hardware, Pool, Requirements, TransactionReceipt
from prime_contracts.rpc.failover import Json
from prime_contracts.transactions.descriptions import describe_call
from prime_contracts.transactions.sender import Call, Sender, SendingPace, estimate_gas
from prime_contracts.units import TOKEN, format_tokens
from prime_contracts.unsigned import ANYONE, Printed, Unsent, Unsigned

_JOIN_TYPE = (
    "Join(address owner,uint256 poolId,uint16 gpuCount,uint32 gpuMemoryMib,uint16 cpuCores,uint32 memoryMib,"
    "uint32 diskGib,string gpuModel)"
)
_APPEAL_TYPE = "Appeal(uint256 caseId,bytes32 submissionHash)"
_PERMIT_TYPE = "Permit(address owner,address spender,uint256 value,uint256 nonce,uint256 deadline)"
_TOKEN_NAME = "Swarm"
_PERMIT_SECONDS = 3600
_NO_PERMIT = {"deadline": 0, "v": 0, "r": "00" * 32, "s": "00" * 32}
_MAX_VOTES = 9
LEAVES_AT_ONCE = 256  # a power of two, so that the parts of a pay roll are subtrees of its root
CLAIM_GAS = 180_000  # a first claim among 10,000 owners takes 125,046
ETH_TRANSFER_GAS = 60_000  # an address with code could otherwise burn millions


class Chain(ChainReader):
    def __init__(
        self,
        deployment: Deployment,
        rpc_urls: Sequence[str] | None = (),
        patience_seconds: float = 20,
        pace: SendingPace | None = None,
    ) -> None:
        super().__init__(deployment, rpc_urls, patience_seconds)
        self._sender = Sender(self.state, pace)

    def _intent(self, contract: str, function: str, *details: Any, at: Address | None = None) -> str:
        return f"{function} {hash_bytes(repr((at or self.deployment.address(contract), details)).encode())}"

    def encode(self, contract: str, function: str, *arguments: Any, at: Address | None = None) -> Call:
        to, data = at or self.deployment.address(contract), self.state.contracts.encode(contract, function, *arguments)
        return Call(to, data, description=describe_call(contract, function, arguments))

    def _send(
        self, key: Key, intent: str, call: Call | Callable[[], Call], pays: bool = False, once: bool = False
    ) -> TransactionReceipt:
        if isinstance(key, Unsigned):
            self._keep(key, call if isinstance(call, Call) else call())
            raise Unsent(key)
        mined = self._sender.send(key, intent, call, pays, once)
        return self._receipt(mined.receipt, mined.recovered)

    def _keep(self, key: Unsigned, *calls: Call) -> None:
        """Tries the last call, so that nobody signs a refusal. After other unsent calls, it cannot be tried."""
        if not key.calls and key.address != ANYONE:
            try:
                estimate_gas(self.state, key.address, calls[-1])
            except Reverted as error:
                if error.name != "ERC20InsufficientAllowance":  # the contracts take the SWARM after all other checks
                    raise
        key.chain_id = self.deployment.chain_id
        key.calls += [Printed(str(call.to), call.wei, call.data, call.description) for call in calls]

    def transact(self, key: Key, contract: str, function: str, *arguments: Any) -> TransactionReceipt:
        """For a function that moves none of the sender's SWARM, and that the contract will not do twice."""
        call = self.encode(contract, function, *arguments)
        return self._send(key, self._intent(contract, function, call.data), call)

    def _ask_steward(self, key: Key, function: str, pool_id: int, *arguments: Any) -> TransactionReceipt:
        call = self.encode("Steward", function, pool_id, *arguments, at=self.require_steward(pool_id))
        return self._send(key, self._intent("Steward", function, call.data, at=call.to), call)

    def _pay_in(
        self, key: Key, amount: int, contract: str, function: str, *arguments: Any, once: str | None = None
    ) -> TransactionReceipt:
        """Calls a function whose last argument is a permit for `amount`."""
        if isinstance(key, Unsigned):  # a contract cannot sign a permit, so an approval comes first
            self._require_tokens(key, amount)
            spender = self.deployment.address(contract)
            approved = not key.calls and self.view("Token", "allowance", key.address, spender) >= amount
            approval = [] if approved else [self.encode("Token", "approve", spender, amount)]
            self._keep(key, *approval, self.encode(contract, function, *arguments, _NO_PERMIT))
            raise Unsent(key)

        def build() -> Call:
            return self.encode(contract, function, *arguments, self._permit(key, contract, amount))

        return self._send(key, self._intent(contract, function, once or arguments), build, pays=True, once=bool(once))

    def _require_tokens(self, key: Key, amount: int) -> None:
        if (balance := self.token_balance(key.address)) < amount:
            raise PrimeError(
                f"{key.address} holds {format_tokens(balance)} SWARM, and this takes {format_tokens(amount)}. "
                "On a test chain, get some with: prime-contracts faucet"
            )

    def _permit(self, key: Key, contract: str, amount: int) -> Json:
        self._require_tokens(key, amount)
        deadline, nonce = self.time() + _PERMIT_SECONDS, self.view("Token", "nonces", key.address)
        domain = Domain(self.deployment.chain_id, self.deployment.token, _TOKEN_NAME)
        spender = self.deployment.address(contract)
        signature = unhex(key.sign(domain.digest(_PERMIT_TYPE, key.address, spender, amount, nonce, deadline)))
        return {"deadline": deadline, "v": signature[64], "r": signature[:32].hex(), "s": signature[32:64].hex()}

    # SWARM and ETH

    def faucet(self, key: Key) -> TransactionReceipt:
        return self.transact(key, "Token", "faucet")

    def transfer(self, key: Key, to: Address, amount: int, once: str | None = None) -> TransactionReceipt:
        """A later transfer with the same `once` label returns the first one's receipt, and sends nothing."""
        call = self.encode("Token", "transfer", to, amount)
        intent = self._intent("Token", "transfer", once or call.data)
        return self._send(key, intent, call, pays=True, once=bool(once))

    def send_eth(self, key: Key, to: Address, wei: int, once: str) -> TransactionReceipt:
        """A later call with the same `once` label returns the first one's receipt, and sends nothing."""

        def build() -> Call:
            # A node refuses to estimate what the sender cannot pay for, and that would look like a revert.
            if (balance := self.gas_balance(key.address)) < wei:
                raise OutOfGasFunds(
                    f"{key.address} holds {format_tokens(balance)} ETH, and owes {format_tokens(wei)}. Send it ETH."
                )
            return Call(to, b"", wei, ETH_TRANSFER_GAS, f"Send {format_tokens(wei)} ETH to {to}.")

        return self._send(key, f"ETH {once}", build, pays=True, once=True)

    # Pools

    def create_pool(
        self,
        key: Key,
        rules: Rules | Charter,
        *,
        orchestrator: Address | None = None,
        cap: Cap | None = None,
        endpoints: Sequence[str] = (),
        relays: Sequence[str] = (),
        min_stake: int = 100 * TOKEN,
        quorum: int = 2,
        requirements: Requirements | None = None,
        escrow: int = 0,
    ) -> Pool:
        """With a charter the pool has a steward, and its key and cap can also be set later. With rules it has one run.

        The key, the cap and the escrow each take a transaction. If one fails, the same call finishes the same pool.
        """
        steward = self._new_pools_steward() if isinstance(rules, Charter) else None
        terms = {
            "orchestrator": steward or orchestrator or NOBODY,
            "price_per_token": rules.min_price_per_token if isinstance(rules, Charter) else rules.price_per_token,
            "run_hash": rules.hash(),
            "min_stake": min_stake,
            "slash_bps": rules.slash_bps,
            "quorum": quorum,
            "requirements": asdict(requirements or Requirements()),
        }
        call = self.encode("Registry", "createPool", terms, endpoints, relays)
        creation = self._intent("Registry", "createPool", call.data)

        def build() -> Call:
            self._require_tokens(key, escrow)
            return call

        pool_id = self._send(key, creation, build, once=True).event("PoolCreated").args["pool_id"]
        label = f"first escrow of pool {pool_id}"
        if steward and orchestrator and self.choose_pool(pool_id).orchestrator == NOBODY:
            self.replace_orchestrator(key, pool_id, orchestrator)
        if cap:
            self.set_cap(key, pool_id, cap)
        if escrow:
            self.fund_pool(key, pool_id, escrow, once=label)
        pool = self.choose_pool(pool_id)
        self._sender.forget(key, creation, self._intent("Rewards", "fund", label))
        return pool

    def _new_pools_steward(self) -> Address:
        if not self.is_steward(steward := self.deployment.address("Steward")):
            raise PrimeError(f"{steward} is not this release's Steward. Check the deployment: prime-contracts verify")
        return steward

    def fund_pool(self, key: Key, pool_id: int, amount: int, once: str | None = None) -> TransactionReceipt:
        return self._pay_in(key, amount, "Rewards", "fund", pool_id, amount, once=once)

    def set_endpoints(
        self, key: Key, pool_id: int, endpoints: Sequence[str], relays: Sequence[str]
    ) -> TransactionReceipt:
        return self.transact(key, "Registry", "setEndpoints", pool_id, endpoints, relays)

    def pause_pool(self, key: Key, pool_id: int, paused: bool = True) -> TransactionReceipt:
        return self.transact(key, "Registry", "setPoolPaused", pool_id, paused)

    def close_pool(self, key: Key, pool_id: int) -> TransactionReceipt:
        return self.transact(key, "Registry", "closePool", pool_id)

    def finalize(self, key: Key, pool_id: int, last_epoch: int) -> TransactionReceipt:
        """The orchestrator's word that `last_epoch` (0 if none) covers all the work of a closed pool."""
        if self.steward_of(pool_id):
            return self._ask_steward(key, "signOff", pool_id, last_epoch)
        return self.transact(key, "Rewards", "finalize", pool_id, last_epoch)

    def refund(self, key: Key, pool_id: int) -> TransactionReceipt:
        """Until the settlement window has passed, a stewarded pool's refund takes its operator's key."""
        if self.steward_of(pool_id) and self.allowance(pool_id).signed_off and not self.escrow(pool_id).finalized:
            pool = self.choose_pool(pool_id)
            if self.time() < pool.closed_at + self.parameters().settlement_window:
                return self._ask_steward(key, "refund", pool_id)
        return self.transact(key, "Rewards", "refund", pool_id)

    # Stewarded pools

    def replace_orchestrator(self, key: Key, pool_id: int, orchestrator: Address) -> TransactionReceipt:
        """It also appoints the first."""
        return self._ask_steward(key, "setOrchestrator", pool_id, orchestrator)

    def set_cap(self, key: Key, pool_id: int, cap: Cap) -> TransactionReceipt:
        return self._ask_steward(key, "setCap", pool_id, cap.amount, cap.period_seconds)

    def open_run(self, key: Key, pool_id: int, rules_hash: Hash) -> TransactionReceipt:
        """The run's number is in the receipt's `RunOpened` event."""
        return self._ask_steward(key, "openRun", pool_id, rules_hash)

    def finish_run(self, key: Key, shares: Shares) -> TransactionReceipt:
        outcome = (shares.model_hash, shares.tree().root, shares.hash(), shares.total())
        return self._ask_steward(key, "finishRun", shares.pool_id, shares.run, outcome)

    def strike_outcome(self, key: Key, pool_id: int, run: int) -> TransactionReceipt:
        return self._ask_steward(key, "strikeOutcome", pool_id, run)

    def vouch(self, key: Key, pool_id: int, leaves: Sequence[Leaf]) -> TransactionReceipt:
        """Spends the allowance on up to `LEAVES_AT_ONCE` leaves now, so that a later epoch has them for free."""
        return self._ask_steward(key, "vouch", pool_id, [(leaf.owner, leaf.cumulative) for leaf in leaves])

    # Validators

    def admit_validator(self, key: Key, pool_id: int, validator: Address) -> TransactionReceipt:
        return self.transact(key, "Staking", "admitValidator", pool_id, validator)

    def remove_validator(self, key: Key, pool_id: int, validator: Address) -> TransactionReceipt:
        return self.transact(key, "Staking", "removeValidator", pool_id, validator)

    def bond_validator(self, key: Key, pool_id: int, amount: int) -> TransactionReceipt:
        return self._pay_in(key, amount, "Staking", "bond", pool_id, amount)

    def unbond_validator(self, key: Key, pool_id: int) -> TransactionReceipt:
        return self.transact(key, "Staking", "unbond", pool_id)

    def withdraw_bond(self, key: Key, pool_id: int) -> TransactionReceipt:
        return self.transact(key, "Staking", "withdrawBond", pool_id)

    # Nodes

    def join(self, owner_key: Key, node_key: Key, pool_id: int, stake: int, hardware: Hardware) -> TransactionReceipt:
        *numbers, gpu_model = astuple(hardware)
        digest = self.domain.digest(_JOIN_TYPE, owner_key.address, pool_id, *numbers, hash_bytes(gpu_model.encode()))
        arguments = (pool_id, node_key.address, stake, asdict(hardware), node_key.sign(digest))
        return self._pay_in(owner_key, stake, "Staking", "join", *arguments)

    def leave(self, key: Key, node: Address) -> TransactionReceipt:
        return self.transact(key, "Staking", "leavePool", node)

    def withdraw(self, key: Key, node: Address) -> TransactionReceipt:
        return self.transact(key, "Staking", "withdraw", node)

    # Cases

    def accuse(self, key: Key, accusation: Accusation) -> TransactionReceipt:
        """The case's id is in the receipt's `Accused` event."""
        submission, assignment = accusation.submission, accusation.submission.assignment
        evidence = {
            "pool_id": assignment.pool_id,
            "run_hash": assignment.run_hash,
            "assignment_hash": assignment.hash(),
            "payload_hash": hash_bytes(submission.payload),
            "issued_at": assignment.issued_at,
            "signature": submission.signature,
        }

        def build() -> Call:
            verdicts = self._counting_verdicts(self.choose_pool(assignment.pool_id), accusation.verdicts)
            votes = [{"details_hash": one.verdict.details_hash(), "signature": one.signature} for one in verdicts]
            return self.encode("Staking", "accuse", evidence, votes)

        return self._send(key, self._intent("Staking", "accuse", submission.hash(self.domain)), build)

    def _counting_verdicts(self, pool: Pool, verdicts: Sequence[SignedVerdict]) -> Sequence[SignedVerdict]:
        """One void vote fails an accusation, so it is left out if a quorum remains. If not, the revert names it."""
        if len(verdicts) <= pool.quorum:
            return verdicts
        voters = {validator.address for validator in self.validators(pool.id) if validator.can_vote(pool)}
        counting = {signer: one for one in verdicts if (signer := one.signer(self.domain)) in voters}
        return (list(counting.values()) if len(counting) >= pool.quorum else verdicts)[:_MAX_VOTES]

    def appeal(self, key: Key, case_id: int) -> TransactionReceipt:
        return self.transact(key, "Staking", "appeal", case_id)

    def sign_appeal(self, node_key: Key, case_id: int) -> Signature:
        """Sends nothing. Anyone with gas can pass the signature to `relay_appeal`."""
        return node_key.sign(self.domain.digest(_APPEAL_TYPE, case_id, self.require_case(case_id).submission_hash))

    def relay_appeal(self, key: Key, case_id: int, signature: Signature) -> TransactionReceipt:
        return self.transact(key, "Staking", "appealBySignature", case_id, signature)

    def rule(self, key: Key, case_id: int, upheld: bool) -> TransactionReceipt:
        """`upheld` is said of the accusation: True slashes the node, and False cuts the accusers' bonds."""
        return self.transact(key, "Staking", "rule", case_id, upheld)

    def execute(self, key: Key, case_id: int) -> TransactionReceipt:
        return self.transact(key, "Staking", "execute", case_id)

    def dismiss(self, key: Key, case_id: int) -> TransactionReceipt:
        return self.transact(key, "Staking", "dismiss", case_id)

    # Rewards

    def settle(self, key: Key, leaves: Leaves) -> TransactionReceipt:
        """A steward sees every leaf, so there a long pay roll takes several transactions. This gives the last."""
        pool_id, lines = leaves.pool_id, leaves.leaves
        if not self.steward_of(pool_id):
            arguments = (pool_id, leaves.epoch, leaves.tree().root, leaves.total(), leaves.hash())
            return self.transact(key, "Rewards", "settle", *arguments)
        *first, last = (lines[start : start + LEAVES_AT_ONCE] for start in range(0, len(lines), LEAVES_AT_ONCE))
        parts = [self.vouch(key, pool_id, part).event("Promised").args["part"] for part in first]
        rest = [(leaf.owner, leaf.cumulative) for leaf in last]
        return self._ask_steward(key, "settle", pool_id, leaves.epoch, parts, rest, leaves.hash())

    def finish_settling(self, key: Key) -> None:
        """A root that a killed process had begun to send would otherwise be sent with the key's next transaction."""
        self._sender.finish(key, "settle ")

    def finish_sending(self, key: Key) -> None:
        """Finishes any transaction that a killed process had begun, so that reads show all that the key has done."""
        if not isinstance(key, Unsigned):
            self._sender.finish(key, "")

    def claim(
        self,
        key: Key,
        pool_id: int,
        epoch: int,
        owner: Address,
        cumulative: int,
        proof: Sequence[Hash],
        fee_cap: int | None = None,
    ) -> TransactionReceipt:
        """It costs at most CLAIM_GAS times `fee_cap`, and Base's L1 fee."""
        call = self.encode("Rewards", "claim", pool_id, epoch, owner, cumulative, proof)
        call = replace(call, max_gas=CLAIM_GAS, fee_cap=fee_cap)
        return self._send(key, self._intent("Rewards", "claim", call.data), call)
