"""`prime-worker status`: am I earning, and if not, why? It still answers when the daemon or the chain is down."""

from collections.abc import Callable, Iterator
from contextlib import closing

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.text import printable
from prime_contracts.claims import best_entitlement, payable
from prime_contracts.client import Chain
from prime_contracts.records import CaseStatus, Node, NodeStatus
from prime_contracts.units import format_time, format_tokens
from prime_node.commands.connecting import find_profile, trusted_rpc_urls
from prime_node.commands.funds import Json, saved_claim, withdrawable_at
from prime_node.defence.findings import read_finding
from prime_node.pay.watch import saved_complaint
from prime_node.pool.membership import advise_gas
from prime_node.pool.standing import obstacle_on_chain
from prime_node.settings import WorkerSettings
from prime_node.state.activity import State, read_halt, read_snapshot
from prime_node.state.efforts import Fate
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger, Totals
from prime_node.state.startup import read_startup

_PATIENCE_SECONDS = 4
_RECENT = 8
_FROM_CHAIN = ("owner", "pool_id", "stake", "withdrawable_at", "claimable", "claimed", "case")


def read_status(settings: WorkerSettings, network: str | None, find_owner: Callable[[], Address] | None) -> Json:
    """What could not be read is None, and `warnings` says why."""
    state = StateFolder(settings.state_dir)
    key = state.existing_key()
    if key is None and find_owner is None:
        raise PrimeError(
            f"{state.path} holds no node. Pass its --state-dir, or --wallet FILE to see the wallet's nodes."
        )
    status = {"node": key.address if key else None, **_local(state), **dict.fromkeys(_FROM_CHAIN)}
    status |= {"nodes": [], "warnings": []}
    try:
        profile = find_profile(settings, network, state)
    except PrimeError as error:
        if not status["running"]:
            raise
        status["warnings"].append(str(error))  # a first start has not saved its deployment yet
        return status
    with Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS) as chain:
        try:
            node = chain.node(key.address) if key else None
        except PrimeError as error:
            status["warnings"].append(str(error))
            return status
        owner = node.owner if node else find_owner() if find_owner else None
        try:
            _add_chain(status, chain, state, node, owner, settings.pool_id)
        except PrimeError as error:
            status["warnings"].append(printable(str(error)[:500]))
    return status


def _local(state: StateFolder) -> Json:
    snapshot, halt, totals, unsent, withheld, recent = None, None, Totals(), 0, 0, []
    if state.ledger_path.exists():
        with closing(Ledger(state.ledger_path)) as ledger:
            snapshot, totals, unsent = read_snapshot(ledger), ledger.totals(), len(ledger.outbox())
            recent, halt = ledger.recent_results(_RECENT), saved_complaint(ledger) or read_halt(ledger)
            withheld = ledger.count_efforts(Fate.WITHHELD)
    alive = (one for one in (snapshot, read_startup(state)) if one and one.is_live())
    live = max(alive, key=lambda one: one.updated_at, default=None)
    return {
        "running": live is not None,
        "state": live.state if live else State.STOPPED,
        "detail": live.detail if live else "No daemon is working in this state folder. Run: prime-worker start",
        "stopped": printable(halt[:500]) if halt else None,
        "policy_version": snapshot.policy_version if snapshot else None,
        "tokens_per_second": live.tokens_per_second if live else 0,
        "submitted": totals.submitted,
        "unsent": unsent,
        "accepted": totals.accept,
        "rejected": totals.reject,
        "fraud": totals.fraud,
        "withheld": withheld,
        "earned": str(totals.owed),
        "recent_verdicts": [
            {
                "time": int(seen_at),
                "submission": result.submission_hash,
                "outcome": result.outcome,
                "reason": result.reason,
                "detail": printable(result.detail[:500]),
                "pay": str(result.pay),
            }
            for seen_at, result in recent
        ],
    }


def _add_chain(
    status: Json, chain: Chain, state: StateFolder, node: Node | None, owner: Address | None, pool_id: int | None
) -> None:
    nodes = chain.nodes_of(owner) if owner else []
    status |= {"owner": owner, "nodes": [_node(chain, state, one) for one in nodes]}
    if node:
        own = _node(chain, state, node)
        status |= {name: own[name] for name in ("pool_id", "stake", "withdrawable_at", "case")}
        pool = chain.choose_pool(node.pool_id)
        if obstacle := obstacle_on_chain(pool, node):
            status["state"], status["detail"] = obstacle
        if pool.slash_bps and node.status is NodeStatus.ACTIVE and not chain.gas_balance(node.address):
            status["warnings"].append(advise_gas(node.address))
    else:
        status["stake"] = str(sum(one.stake for one in nodes))
        if not status["running"]:  # or else it is about to stake
            status["state"] = State.UNREGISTERED
            status["detail"] = "This state folder has no staked node. To stake one: prime-worker start --wallet FILE"
    if owner:
        pool_ids = {node.pool_id} if node else {one.pool_id for one in nodes if pool_id in (None, one.pool_id)}
        claimed = {number: chain.claimed(number, owner) for number in pool_ids}
        status["claimed"] = str(sum(claimed.values()))
        pools = map(chain.choose_pool, pool_ids)
        best = {pool.id: best_entitlement(chain, pool, owner, saved_claim(chain, pool, owner, state)) for pool in pools}
        status["claimable"] = str(sum(max(payable(chain, one) - claimed[n], 0) for n, one in best.items() if one))


