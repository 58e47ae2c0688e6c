"""Each call as a sentence, for someone who must sign its bytes."""

from typing import Any

from prime_contracts.units import format_tokens

# By function. {0} is its first argument, and {0:swarm} that argument as an amount.
SENTENCES = {
    "approve": "Let the contract {0} take {1:swarm}, for the next transaction.",
    "transfer": "Send {1:swarm} to {0}.",
    "faucet": "Take test SWARM from the faucet.",
    "createPool": "Create a pool that the sender operates, and whose pay is settled by {0[orchestrator]}.",
    "setOrchestrator": "Make {1} the orchestrator's key of pool {0}, in place of any other.",
    "setCap": "Let pool {0} settle up to {1:swarm} at once, and as much again every {2} seconds.",
    "openRun": "Open the next run of pool {0}, with the rules whose hash is {1}.",
    "strikeOutcome": "Strike the recorded model and shares of run {1} of pool {0}.",
    "setEndpoints": "Set the endpoints of pool {0} to {1:list}, and its relays to {2:list}.",
    "setPoolPaused": "{1:Pause|Resume} pool {0}.",
    "closePool": "Close pool {0} for good.",
    "fund": "Pay {1:swarm} into the escrow of pool {0}.",
    "refund": "Return the unsettled escrow of pool {0} to its operator.",
    "claim": "Pay {2} what it has not yet claimed of the {3:swarm} that it earned in pool {0}.",
    "admitValidator": "Admit {1} as a validator of pool {0}.",
    "removeValidator": "Stop counting the votes of {1} in pool {0}.",
    "bond": "Bond {1:swarm} as a validator of pool {0}.",
    "unbond": "Stop voting in pool {0}, so that the bond can be withdrawn.",
    "withdrawBond": "Take back the bond in pool {0}.",
    "join": "Stake {2:swarm} for node {1} in pool {0}. The sender becomes its owner.",
    "leavePool": "Stop the work of node {0} for good, and start to unbond its stake.",
    "withdraw": "Return the stake of node {0} to its owner.",
    "accuse": "Open a case against the node that signed this work in pool {0[pool_id]}.",
    "appeal": "Appeal case {0}, with a bond from the node's stake.",
    "appealBySignature": "Relay the node's appeal of case {0}.",
    "rule": "Rule on case {0}: {1:slash the node|overturn it and cut the accusers' bonds}.",
    "execute": "Burn the penalty of case {0}.",
    "dismiss": "Dismiss case {0}, at no cost to anyone.",
    "pause": "Pause the network.",
    "unpause": "Lift the network's pause.",
    "transferOwnership": "Offer the admin role to {0}.",
    "acceptOwnership": "Take the admin role.",
}


class _Argument:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, name: str) -> "_Argument":
        return _Argument(self._value[name])

    def __format__(self, how: str) -> str:
        if how == "swarm":
            return f"{format_tokens(self._value)} SWARM"
        if how == "list":
            return ", ".join(map(repr, self._value)) or "none"
        return how.split("|")[not self._value] if how else str(self._value)


def describe_call(contract: str, function: str, arguments: tuple[Any, ...]) -> str:
    return SENTENCES.get(function, f"Call {contract}.{function}.").format(*map(_Argument, arguments))
