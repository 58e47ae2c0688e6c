// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

/// @notice One line of a pay roll: all that the pool has owed `owner` since it began.
struct Leaf {
    address owner;
    uint96 cumulative;
}

/// @notice A hot key's time in office, which ends with the next appointment.
struct Appointment {
    address orchestrator;
    uint40 since;
    uint48 epochsBefore; // Earlier keys posted this many.
}

/// @notice What a run produced. A share is a number of accepted tokens.
struct Outcome {
    bytes32 modelHash;
    bytes32 sharesRoot;
    bytes32 sharesHash; // The keccak of the document that lists the shares.
    uint96 totalShares;
}

struct Run {
    bytes32 rulesHash;
    uint40 openedAt;
    uint40 finishedAt; // 0 while no outcome is recorded.
    address recordedBy;
    Outcome outcome;
}

struct Stewardship {
    address orchestrator;
    uint96 cap;
    uint32 period;
    uint96 allowance; // How far `promised` may rise now.
    uint96 promised; // The sum of every owner's highest leaf.
    bool signedOff;
    uint256 appointments;
    uint256 runs;
    Run newestRun;
}

/// @title ISteward
/// @notice Stands as the orchestrator of any pool that names it, and acts for a hot key that the operator can replace.
/// @dev It has no owner and holds no tokens. Runs are numbered from 1.
interface ISteward {
    event OrchestratorSet(uint256 indexed poolId, address indexed orchestrator);
    event CapSet(uint256 indexed poolId, uint256 cap, uint256 period);
    event Promised(uint256 indexed poolId, bytes32 part, uint256 promised);
    event SignedOff(uint256 indexed poolId, uint256 lastEpoch);
    event RunOpened(uint256 indexed poolId, uint256 indexed run, bytes32 rulesHash);
    event RunFinished(uint256 indexed poolId, uint256 indexed run, Outcome outcome);
    event OutcomeStruck(uint256 indexed poolId, uint256 indexed run);

    error NotStewarded(uint256 poolId);
    error NotOperator(uint256 poolId);
    error NotOrchestrator(uint256 poolId);
    error ZeroOrchestrator();
    error KeyUsed(address orchestrator);
    error BadCap(uint256 maxPeriod);
    error CapExceeded(uint256 allowance);
    error TotalExceedsEscrow(uint256 funded);
    error EmptyEpoch();
    error UnknownPart(bytes32 part);
    error PoolIsClosed(uint256 poolId);
    error PoolNotClosed(uint256 poolId);
    error WrongEpoch(uint256 expected);
    error NotSignedOff(uint256 poolId);
    error ZeroRunHash();
    error RulesUsed(uint256 run);
    error UnknownRun(uint256 run);
    error RunIsFinished(uint256 run);
    error RunNotFinished(uint256 run);
    error EmptyOutcome();

    /* OPERATOR */

    /// @notice Appoints the pool's hot key. The one before it can do nothing more, and is never appointed again.
    function setOrchestrator(uint256 poolId, address orchestrator) external;

    /// @notice Lets the promised total rise by `cap` at once, and by `cap` more in each `period` seconds.
    /// @dev An allowance never exceeds `cap`. What was spent of the old cap counts against the new one.
    function setCap(uint256 poolId, uint96 cap, uint32 period) external;

    /// @notice Makes these rules the pool's newest run. Leases name a run by this hash, so a pool takes it once.
    function openRun(uint256 poolId, bytes32 rulesHash) external returns (uint256 run);

    /// @notice Erases a run's outcome, as one that a thief recorded, so that it can be recorded again.
    function strikeOutcome(uint256 poolId, uint256 run) external;

    /// @notice Ends settlement and takes back the unsettled escrow, once the hot key has signed off.
    /// @dev It takes both keys, so that a thief cannot cut off the pay for a closed pool's last work.
    function refund(uint256 poolId) external returns (uint96 amount);

    /* HOT KEY */

    /// @notice Posts the next epoch. The root is built here, so it holds no leaf that the total does not cover.
    /// @param parts What `vouch` returned for the first leaves of a pay roll that is too long for one transaction.
    /// @param leaves The rest of the pay roll. A leaf that is missing, or lower than before, takes nothing away.
    function settle(uint256 poolId, uint256 epoch, bytes32[] calldata parts, Leaf[] calldata leaves, bytes32 leavesHash)
        external;

    /// @notice Adds these leaves to the promised total, and returns their root for use in any later epoch.
    function vouch(uint256 poolId, Leaf[] calldata leaves) external returns (bytes32 part);

    /// @notice The hot key's word that `lastEpoch` covers all the work of a closed pool. A new key or promise voids it.
    function signOff(uint256 poolId, uint256 lastEpoch) external;

    /// @notice Records what a run produced. Only the operator can undo it.
    function finishRun(uint256 poolId, uint256 run, Outcome calldata outcome) external;

    /* VIEWS */

    function getStewardship(uint256 poolId) external view returns (Stewardship memory);

    /// @notice The highest leaf that each of these owners has had.
    function getPromises(uint256 poolId, address[] calldata owners) external view returns (uint96[] memory);

    function getAppointments(uint256 poolId, uint256 offset, uint256 limit) external view returns (Appointment[] memory);

    /// @notice Item `i` of the page is run `offset + i + 1`.
    function getRuns(uint256 poolId, uint256 offset, uint256 limit) external view returns (Run[] memory);

    /// @notice Whether a finished run's root gives `owner` exactly these shares.
    function hasShares(uint256 poolId, uint256 run, address owner, uint256 shares, bytes32[] calldata proof)
        external
        view
        returns (bool);
}
