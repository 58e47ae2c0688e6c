"""What an owner does with the wallet alone: claim, appeal, leave and withdraw. Each returns what it did."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.signing import Key
from prime_contracts.claims import claim_pay, describe_claims
from prime_contracts.client import Chain
from prime_contracts.records import Case, CaseStatus, Node, NodeStatus
from prime_contracts.units import format_time, format_tokens
from prime_contracts.unsigned import Unsent, stop_if_unsent
from prime_node.commands.connecting import find_profile, trusted_rpc_urls
from prime_node.pay.gas import leftover_gas, return_gas
from prime_node.pay.holdings import saved_claims
from prime_node.settings import WorkerSettings
from prime_node.state.folder import StateFolder

Json = dict[str, Any]


@contextmanager
def connect(settings: WorkerSettings, network: str | None) -> Iterator[tuple[Chain, StateFolder]]:
    state = StateFolder(settings.state_dir)
    profile = find_profile(settings, network, state)
    with Chain(profile.deployment, trusted_rpc_urls(profile)) as chain:
        yield chain, state


def claim(chain: Chain, owner: Key, pool_id: int | None, state: StateFolder) -> Json:
    """From one pool, or from every pool in which the owner ever had a node."""
    pool_ids = sorted({node.pool_id for node in _nodes(chain, owner)}) if pool_id is None else [pool_id]
    pools = map(chain.choose_pool, pool_ids)
    return claim_pay(chain, owner, pools, saved_claims(state.stakes()))


def describe_pay(result: Json) -> list[str]:
    return describe_claims(result, "Accepted work can be claimed after the pool's next settlement.")


def parse_signature(text: str | None) -> str | None:
    if text and not re.fullmatch(r"0x[0-9a-f]{130}", text := text.strip().lower()):
        raise PrimeError("--signature takes 0x and 130 hex digits. Copy it whole from `prime-worker status`.")
    return text


def appeal(chain: Chain, sender: Key, case_id: int | None, signature: str | None) -> Json:
    """The owner's own appeal or, with the node's signature, anyone's relay of it."""
    if signature and case_id is None:
        raise PrimeError("--signature needs --case. `prime-worker status` on the node prints the whole command.")
    case = _only_open_case(chain, sender) if case_id is None else chain.require_case(case_id)
    transaction = None
    if case.status is not CaseStatus.APPEALED:
        receipt = chain.relay_appeal(sender, case.id, signature) if signature else chain.appeal(sender, case.id)
        case, transaction = chain.require_case(case.id), receipt.tx_hash
    return {
        "case_id": case.id,
        "node": case.node,
        "pool_id": case.pool_id,
        "bond": str(case.appeal_bond),
        "ruling_deadline": case.deadline,
        "transaction": transaction,
    }


def describe_appeal(result: Json) -> Iterator[str]:
    yield (
        f"Case {result['case_id']} is appealed, with a bond of {format_tokens(int(result['bond']))} SWARM from the "
        f"stake of {result['node']} in pool {result['pool_id']}. "
        f"Without a ruling by {format_time(result['ruling_deadline'])}, it is dismissed."
    )


def _only_open_case(chain: Chain, owner: Key) -> Case:
    cases = [chain.require_case(node.open_case) for node in _nodes(chain, owner) if node.open_case]
    cases = [case for case in cases if case.status is CaseStatus.OPEN] or cases
    if not cases:
        raise PrimeError(f"No node of {owner.address} has an open case, so there is nothing to appeal.")
    if len(cases) > 1:
        listing = ", ".join(f"case {case.id} against {case.node} in pool {case.pool_id}" for case in cases)
        raise PrimeError(f"Several cases are open: {listing}. Choose one with --case ID.")
    return cases[0]


def leave(chain: Chain, owner: Key, named: Sequence[str], every: bool, pool_id: int | None, state: StateFolder) -> Json:
    """Leaving cannot be undone. So of several nodes only the folder's one stake leaves, unless the owner chooses."""
    nodes = _nodes(chain, owner, named)
    if pool_id is not None and not (nodes := [node for node in nodes if node.pool_id == pool_id]):
        raise PrimeError(f"{'That node is not' if named else 'This wallet has no node'} in pool {pool_id}.")
    if not named and not every:
        here = {folder.node_key().address for folder in state.stakes()}
        own = [node for node in nodes if node.address in here]
        own = [node for node in own if node.status is not NodeStatus.WITHDRAWN] or own
        nodes = own or [node for node in nodes if node.status is NodeStatus.ACTIVE] or nodes
        if len(nodes) > 1 and any(node.status is NodeStatus.ACTIVE for node in nodes):
            listing = ", ".join(f"{node.address} in pool {node.pool_id} ({node.status})" for node in nodes)
            raise PrimeError(
                f"This {'state folder' if own else 'wallet'} has several nodes: {listing}. Choose with --pool ID or "
                "--node ADDRESS, or pass --all for every node of the wallet, on any machine."
            )
    left = []
    for node in nodes:
        transaction = None
        if node.status is NodeStatus.ACTIVE:
            with suppress(Unsent):
                transaction = chain.leave(owner, node.address).tx_hash
        if (moment := withdrawable_at(chain, chain.node(node.address) or node)) is not None:
            facts = {"stake": str(node.stake), "withdrawable_at": moment, "transaction": transaction}
            left.append({"node": node.address, "pool_id": node.pool_id, **facts})
    stop_if_unsent(owner)
    if not left:
        raise PrimeError("That stake has already been withdrawn. For another node, pass --node ADDRESS.")
    return {"owner": owner.address, "nodes": left}


