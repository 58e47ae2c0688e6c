"""`prime-worker pools`: what each pool would pay this machine. It needs no wallet."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from prime_common.protocol.base import Address
from prime_common.shardcast import Unavailable
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.units import TOKEN, format_tokens
from prime_node.commands.connecting import find_profile, trusted_rpc_urls
from prime_node.market.offers import Offer, make_offers
from prime_node.market.prospects import PoolState
from prime_node.market.survey import survey_pools
from prime_node.pool.membership import format_period
from prime_node.settings import WorkerSettings
from prime_node.state.folder import StateFolder

Json = dict[str, Any]

WAIT_ADVICE = "Choose another with prime-worker pools, or pass --wait to stake and wait for work."
_PATIENCE_SECONDS = 8
_HEADINGS = ("Pool", "State", "Model", "Price", "Stake", "Escrow", "Steps left", "Nodes", "Validators", "Settled")
_SPEEDS = {
    "measured": "",
    "scaled": "A pay with ~ rests on this machine's speed with another model.",
    "timed": "A pay with ~ rests on a short timing of one group. A GPU runs many at once, and so earns more.",
}


def list_pools(settings: WorkerSettings, network: str | None) -> list[Json]:
    home = StateFolder(settings.state_dir)
    profile = find_profile(settings, network, home)
    with Chain(profile.deployment, trusted_rpc_urls(profile), _PATIENCE_SECONDS) as chain:
        listings, now = survey_pools(chain), chain.time()
        nodes = (chain.node(folder.node_key().address) for folder in home.stakes())
        staked = {node.pool_id for node in nodes if node and node.stake}
    return [_row(offer, offer.listing.pool.id in staked, now) for offer in make_offers(listings, settings, home)]


def propose_pool(
    chain: Chain, settings: WorkerSettings, home: StateFolder, owner: Address | None, held: Collection[int] = ()
) -> Offer:
    """The best pool that is training, fits this machine, and is held or within the owner's means."""
    most, bound = settings.max_auto_stake * TOKEN, "[worker] max_auto_stake is"
    if owner and (balance := chain.token_balance(owner)) < most:
        most, bound = balance, "the wallet holds"
    offers = make_offers(survey_pools(chain), settings, home)
    earning = [offer for offer in offers if offer.fits and offer.listing.for_owner(owner).state is PoolState.TRAINING]
    for offer in earning:
        if offer.listing.pool.id in held or offer.listing.pool.min_stake <= most:
            return offer
    if not earning:
        raise Unavailable("No pool is training and fits this machine. See why with: prime-worker pools")
    least = format_tokens(min(offer.listing.pool.min_stake for offer in earning))
    raise Unavailable(
        f"The least stake of a pool that could pay is {least} SWARM, and {bound} {format_tokens(most)} SWARM."
    )


def describe_proposal(offer: Offer) -> str:
    pay = f", at about {_round(offer.pay_per_hour)} SWARM an hour" if offer.pay_per_hour else ""
    return f"Pool {offer.listing.pool.id} pays this machine best{pay}."


def _row(offer: Offer, staked: bool, now: int) -> Json:
    listing = offer.listing
    pool, outlook, epoch, prospect = listing.pool, listing.outlook, listing.last_epoch, listing.for_owner(None)
    rules = listing.terms.rules if listing.terms else None
    return {
        "pool": pool.id,
        "state": prospect.state,
        "detail": prospect.detail,
        "run": pool.run.number if pool.run else None,
        "model": printable(rules.model.name[:100]) if rules else None,
        "parameters": rules.model.parameters if rules else None,
        "max_turns": rules.episode_limits.turns if rules else None,
        "active_parameters": listing.shape.active_parameters if listing.shape else None,
        "price_per_token": str(rules.price_per_token if rules else pool.price_per_token),
        "min_stake": str(pool.min_stake),
        "slash_bps": pool.slash_bps,
        "escrow_left": str(listing.escrow_left),
        "cap": {"amount": str(pool.cap.amount), "period_seconds": pool.cap.period_seconds} if pool.cap else None,
        "steps_left": 0 if prospect.state is PoolState.FINISHED else outlook.steps_left if outlook else None,
        "nodes": outlook.nodes if outlook else None,
        "validators": len(listing.validators),
        "validators_online": min(outlook.validators, len(listing.validators)) if outlook else None,
        "epochs": epoch.index if epoch else 0,
        "settled": str(epoch.total if epoch else 0),
        "seconds_since_settling": max(now - epoch.settled_at, 0) if epoch else None,
        "staked": staked,
        "fits": offer.fits,
        "fit_faults": offer.faults or [],
        "tokens_per_second": round(offer.speed, 1) if offer.speed else None,
        "speed_source": offer.speed_source,
        "pay_per_hour": None if offer.pay_per_hour is None else str(offer.pay_per_hour),
    }


def describe_pools(rows: Sequence[Json]) -> Iterator[str]:
    shown = [row for row in rows if row["state"] is not PoolState.CLOSED or row["staked"]]
    if shown:
        table = [(*_HEADINGS, "Fits", "Pay an hour"), *map(_cells, shown)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        yield "\nAmounts are in SWARM, and a price is for a million tokens. Steps and nodes are each pool's own claim."
    else:
        yield "No pool is open."
    yield from filter(None, {_SPEEDS[row["speed_source"]] for row in shown if int(row["pay_per_hour"] or 0)})
    if any(row["staked"] for row in shown):
        yield "* This state folder has a stake in it."
    for row in shown:
        notes = [*([] if row["state"] is PoolState.TRAINING else [row["detail"]]), *row["fit_faults"]]
        if notes:
            yield f"Pool {row['pool']}: {' '.join(notes)}"
    if len(shown) < len(rows):
        yield f"Closed, and left out: {len(rows) - len(shown)}. --json lists them."


def _cells(row: Json) -> tuple[str, ...]:
    settled, pay = "never", row["pay_per_hour"]
    if row["epochs"]:
        ago = format_period(row["seconds_since_settling"])
        settled = f"{_round(int(row['settled']))} by epoch {row['epochs']}, {ago} ago"
    rough = "~" if int(pay or 0) and row["speed_source"] != "measured" else ""
    cells = (
        f"{row['pool']}{'*' if row['staked'] else ''}",
        row["state"],
        row["model"] and row["model"][-32:],
        *map(_round, (10**6 * int(row["price_per_token"]), int(row["min_stake"]), int(row["escrow_left"]))),
        row["steps_left"],
        row["nodes"],
        row["validators"],
        settled,
        {True: "yes", False: "no", None: None}[row["fits"]],
        pay and rough + _round(int(pay)),
    )
    return tuple("?" if cell is None else str(cell) for cell in cells)


def _round(amount: int) -> str:
    swarm = amount / TOKEN
    return f"{swarm:,.0f}" if 100 <= swarm < 1e12 else f"{swarm:.3g}"
