"""Each Solidity error as a sentence that says what to do."""

from typing import Any

from prime_contracts.errors import Reverted
from prime_contracts.units import format_time, format_tokens

_AMOUNTS = {"floor", "min_stake", "settled", "funded", "balance", "needed", "allowance"}
_TIMES = {"until", "deadline", "ready_at"}
_PERIOD = "must be at most 30 days, and off a dev chain at least"

SENTENCES = {
    # Deployment
    "ZeroArbiter": "The arbiter cannot be the zero address.",
    "ZeroStakeFloor": "The stake floor must be above 0.",
    "BadAppealWindow": f"The appeal window {_PERIOD} 72 hours.",
    "BadRulingWindow": f"The ruling window {_PERIOD} 72 hours.",
    "BadSettlementWindow": f"The settlement window {_PERIOD} 72 hours.",
    "BadEvidenceMaxAge": f"The age limit on evidence {_PERIOD} 1 hour.",
    "BadClockSkew": "The clock skew must be at most 10 minutes.",
    "BadUnbondingPeriod": "Unbonding must outlast the evidence age limit plus the clock skew, and be 30 days at most.",
    "BadAppealBond": "The appeal bond must be at most 5000 basis points of the penalty.",
    "BadValidatorCut": "The validator cut must be from 1 to 10000 basis points.",
    "FaucetOnlyOnTestChains": "Only Base Sepolia and dev chains may have a faucet. Set its amount to 0.",
    # Admin
    "EnforcedPause": "The network is paused. Withdrawals, claims and appeals still work; try anything else later.",
    "ExpectedPause": "The network is not paused.",
    "OwnableUnauthorizedAccount": "{account} is not the network's admin, or the address that was offered the role.",
    "OwnableInvalidOwner": "{owner} cannot be the admin.",
    # Tokens
    "NoFaucet": "This deployment has no faucet. Ask a holder for SWARM.",
    "FaucetNotReady": "This address used the faucet less than a day ago. Try again after {ready_at}.",
    "ERC20InsufficientBalance": "{sender} holds {balance} SWARM, and this takes {needed}. Get more, then try again.",
    "ERC20InsufficientAllowance": "The permit for {needed} SWARM had expired or was already used. Try again.",
    "ERC20InvalidReceiver": "SWARM cannot be sent to {receiver}.",
    "ZeroAmount": "The amount must be above 0.",
    # Pools
    "ZeroOrchestrator": "The orchestrator cannot be the zero address.",
    "ZeroRunHash": "A pool needs the hash of its rules.",
    "ZeroPrice": "The price per token must be above 0. Change it, and prepare the run again.",
    "MinStakeTooLow": "The minimum stake must be at least {floor} SWARM.",
    "SlashShareTooHigh": "slash_bps must be at most {max_bps}. Change it, and prepare the run again.",
    "QuorumOutOfRange": "The quorum must be from {min} to {max} validators.",
    "TooManyLocations": "A pool has at most {max} endpoints and {max} relays.",
    "BadLocationLength": "Each endpoint and relay URL must be from 1 to {max_bytes} bytes long.",
    "UnknownPool": "There is no pool {pool_id}. See them with: prime-contracts pool list",
    "PoolIsClosed": "Pool {pool_id} is closed for good.",
    "PoolNotOpen": "Pool {pool_id} is paused or closed. Choose another, or ask its operator.",
    "PoolNotClosed": "Pool {pool_id} is not closed. Its operator must first run: prime-contracts pool close",
    "NotOperator": "Only the operator of pool {pool_id} can do that. Use the wallet that created it.",
    "NotOrchestrator": "Only the orchestrator of pool {pool_id} can do that. Use its wallet.",
    # Nodes
    "BadSignature": "A signature is not valid for this chain, contract and signer.",
    "NodeKeyUsed": "The node key {node} has joined before, and a key joins only once. Use a new node key.",
    "NodeKeyIsOwner": "The node key must differ from the owner's wallet.",
    "StakeTooLow": "This pool needs a stake of at least {min_stake} SWARM.",
    "HardwareTooSmall": "This machine is below the pool's hardware requirements. See: prime-contracts pool show",
    "GpuModelTooLong": "The GPU's name must be at most {max_bytes} bytes long.",
    "NotOwner": "Only the owner of node {node} can do that. Use the wallet that staked for it.",
    "NodeNotActive": "Node {node} is not active: it has already left, or was slashed.",
    "NodeNotStaked": "Node {node} has no stake here, or none that can still be slashed.",
    "NodeHasNotLeft": "Node {node} is still active. Leave first, then wait for the unbonding period.",
    "StillUnbonding": "The stake is unbonding. Withdraw it after {until}.",
    "CaseIsOpen": "Case {case_id} is open against this node, and freezes its stake until it closes.",
    # Validators
    "ArbiterCannotValidate": "The arbiter cannot be a validator. Admit another address.",
    "AlreadyAdmitted": "{validator} is already admitted to this pool.",
    "NotAdmitted": "{validator} is not admitted to this pool.",
    "NotBonded": "{validator} has no bond in this pool, or is already unbonding.",
    "NotUnbonding": "{validator} is not unbonding. First run: prime-contracts validator unbond",
    "BondIsFrozen": "The bond answers for {open_cases} open case(s). Withdraw it once they are closed.",
    # Cases
    "PoolDoesNotSlash": "Pool {pool_id} has a slash share of 0, so no case can be opened in it.",
    "WrongRun": "The evidence is from another pool or run than the node's.",
    "EvidenceTooOld": "The evidence is past the age limit.",
    "EvidenceFromFuture": "The evidence is dated ahead of the chain. Check the orchestrator's clock.",
    "EvidenceVoid": "The evidence is void: it is from before the node joined or was last accused, or after it left.",
    "WrongVoteCount": "An accusation in this pool needs from {min} to {max} fraud verdicts.",
    "CannotVote": "The vote of {validator} does not count: it must be admitted, fully bonded and not unbonding.",
    "ConflictOfInterest": "{validator} is the accused node or its owner, so it cannot vote.",
    "DuplicateVote": "{validator} appears twice among the votes.",
    "CaseNotOpen": "Case {case_id} does not exist, or is already appealed or closed.",
    "CaseNotAppealed": "Case {case_id} is not under appeal.",
    "DeadlinePassed": "The deadline passed at {deadline}.",
    "DeadlineNotReached": "The case's deadline has not come. Try again after {deadline}.",
    "NotArbiter": "Only the arbiter can rule. Use its wallet.",
    # Rewards
    "AlreadyFinalized": "Pool {pool_id} has had its last settlement.",
    "WrongEpoch": "The chain expects epoch {expected} here.",
    "EmptyEpoch": "An epoch needs a root and the hash of its leaves.",
    "TotalDecreased": "An epoch's total cannot be below the {settled} SWARM already settled.",
    "TotalExceedsEscrow": "The total is above the {funded} SWARM funded. Add more: prime-contracts pool fund",
    "UnknownEpoch": "Epoch {epoch} has not been settled.",
    "BadProof": "The proof does not lead to that epoch's root. Fetch the epoch's leaves again.",
    "NothingToClaim": "This owner has already claimed all that the epoch gives it.",
    "EpochExhausted": "Epoch {epoch} has paid out its whole total. Claim with a later epoch.",
    "AwaitingSettlement": "The orchestrator has not posted its last settlement. Let it run, or try after {until}.",
    "NothingToRefund": "No escrow is left to refund: all of it was settled or already returned.",
    # Steward
    "NotStewarded": "Pool {pool_id} does not exist, or this is not its steward.",
    "KeyUsed": "{orchestrator} is or was this pool's orchestrator, and a key serves only once. Make a new key.",
    "BadCap": "The cap must be above 0, and its period from 1 to {max_period} seconds.",
    "CapExceeded": "The pool's cap allows only {allowance} SWARM more now. Wait, or: prime-contracts pool set-cap",
    "UnknownPart": "The steward has not seen part {part} of this pay roll. Settle again.",
    "NotSignedOff": "The orchestrator of pool {pool_id} has not posted its last settlement. Let it run.",
    "RulesUsed": "Run {run} of this pool has these very rules. Prepare the next run anew.",
    "UnknownRun": "This pool has no run {run}.",
    "RunIsFinished": "The outcome of run {run} is recorded. If it is false: prime-contracts pool strike-outcome",
    "RunNotFinished": "No outcome of run {run} is recorded.",
    "EmptyOutcome": "A run's outcome needs the hashes of its model and of its shares.",
}


def _show(name: str, value: Any) -> Any:
    return format_tokens(value) if name in _AMOUNTS else format_time(value) if name in _TIMES else value


def explain_revert(name: str, values: dict[str, Any]) -> Reverted:
    sentence = SENTENCES.get(name, f"The contract refused with {name}.")
    return Reverted(name, sentence.format_map({key: _show(key, value) for key, value in values.items()}))
