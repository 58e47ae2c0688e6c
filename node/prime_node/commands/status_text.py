"""`prime-worker status` in words."""

from collections.abc import Iterator

from prime_contracts.records import NodeStatus
from prime_contracts.units import format_time, format_tokens
from prime_node.commands.funds import Json
from prime_node.state.activity import State

_SHOWN_WEI = 10**12


def describe_status(status: Json) -> list[str]:
    return [f"{label:<11}{text}" for label, text in _lines(status)]


def _swarm(amount: str | None) -> str:
    return "unknown" if amount is None else f"{format_tokens(int(amount))} SWARM"


def _state(stake: Json) -> str:
    daemon = "" if stake["running"] or stake["state"] is State.STOPPED else " (no daemon is running)"
    return f"{stake['state']}{daemon}. {stake['detail']}".strip()


def _lines(status: Json) -> Iterator[tuple[str, str]]:
    if status["node"] or not status["owner"]:
        yield "State", _state(status)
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
        yield "Earned", f"{_swarm(status['earned'])} by this node"
    for other in status["stakes"]:
        if other["node"] != status["node"] and other["state"] is not State.UNREGISTERED:
            place = f" in pool {other['pool_id']}" if other["pool_id"] else ""
            yield "Also here", f"{other['node']}{place}, which earned {_swarm(other['earned'])}: {_state(other)}"
            if other["stopped"] not in (None, other["detail"]):
                yield "", other["stopped"]
    yield from _pay_lines(status["total"], status["pools"])
    for node in status["nodes"]:
        if node["status"] is not NodeStatus.WITHDRAWN:
            free = f", withdrawable from {format_time(node['withdrawable_at'])}" if node["withdrawable_at"] else ""
            place, gas = (
                f"{node['address']} in pool {node['pool_id']}",
                format_tokens(int(node["gas"]) // _SHOWN_WEI * _SHOWN_WEI),
            )
            yield "Stake", f"{_swarm(node['stake'])} on {place}, {node['status']}{free}; its key holds {gas} ETH"
        if node["case"]:
            yield from _case_lines(node["case"])
    for number, one in enumerate(status["recent_verdicts"]):
        why = f"{one['reason']}: {one['detail']}".strip(": ") if one["reason"] else _swarm(one["pay"])
        yield "" if number else "Verdicts", f"{format_time(one['time'])}  {one['outcome']:<7}{why}"
    for warning in status["warnings"]:
        yield "Warning", warning


def _pay_lines(total: Json | None, pools: list[Json]) -> Iterator[tuple[str, str]]:
    def amounts(row: Json, is_exact: bool, scope: str) -> str:
        bound = "" if is_exact or row["claimable"] is None else "at least "
        return f"{bound}{_swarm(row['claimable'])} {scope}; claimed {_swarm(row['claimed'])}"

    if total is None:
        yield "Claimable", "unknown"
        return
    yield "Claimable", amounts(total, total["complete"], "for all of the owner's nodes, in all pools")
    for row in pools if len(pools) > 1 else ():
        yield "", amounts(row, not row["doubt"], f"in pool {row['pool_id']} ({row['status'] or 'unread'})")


def _case_lines(case: Json) -> Iterator[tuple[str, str]]:
    if case["appeal_deadline"]:
        deadline = format_time(case["appeal_deadline"])
        yield (
            "Case",
            f"{case['id']} is open: {_swarm(case['penalty'])} are burned unless it is appealed by {deadline}.",
        )
        command = f"prime-worker appeal --case {case['id']} --wallet FILE"
        yield "", f"To appeal, for a bond of {_swarm(case['appeal_bond'])}: {command}"
    else:
        yield "Case", f"{case['id']} is appealed. The arbiter rules by {format_time(case['ruling_deadline'])}."
    if case["replay"]:
        yield "", f"This node's replay: {case['replay']}. {case['replay_detail']}".strip()
    if case["relay_command"]:
        yield "", f"The node has signed an appeal. Anyone can send it: {case['relay_command']}"