def _node(chain: Chain, state: StateFolder, node: Node) -> Json:
    case = None
    if node.open_case:
        found = chain.require_case(node.open_case)
        finding, is_open = read_finding(state, found), found.status is CaseStatus.OPEN
        case = {
            "id": found.id,
            "status": found.status,
            "submission": found.submission_hash,
            "penalty": str(found.penalty),
            "appeal_bond": str(found.appeal_bond),
            "appeal_deadline": found.deadline if is_open else None,
            "ruling_deadline": None if is_open else found.deadline,
            "replay": finding.replay if finding else None,
            "replay_detail": finding.detail if finding else None,
            "relay_command": finding.relay_command() if finding and is_open else None,
        }
    return {
        "address": node.address,
        "pool_id": node.pool_id,
        "status": node.status,
        "stake": str(node.stake),
        "withdrawable_at": withdrawable_at(chain, node),
        "case": case,
    }


def describe_status(status: Json) -> list[str]:
    return [f"{label:<11}{text}" for label, text in _lines(status)]


def _tokens(amount: str | None) -> str:
    return "unknown" if amount is None else f"{format_tokens(int(amount))} SWARM"


def _lines(status: Json) -> Iterator[tuple[str, str]]:
    daemon = "" if status["running"] or status["state"] is State.STOPPED else " (no daemon is running)"
    yield "State", f"{status['state']}{daemon}. {status['detail']}".strip()
    if status["stopped"] not in (None, status["detail"]):
        yield "Stopped", status["stopped"]
    yield "Owner", status["owner"] or "unknown"
    if status["node"]:
        yield "Node", status["node"] + (f" in pool {status['pool_id']}" if status["pool_id"] else "")
        version = "none yet" if status["policy_version"] is None else status["policy_version"]
        yield "Policy", f"version {version}, {status['tokens_per_second']:g} completion tokens a second"
        counts = ", ".join(
            f"{status[name]} {name}" for name in ("submitted", "accepted", "rejected", "fraud", "unsent")
        )
        yield "Groups", counts
        if status["withheld"]:
            yield "Withheld", f"{status['withheld']} groups are unpaid, and no bonded validator's verdict says why"
        yield "Earned", f"{_tokens(status['earned'])} by this node"
    yield (
        "Claimable",
        f"{_tokens(status['claimable'])} for all of the owner's nodes; claimed {_tokens(status['claimed'])}",
    )
    for node in status["nodes"]:
        if node["status"] is not NodeStatus.WITHDRAWN:
            free = f", withdrawable from {format_time(node['withdrawable_at'])}" if node["withdrawable_at"] else ""
            yield "Stake", f"{_tokens(node['stake'])} on {node['address']}, {node['status']}{free}"
        if node["case"]:
            yield from _case_lines(node["case"])
    for number, one in enumerate(status["recent_verdicts"]):
        why = f"{one['reason']}: {one['detail']}".strip(": ") if one["reason"] else _tokens(one["pay"])
        yield "" if number else "Verdicts", f"{format_time(one['time'])}  {one['outcome']:<7}{why}"
    for warning in status["warnings"]:
        yield "Warning", warning


def _case_lines(case: Json) -> Iterator[tuple[str, str]]:
    if case["appeal_deadline"]:
        deadline = format_time(case["appeal_deadline"])
        yield (
            "Case",
            f"{case['id']} is open: {_tokens(case['penalty'])} are burned unless it is appealed by {deadline}.",
        )
        yield "", f"To appeal, for a bond of {_tokens(case['appeal_bond'])}: prime-worker appeal --wallet FILE"
    else:
        yield "Case", f"{case['id']} is appealed. The arbiter rules by {format_time(case['ruling_deadline'])}."
    if case["replay"]:
        yield "", f"This node's replay: {case['replay']}. {case['replay_detail']}".strip()
    if case["relay_command"]:
        yield "", f"The node has signed an appeal. Anyone can send it: {case['relay_command']}"
