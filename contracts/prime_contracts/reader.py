"""Every read of the contracts. None means that the chain says there is no such thing: a failure always raises."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Self

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address, Hash
from prime_common.protocol.signing import checksum_address
from prime_contracts.build.artifacts import CONTRACTS, find_artifact
from prime_contracts.build.creation import created_address
from prime_contracts.deployment import Deployment
from prime_contracts.following import PoolFollower
from prime_contracts.records import (
    Cap,
    CapState,
    Case,
    CaseStatus,
    Epoch,
    Escrow,
    Event,
    FormerKey,
    Hardware,
    Node,
    NodeStatus,
    Parameters,
    Pool,
    PoolRun,
    PoolStatus,
    Requirements,
    TransactionReceipt,
    Validator,
)
from prime_contracts.rpc.failover import KEPT_BLOCKS, Json, Rpc, quantity
from prime_contracts.rpc.state import ChainState

_PAGE = 100
_OWNERS_AT_ONCE = 1000
_LOG_BLOCKS = 200
_LOG_REQUESTS_PER_CALL = 50
_EVENT_STATUSES: dict[str, list[Any]] = {"PoolStatusSet": list(PoolStatus), "CaseClosed": list(CaseStatus)}

log = structlog.get_logger()


def _node(address: Address, fields: Json) -> Node:
    status, hardware = list(NodeStatus)[fields["status"] - 1], Hardware(**fields["self_reported_hardware"])
    fields.update(status=status, self_reported_hardware=hardware)
    return Node(address, **fields)


def _validator(pool_id: int, address: Address, fields: Json) -> Validator:
    return Validator(address, pool_id, **{name: value for name, value in fields.items() if name != "listed"})


def _case(fields: Json) -> Case:
    return Case(**fields | {"status": list(CaseStatus)[fields["status"] - 1]})


def _run(number: int, fields: Json) -> PoolRun:
    if not fields["finished_at"]:
        return PoolRun(number, fields["rules_hash"], fields["opened_at"])
    return PoolRun(number, **fields.pop("outcome"), **fields)


class ChainReader:
    """`rpc_urls` replace the deployment's. `patience_seconds` bounds the retries of one request."""

    def __init__(
        self, deployment: Deployment, rpc_urls: Sequence[str] | None = (), patience_seconds: float = 20
    ) -> None:
        self.deployment = deployment
        self.domain = deployment.domain
        self.state = ChainState(Rpc(rpc_urls or deployment.rpc_urls, deployment.chain_id, patience_seconds))
        self._contracts = {deployment.address(name): name for name in CONTRACTS}
        self._is_steward: dict[Address, bool] = {}
        self._stewards: dict[int, Address | None] = {}  # by pool

    def close(self) -> None:
        self.state.rpc.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def view(
        self, contract: str, function: str, *arguments: Any, tag: str | None = None, at: Address | None = None
    ) -> Any:
        address = at or self.deployment.address(contract)
        return self.state.contracts.view(contract, address, function, arguments, tag or self.state.tag())

    def _items(
        self, contract: str, function: str, *arguments: Any, start: int = 0, limit: int | None = None, **where: Any
    ) -> Iterator[Any]:
        """A paged view's items. A view that returns two lists yields pairs. The lists only grow at the end."""
        end = 2**63 if limit is None else start + limit
        for offset in range(start, end, _PAGE):
            page = self.view(contract, function, *arguments, offset, min(_PAGE, end - offset), **where)
            items = list(zip(*page.values(), strict=True)) if isinstance(page, dict) else page
            yield from items
            if len(items) < _PAGE:
                return

    def time(self) -> int:
        return self.state.time()

    def block_number(self) -> int:
        return self.state.head().number

    def parameters(self) -> Parameters:
        return self._settings[0]

    def arbiter(self) -> Address:
        return self._settings[1]

    @cached_property
    def _settings(self) -> tuple[Parameters, Address]:
        fields = self.view("Staking", "getParameters")
        arbiter = fields.pop("arbiter")
        fields["settlement_window"] = self.view("Rewards", "settlementWindow")
        fields["stake_floor"] = self.view("Registry", "stakeFloor")
        return Parameters(**fields, faucet_amount=self.view("Token", "faucetAmount")), arbiter

    def token_balance(self, address: Address) -> int:
        return int(self.view("Token", "balanceOf", address))

    def token_supply(self) -> int:
        return int(self.view("Token", "totalSupply"))

    def gas_balance(self, address: Address) -> int:
        return self.state.balance(address)

    # Pools

    def _pool(self, fields: Json, tag: str | None = None) -> Pool:
        terms = fields.pop("terms")
        terms["requirements"] = Requirements(**terms["requirements"])
        fields["status"] = list(PoolStatus)[fields["status"] - 1]
        steward = terms["orchestrator"] if self.is_steward(terms["orchestrator"]) else None
        self._stewards[fields["id"]] = steward
        if steward:
            terms |= self._stewardship(fields["id"], steward, tag or self.state.tag())
        return Pool(**fields, **terms, **self.view("Registry", "getEndpoints", fields["id"], tag=tag))

    def pool(self, pool_id: int) -> Pool | None:
        tag = self.state.tag()
        fields = self.view("Registry", "getPool", pool_id, tag=tag)
        return self._pool(fields, tag) if fields["status"] else None

    def pools(self, start: int = 0, limit: int | None = None) -> list[Pool]:
        return [self._pool(fields) for fields in self._items("Registry", "getPools", start=start, limit=limit)]

    def choose_pool(self, pool_id: int | None) -> Pool:
        """That pool in any status or, given None, the only open one."""
        if pool_id is not None:
            if (pool := self.pool(pool_id)) is None:
                raise PrimeError(f"There is no pool {pool_id}. See them with: prime-contracts pool list")
            return pool
        pools = (self._pool(fields) for fields in self._items("Registry", "getPools") if fields["status"] == 1)
        if (only := next(pools, None)) is None or next(pools, None):
            raise PrimeError(
                f"{'Several pools are' if only else 'No pool is'} open. Choose one with --pool ID. "
                "See them with: prime-contracts pool list"
            )
        return only

    def follow_pool(self, pool: Pool) -> PoolFollower:
        return PoolFollower(self.choose_pool, pool)

    # Stewards

    def is_steward(self, address: Address) -> bool:
        """Whether a Steward's own constructor made it, for this deployment. No pool is read through a look-alike.

        Matching code is not enough: another constructor could have left promises in storage that no total covers.
        """
        if address not in self._is_steward:
            genuine = False
            if artifact := find_artifact("Steward", self.state.code(address)):
                wiring = self.state.contracts.encode(
                    "Steward", "deploy", self.deployment.registry, self.deployment.rewards
                )
                creator = self.view("Steward", "creator", at=address)
                genuine = created_address(creator, artifact.bytecode + wiring) == address
            if genuine:
                self._contracts = self._contracts | {address: "Steward"}
            self._is_steward[address] = genuine
        return self._is_steward[address]

    def steward_of(self, pool_id: int) -> Address | None:
        return self._stewards[pool_id] if pool_id in self._stewards else self.choose_pool(pool_id).steward

    def require_steward(self, pool_id: int) -> Address:
        if (steward := self.steward_of(pool_id)) is None:
            raise PrimeError(f"Pool {pool_id} has no steward, so its key and its one run are fixed. Open a new pool.")
        return steward

    def _stewardship(self, pool_id: int, steward: Address, tag: str) -> Json:
        state = self.view("Steward", "getStewardship", pool_id, tag=tag, at=steward)
        keys = (
            self._items("Steward", "getAppointments", pool_id, tag=tag, at=steward) if state["appointments"] > 1 else ()
        )
        return {
            "steward": steward,
            "orchestrator": state["orchestrator"],
            "cap": Cap(state["cap"], state["period"]) if state["cap"] else None,
            "run": _run(state["runs"], state["newest_run"]) if state["runs"] else None,
            "former_keys": tuple(
                FormerKey(old["orchestrator"], new["since"], new["epochs_before"]) for old, new in pairwise(keys)
            ),
        }

    def runs(self, pool_id: int) -> list[PoolRun]:
        """Oldest first. A pool with no steward lists none."""
        if (steward := self.steward_of(pool_id)) is None:
            return []
        return [_run(*pair) for pair in enumerate(self._items("Steward", "getRuns", pool_id, at=steward), 1)]

    def allowance(self, pool_id: int) -> CapState:
        state = self.view("Steward", "getStewardship", pool_id, at=self.require_steward(pool_id))
        return CapState(state["allowance"], state["promised"], state["signed_off"])

    def promises(self, pool_id: int, owners: Sequence[Address]) -> dict[Address, int]:
        """The highest leaf that each has had in a stewarded pool."""
        steward, tag, highest = self.require_steward(pool_id), self.state.tag(), []
        for start in range(0, len(owners), _OWNERS_AT_ONCE):
            some = owners[start : start + _OWNERS_AT_ONCE]
            highest += self.view("Steward", "getPromises", pool_id, some, tag=tag, at=steward)
        return dict(zip(owners, highest, strict=True))

    def has_shares(self, pool_id: int, run: int, owner: Address, shares: int, proof: Sequence[Hash]) -> bool:
        steward = self.require_steward(pool_id)
        return bool(self.view("Steward", "hasShares", pool_id, run, owner, shares, proof, at=steward))

    # Nodes and validators

    def node(self, address: Address) -> Node | None:
        fields = self.view("Staking", "getNode", address)
        return _node(checksum_address(address), fields) if fields["status"] else None

    def nodes(self, pool_id: int, start: int = 0, limit: int | None = None) -> list[Node]:
        """Every node that ever joined the pool, oldest first."""
        return [_node(*pair) for pair in self._items("Staking", "getPoolNodes", pool_id, start=start, limit=limit)]

    def nodes_of(self, owner: Address) -> list[Node]:
        return [_node(*pair) for pair in self._items("Staking", "getOwnerNodes", owner)]

    def validator(self, pool_id: int, address: Address) -> Validator | None:
        fields = self.view("Staking", "getValidator", pool_id, address)
        return _validator(pool_id, checksum_address(address), fields) if any(fields.values()) else None

    def validators(self, pool_id: int) -> list[Validator]:
        """Every validator that the pool ever admitted, oldest first."""
        return [_validator(pool_id, *pair) for pair in self._items("Staking", "getValidators", pool_id)]

    # Cases

    def case(self, case_id: int) -> Case | None:
        fields = self.view("Staking", "getCase", case_id)
        return _case(fields) if fields["status"] else None

    def require_case(self, case_id: int) -> Case:
        if (case := self.case(case_id)) is None:
            raise PrimeError(f"There is no case {case_id}. See them with: prime-contracts case list")
        return case

    def cases(self, start: int = 0, limit: int | None = None) -> list[Case]:
        """Of all pools, oldest first, after skipping `start`."""
        return list(map(_case, self._items("Staking", "getCases", start=start, limit=limit)))

    def cases_of(self, node: Address) -> list[Case]:
        return list(map(_case, self._items("Staking", "getNodeCases", node)))

    def open_case(self, node: Address) -> Case | None:
        """The case that freezes the node's stake, appealed or not."""
        record = self.node(node)
        return self.case(record.open_case) if record and record.open_case else None

    def open_cases(self, pool_id: int) -> list[Case]:
        """Appealed or not."""
        return [case for case in self.cases() if case.pool_id == pool_id and not case.closed]

    # Rewards

    def escrow(self, pool_id: int) -> Escrow:
        return Escrow(**self.view("Rewards", "getEscrow", pool_id))

    def epoch(self, pool_id: int, index: int) -> Epoch | None:
        fields = self.view("Rewards", "getEpoch", pool_id, index)
        return Epoch(index, **fields) if fields["settled_at"] else None

    def latest_epoch(self, pool_id: int) -> Epoch | None:
        tag = self.state.tag()
        index = self.view("Rewards", "epochCount", pool_id, tag=tag)
        return Epoch(index, **self.view("Rewards", "getEpoch", pool_id, index, tag=tag)) if index else None

    def epochs(self, pool_id: int, start: int = 0, limit: int | None = None) -> list[Epoch]:
        items = self._items("Rewards", "getEpochs", pool_id, start=start, limit=limit)
        return [Epoch(index, **fields) for index, fields in enumerate(items, start + 1)]

    def claimed(self, pool_id: int, owner: Address) -> int:
        return int(self.view("Rewards", "claimed", pool_id, owner))

    # History

    def events(self, since_block: int = 0, requests: int = _LOG_REQUESTS_PER_CALL) -> tuple[list[Event], int]:
        """Events from that block on, and the block to ask from next. One call covers 10,000 blocks at most.

        Blocks that the node has pruned are skipped with a warning, so events must never be the only source of a fact.
        """
        start, settled = max(since_block, self.deployment.block), self.state.settled_block()
        events: list[Event] = []

        @cache  # the node's floor moves, so a page that the search found may be gone when asked for again
        def page(first: int) -> Any:
            blocks = {"fromBlock": hex(first), "toBlock": hex(min(first + _LOG_BLOCKS - 1, settled))}
            query = blocks | {"address": [*self._contracts]}
            return self.state.rpc.request(
                "eth_getLogs", query, parse=self._events, prunable=settled - first > KEPT_BLOCKS
            )

        for _ in range(requests):
            if start <= settled and page(start) is None:
                kept = bisect_left(range(settled + 1), True, start, key=lambda first: page(first) is not None)
                log.warning("the RPC node has pruned these blocks: skipping their events", first=start, last=kept - 1)
                start = kept
            if start > settled:
                break
            events += page(start)
            start = min(start + _LOG_BLOCKS, settled + 1)
        return events, start

    def accusation_receipt(self, case: Case) -> TransactionReceipt | None:
        """Of the transaction that opened it. None while a reorg could undo that, and if the node has pruned it."""

        def is_after(number: int) -> bool:
            block = self.state.old_block(number)
            return block is not None and block.timestamp >= case.opened_at

        # The case has no block number, and a search through the logs would take a request for every 200 blocks.
        first = bisect_left(range(self.state.settled_block() + 1), True, self.deployment.block, key=is_after)
        events, _ = self.events(first, requests=1)
        opened = (event for event in events if event.kind == "Accused" and event.args["case_id"] == case.id)
        return next((self.receipt(event.tx_hash) for event in opened), None)

    def _events(self, logs: list[Json]) -> list[Event]:
        events = []
        for entry in logs:
            contract = self._contracts.get(checksum_address(entry["address"]))
            if contract and (decoded := self.state.contracts.event(contract, entry)):
                kind, args = decoded
                if kind in _EVENT_STATUSES:
                    args["status"] = _EVENT_STATUSES[kind][args["status"] - 1]
                events.append(Event(kind, args, entry["transactionHash"], quantity(entry["blockNumber"])))
        return events

    def receipt(self, tx_hash: Hash) -> TransactionReceipt | None:
        """None also if the node has pruned it."""
        reply = self.state.recall("eth_getTransactionReceipt", tx_hash)
        return self._receipt(reply) if reply else None

    def _receipt(self, reply: Json, recovered: bool = False) -> TransactionReceipt:
        gas_used = quantity(reply["gasUsed"])
        return TransactionReceipt(
            tx_hash=reply["transactionHash"],
            block=quantity(reply["blockNumber"]),
            sender=checksum_address(reply["from"]),
            succeeded=quantity(reply["status"]) == 1,
            gas_used=gas_used,
            fee=gas_used * quantity(reply["effectiveGasPrice"]) + quantity(reply.get("l1Fee") or "0x0"),
            events=tuple(self._events(reply["logs"])),
            recovered=recovered,
        )
