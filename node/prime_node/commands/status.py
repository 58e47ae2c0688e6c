"""`prime-worker status`: am I earning, and if not, why? It still answers when the daemon or the chain is down."""

from collections.abc import Callable, Iterator
from contextlib import closing

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.records import CaseStatus, Node
from prime_node.commands.connecting import find_profile, trusted_rpc_urls
from prime_node.commands.funds import Json, withdrawable_at
from prime_node.defence.findings import read_finding
from prime_node.pay.gas import gas_warning, read_purse
from prime_node.pay.holdings import add_up, read_holdings, saved_claims
from prime_node.pay.watch import saved_complaint
from prime_node.pool.standing import obstacle_on_chain
from prime_node.settings import WorkerSettings
from prime_node.state.activity import State, read_halt, read_snapshot
from prime_node.state.efforts import Fate
from prime_node.state.folder import StateFolder
from prime_node.state.ledger import Ledger, Totals
from prime_node.state.startup import read_startup

_PATIENCE_SECONDS = 4
_RECENT = 8
_FROM_CHAIN = ("pool_id", "stake", "withdrawable_at", "claimable", "claimed", "case", "gas")
_SERVING = (State.WORKING, State.DOWNLOADING, State.IDLE)


def read_status(
    settings: WorkerSettings,
    network: str | None,
    find_owner: Callable[[], Address] | None,
    named: Address | None = None,
) -> Json:
    """What could not be read is None, and `warnings` says why. `named` is shown whoever owns the folder's nodes.

    `stakes` describes each node of the folder, and the top level repeats the one that the machine serves.
    """
    home = StateFolder(settings.state_dir)
    folders = {folder.node_key().address: folder for folder in home.stakes()}
    if not folders and not find_owner and not named:
        raise PrimeError(
            f"{home.path} holds no node. Pass its --state-dir, or --owner ADDRESS to see an owner's nodes."
        )
    stakes = [_stake(address, folder, home) for address, folder in folders.items()]
    status: Json = {"owner": named, "stakes": stakes, "nodes": [], "pools": [], "total": None, "warnings": []}
    idle = _stake(None, None, home)
    try:
        profile = find_profile(settings, network, home)
    except PrimeError as error:
        if not any(one["running"] for one in stakes):
            raise
        status["warnings"].append(str(error))  # a first start has not saved its deployment yet
    else:
        with Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS) as chain:
            try:
                own = [node for address in folders if (node := chain.node(address))]
            except PrimeError as error:
                status["warnings"].append(str(error))
            else:
                owner = named or (own[0].owner if own else find_owner() if find_owner else None)
                strangers = {node.address for node in own if node.owner != owner}
                stakes[:] = [one for one in stakes if one["node"] not in strangers]
                try:
                    _add_chain(status, idle, chain, folders, owner, settings.pool_id)
                except PrimeError as error:
                    status["warnings"].append(printable(str(error)[:500]))
    return max(reversed(stakes), key=lambda one: _prominence(one, settings.pool_id), default=idle) | status


def _prominence(stake: Json, pool_id: int | None) -> tuple[bool, ...]:
    """An open case comes before the served pool, since a script may watch only the top level."""
    state, is_staked = stake["state"], stake["pool_id"] is not None
    return (
        is_staked and stake["pool_id"] == pool_id,
        bool(stake["case"] and stake["case"]["appeal_deadline"]),
        state in _SERVING,
        stake["running"] and state not in (State.FINISHED, State.UNBONDING, State.STANDBY),
        is_staked and state not in (State.WITHDRAWN, State.SLASHED, State.UNBONDING),
        is_staked,
    )


def _stake(address: Address | None, folder: StateFolder | None, home: StateFolder) -> Json:
    snapshot, halt, totals, unsent, withheld, recent, auto_claim = None, None, Totals(), 0, 0, [], None
    if folder and folder.ledger_path.exists():
        try:
            with closing(Ledger(folder.ledger_path)) as ledger:
                snapshot, totals, unsent = read_snapshot(ledger), ledger.totals(), len(ledger.outbox())
                recent, halt = ledger.recent_results(_RECENT), saved_complaint(ledger) or read_halt(ledger)
                withheld, auto_claim = ledger.count_efforts(Fate.WITHHELD), ledger.note("auto_claim")
        except PrimeError as error:
            if len(home.stakes()) == 1:
                raise
            halt = str(error)  # it must not hide the other stakes, or a case
    alive = (one for one in (snapshot, read_startup(home)) if one and one.is_live())
    live = max(alive, key=lambda one: one.updated_at, default=None)
    return {
        "node": address,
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
        "auto_claim": auto_claim,
        **dict.fromkeys(_FROM_CHAIN),
    }


def _add_chain(
    status: Json,
    idle: Json,
    chain: Chain,
    folders: dict[Address, StateFolder],
    owner: Address | None,
    pool_id: int | None,
) -> None:
    """`idle` is what the top level shows if the folder has no node."""
    status["owner"] = owner
    nodes = {node.address: node for node in chain.nodes_of(owner)} if owner else {}
    entries = {address: _node(chain, folders.get(address), node) for address, node in nodes.items()}
    status["nodes"] = list(entries.values())
    for stake in (*status["stakes"], idle):
        if node := nodes.get(stake["node"]):
            stake |= {name: value for name, value in entries[node.address].items() if name in _FROM_CHAIN}
            if obstacle := obstacle_on_chain(chain.choose_pool(node.pool_id), node):
                stake["state"], stake["detail"] = obstacle
            continue
        stake["stake"] = str(sum(one.stake for one in nodes.values()))
        if not stake["running"]:  # or else it is about to stake
            stake["state"] = State.UNREGISTERED
            stake["detail"] = "This state folder has no staked node. To stake one: prime-worker start --wallet FILE"
    if owner is None:
        return
    if not nodes and not status["stakes"]:
        status["warnings"].append(f"{owner} has never staked a node here. Check the address and --deployment.")
    status["pools"] = pools = read_holdings(chain, owner, list(nodes.values()), saved_claims(folders.values()))
    status["total"] = add_up(pools)
    status["warnings"] += [row["doubt"] for row in pools if row["doubt"]]
    for stake in (*status["stakes"], idle):
        wanted = stake["pool_id"] or pool_id
        total = add_up([row for row in pools if wanted in (None, row["pool_id"])])
        stake |= {"claimable": total["claimable"], "claimed": total["claimed"]}
    status["warnings"] += _gas_warnings(chain, nodes, status["stakes"])


def _gas_warnings(chain: Chain, nodes: dict[Address, Node], stakes: list[Json]) -> Iterator[str]:
    """Of the folder's nodes or, if it has none, of all of the owner's."""
    claims = {stake["node"]: bool(stake["auto_claim"]) for stake in stakes if stake["node"] in nodes}
    for address in claims or nodes:
        node = nodes[address]
        pool = chain.choose_pool(node.pool_id)
        if warning := gas_warning(read_purse(chain, address), node, pool, claims.get(address, True)):
            yield warning


def _node(chain: Chain, folder: StateFolder | None, node: Node) -> Json:
    case = None
    if node.open_case:
        found = chain.require_case(node.open_case)
        finding, is_open = read_finding(folder, found) if folder else None, found.status is CaseStatus.OPEN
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
        "gas": str(chain.gas_balance(node.address)),
    }
