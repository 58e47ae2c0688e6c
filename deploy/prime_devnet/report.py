"""report.json: the orchestrator's counts, with every balance and transaction read from the chain."""

from collections.abc import Iterator
from typing import Any

from prime_common.protocol.messages import Evaluation
from prime_devnet.chain_setup import STAKE
from prime_devnet.islands import count_exchanges
from prime_devnet.layout import Layout
from prime_devnet.watching import TRANSACTION_KINDS, Watch, is_cut_off

Json = dict[str, Any]

_COUNTS = {"address", "owner", "submitted", "accepted", "rejected", "fraud", "trained_groups", "earned"}


def build_report(layout: Layout, watch: Watch, stopped: dict[str, str], unfinished_because: str | None) -> Json:
    status, transactions = watch.status, []
    assert status
    for tx_hash, kind in {event.tx_hash: TRANSACTION_KINDS[event.kind] for event in watch.events}.items():
        if (receipt := watch.chain.receipt(tx_hash)) is not None:
            transactions.append({"kind": kind, "hash": tx_hash, "gas_used": receipt.gas_used})
    nodes = _nodes(layout, watch, stopped, status.pool_id)
    return {
        "format": 1,
        "stop_reason": unfinished_because or status.stop_reason or None,
        "rogue": layout.plan.rogue,
        "eval": _scores(status.before, None if unfinished_because else status.after),
        "steps": [step.model_dump(mode="json") for step in watch.steps],
        "nodes": sorted(nodes, key=lambda node: (node["cheat"] is not None, node["name"] or "")),
        "validators": list(_validators(layout, watch, status.pool_id)),
        "islands": count_exchanges(layout),
        "transactions": transactions,
    }


def _scores(before: Evaluation | None, after: Evaluation | None) -> Json:
    first, last = ((stage and stage.reward_parts) or {} for stage in (before, after))
    return {
        "before": before and before.accuracy,
        "after": after and after.accuracy,
        "problems": latest.problems if (latest := after or before) else 0,
        "lenient_before": before and before.lenient_accuracy,
        "lenient_after": after and after.lenient_accuracy,
        "reward_parts": {name: {"before": first[name], "after": last[name]} for name in first if name in last},
    }


def _nodes(layout: Layout, watch: Watch, stopped: dict[str, str], pool_id: int) -> Iterator[Json]:
    staked = {event.args["node"]: event.args["stake"] for event in watch.events if event.kind == "Joined"}
    for place, node in enumerate(watch.nodes):
        name, on_chain = layout.names.get(node.owner), watch.chain.node(node.address)
        # Pay is claimed by owner. Where an owner has several nodes, it fills their earnings in order.
        before = sum(other.earned for other in watch.nodes[:place] if other.owner == node.owner)
        claimed = min(max(watch.chain.claimed(pool_id, node.owner) - before, 0), node.earned)
        yield node.model_dump(mode="json", include=_COUNTS) | {
            "name": name,
            "cheat": layout.workers.get(name or ""),
            "stake_before": str(staked.get(node.address, STAKE)),  # an RPC node may prune the event
            "stake_after": str(on_chain.stake if on_chain else 0),
            "claimed": str(claimed),
            # A pause that has run out still counts, unless the node has had work accepted.
            "cut_off": is_cut_off(node) or (node.paused_until > 0 and not node.accepted),
            "stopped": stopped.get(name or ""),
        }


def _validators(layout: Layout, watch: Watch, pool_id: int) -> Iterator[Json]:
    """The devnet's own, also if they never asked for work, and then any guests."""
    books = {each.address: each for each in watch.validators}
    for address in dict.fromkeys([*(layout.key(name).address for name in layout.validators), *books]):
        name, pay = layout.names.get(address), books.get(address)
        as_owner = sum(node.earned for node in watch.nodes if node.owner == address)
        yield {
            "address": address,
            "name": name,
            "rogue": name is not None and name == layout.rogue_name,
            "barred": pay is not None and pay.barred,
            "earned": str(pay.earned if pay else 0),
            "claimed": str(max(watch.chain.claimed(pool_id, address) - as_owner, 0)),
        }
