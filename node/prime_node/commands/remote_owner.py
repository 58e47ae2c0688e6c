"""A first start on a host that has no owner's key: it prints the stake's transactions, and waits for them."""

import json
import threading
from contextlib import suppress
from pathlib import Path

from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.base import Address
from prime_common.runtime.files import write_atomically
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Node
from prime_contracts.unsigned import Unsigned, describe_unsent, safe_batch
from prime_node.state.activity import State
from prime_node.state.folder import StateFolder
from prime_node.state.startup import Startup

_POLL_SECONDS = 3


def print_join(owner: Unsigned, state: StateFolder) -> Path:
    """Also as a Safe's batch, whose file it returns."""
    path = state.path / "join.json"
    write_atomically(path, json.dumps(safe_batch(owner), indent=2).encode())
    print(*describe_unsent(owner), sep="\n")
    return path


def await_stake(
    chain: Chain,
    owner: Unsigned,
    address: Address,
    pool_id: int,
    state: StateFolder,
    startup: Startup,
    stop: threading.Event,
) -> Node:
    """The node's consent in the join has no deadline, so a multisig may take as long as it needs."""
    path = print_join(owner, state)
    waiting = f"Waiting for {owner.address} to send the transactions in {path}."
    print(f"{waiting} A Safe's Transaction Builder loads that file.", flush=True)
    startup.set(State.WAITING, waiting)
    node = None
    while node is None:
        if stop.wait(_POLL_SECONDS):
            raise Cancelled
        with suppress(ChainUnavailable):
            node = chain.node(address)
    path.unlink(missing_ok=True)
    if (node.owner, node.pool_id) != (owner.address, pool_id):
        raise PrimeError(
            f"A join that an earlier start printed was sent: {node.owner} staked this node in pool {node.pool_id}. "
            "To work there, start again without --from and --pool."
        )
    return node