def describe_leaving(result: Json) -> Iterator[str]:
    for one in result["nodes"]:
        moment, stake = format_time(one["withdrawable_at"]), format_tokens(int(one["stake"]))
        yield (
            f"{one['node']} has left pool {one['pool_id']}. From {moment}, prime-worker withdraw returns its "
            f"{stake} SWARM."
        )


def withdraw(chain: Chain, owner: Key, named: Sequence[str], state: StateFolder) -> Json:
    """Withdraws every stake that is free, with its key's leftover gas, and says what holds each of the others."""
    done, held, emptied = [], [], []
    for node in _nodes(chain, owner, named):
        if node.status is NodeStatus.WITHDRAWN:
            emptied.append(node.address)
        elif reason := _free_stake(chain, owner, node):
            held.append(f"{node.address} in pool {node.pool_id} {reason}")
        else:
            with suppress(Unsent):
                receipt = chain.withdraw(owner, node.address)
                facts = {"amount": str(receipt.event("Withdrawn").args["amount"]), "transaction": receipt.tx_hash}
                done.append({"node": node.address, "pool_id": node.pool_id, **facts})
                emptied.append(node.address)
    keys = {key.address: key for key in (folder.node_key() for folder in state.stakes())}
    gas, notes = _return_gas(chain, owner.address, emptied, keys)
    later = "Once that is mined, run this again on the node's machine, to have its key's leftover gas back."
    stop_if_unsent(owner, *held, *notes, *_describe_gas(gas), later)
    if not done and not gas:
        raise PrimeError(
            " ".join(["No stake can be withdrawn now.", *(held or ["It has all been withdrawn."]), *notes])
        )
    total = sum(int(str(entry["amount"])) for entry in done)
    return {"owner": owner.address, "withdrawn": str(total), "nodes": done, "held": held, "gas": gas, "notes": notes}


def _return_gas(
    chain: Chain, owner: Address, nodes: Sequence[Address], keys: dict[Address, Key]
) -> tuple[list[Json], list[str]]:
    """Only a node's own key can send it. A fault here must not hide the withdrawals."""
    returned, notes = [], []
    for node in nodes:
        try:
            if node in keys:
                if wei := return_gas(chain, keys[node], owner):
                    returned.append({"node": node, "amount": str(wei)})
            elif wei := leftover_gas(chain, node):
                notes.append(
                    f"The key of {node} has {format_tokens(wei)} ETH to return. Its daemon does that if it is running. "
                    f"If not, run with its state folder: prime-worker withdraw --unsigned --from {owner}"
                )
        except PrimeError as error:
            notes.append(f"The leftover gas of {node} was not returned. {error}")
    return returned, notes


def _describe_gas(returned: Sequence[Json]) -> Iterator[str]:
    for one in returned:
        yield f"Returned {format_tokens(int(one['amount']))} ETH from the key of {one['node']}."


def describe_withdrawals(result: Json) -> Iterator[str]:
    for one in result["nodes"]:
        yield f"Withdrew {format_tokens(int(one['amount']))} SWARM from {one['node']} in pool {one['pool_id']}."
    yield from (*_describe_gas(result["gas"]), *result["held"], *result["notes"])


def _free_stake(chain: Chain, owner: Key, node: Node) -> str | None:
    """What holds the stake, or None. A case whose appeal got no ruling in time is dismissed on the way."""
    if node.open_case:
        case = chain.require_case(node.open_case)
        if chain.time() < case.deadline:
            return f"is frozen by case {case.id}, whose next deadline is {format_time(case.deadline)}."
        if case.status is CaseStatus.OPEN:
            return f"lost case {case.id}. To free the rest of its stake: prime-contracts case execute {case.id}"
        with suppress(Unsent):
            chain.dismiss(owner, case.id)
    moment = withdrawable_at(chain, node)
    if moment is None:
        return f"has not left its pool. First run: prime-worker leave --node {node.address} --wallet FILE"
    return f"is unbonding until {format_time(moment)}." if chain.time() < moment else None


def withdrawable_at(chain: Chain, node: Node) -> int | None:
    """None for a node that has not left, or that has no stake. What a slash leaves is free at once."""
    if node.status is NodeStatus.UNBONDING:
        return node.left_at + chain.parameters().unbonding_period
    return chain.time() if node.status is NodeStatus.SLASHED else None


def _nodes(chain: Chain, owner: Key, named: Sequence[str] = ()) -> list[Node]:
    nodes = {node.address.lower(): node for node in chain.nodes_of(owner.address)}
    if not nodes:
        raise PrimeError(
            f"{owner.address} has never staked a node in this deployment. Check --wallet and --deployment."
        )
    wanted = dict.fromkeys(name.strip().lower() for name in named)
    if not wanted.keys() <= nodes.keys():
        listing = ", ".join(node.address for node in nodes.values())
        raise PrimeError(f"--node must name a node of this wallet: {listing}.")
    return [nodes[name] for name in wanted or nodes]
