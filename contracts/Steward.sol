// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Hashes} from "@openzeppelin/contracts/utils/cryptography/Hashes.sol";
import {MerkleProof} from "@openzeppelin/contracts/utils/cryptography/MerkleProof.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";

import {Registry} from "./Registry.sol";
import {Rewards} from "./Rewards.sol";
import {Appointment, ISteward, Leaf, Outcome, Run, Stewardship} from "./interfaces/ISteward.sol";
import {Paging} from "./libraries/Paging.sol";
import {Pool, PoolStatus} from "./libraries/Types.sol";

/// @title Steward
/// @notice Bounds what a pool's hot key can take, and keeps the pool's runs. `ISteward` describes each call.
/// @dev All of a pool's roots draw on one balance in `Rewards`, so a root with unseen leaves could take the pay of
/// owners who have not claimed. Hence every leaf passes through here, and each epoch's total is the sum of every
/// owner's highest leaf. Whatever a hot key posts, all leaves can be claimed in full, and it gains only by raising that
/// sum. The cap bounds how fast it can.
contract Steward is ISteward {
    struct Account {
        address orchestrator;
        uint96 cap;
        uint96 promised;
        uint96 spent; // Of the cap, at `spentAt`.
        uint40 spentAt;
        bool signedOff;
        uint32 period;
        Appointment[] appointments;
        Run[] runs;
        mapping(address orchestrator => bool) appointed;
        mapping(bytes32 rulesHash => uint256) runOf;
        mapping(address owner => uint96) highest;
        mapping(bytes32 part => bool) vouched;
    }

    /// @notice A full allowance comes back well within a closed pool's settlement window.
    uint256 public constant MAX_PERIOD = 1 days;

    Registry public immutable registry;
    Rewards public immutable rewards;

    /// @notice Made this contract with CREATE2. With it, anyone can prove from the address which constructor ran.
    address public immutable creator;

    mapping(uint256 poolId => Account) private _accounts;

    constructor(Registry registry_, Rewards rewards_) {
        registry = registry_;
        rewards = rewards_;
        creator = msg.sender;
    }

    /* OPERATOR */

    function setOrchestrator(uint256 poolId, address orchestrator) external {
        Account storage account = _asOperator(poolId);
        if (orchestrator == address(0)) revert ZeroOrchestrator();
        if (account.appointed[orchestrator]) revert KeyUsed(orchestrator);

        account.orchestrator = orchestrator;
        account.appointed[orchestrator] = true;
        account.signedOff = false;
        uint48 epochs = uint48(rewards.epochCount(poolId));
        account.appointments.push(Appointment(orchestrator, uint40(block.timestamp), epochs));

        emit OrchestratorSet(poolId, orchestrator);
    }

    function setCap(uint256 poolId, uint96 cap, uint32 period) external {
        Account storage account = _asOperator(poolId);
        if (cap == 0 || period == 0 || period > MAX_PERIOD) revert BadCap(MAX_PERIOD);

        account.spent = uint96(Math.min(_spent(account), cap));
        account.spentAt = uint40(block.timestamp);
        account.cap = cap;
        account.period = period;

        emit CapSet(poolId, cap, period);
    }

    function openRun(uint256 poolId, bytes32 rulesHash) external returns (uint256 run) {
        Account storage account = _asOperator(poolId);
        if (_isClosed(poolId)) revert PoolIsClosed(poolId);
        if (rulesHash == 0) revert ZeroRunHash();
        if (account.runOf[rulesHash] != 0) revert RulesUsed(account.runOf[rulesHash]);

        Run storage opened = account.runs.push();
        opened.rulesHash = rulesHash;
        opened.openedAt = uint40(block.timestamp);
        run = account.runs.length;
        account.runOf[rulesHash] = run;

        emit RunOpened(poolId, run, rulesHash);
    }

    function strikeOutcome(uint256 poolId, uint256 run) external {
        Run storage struck = _run(_asOperator(poolId), run);
        if (struck.finishedAt == 0) revert RunNotFinished(run);

        delete struck.finishedAt;
        delete struck.recordedBy;
        delete struck.outcome;

        emit OutcomeStruck(poolId, run);
    }

    function refund(uint256 poolId) external returns (uint96 amount) {
        if (!_asOperator(poolId).signedOff) revert NotSignedOff(poolId);

        rewards.finalize(poolId, rewards.epochCount(poolId));
        return rewards.refund(poolId);
    }

    /* HOT KEY */

    function settle(uint256 poolId, uint256 epoch, bytes32[] calldata parts, Leaf[] calldata leaves, bytes32 leavesHash)
        external
    {
        Account storage account = _asOrchestrator(poolId);
        bytes32[] memory nodes = new bytes32[](parts.length + 1);
        for (uint256 i; i < parts.length; ++i) {
            if (!account.vouched[parts[i]]) revert UnknownPart(parts[i]);
            nodes[i] = parts[i];
        }
        nodes[parts.length] = _promise(account, poolId, leaves);

        rewards.settle(poolId, epoch, _root(nodes), account.promised, leavesHash);
    }

    function vouch(uint256 poolId, Leaf[] calldata leaves) external returns (bytes32 part) {
        Account storage account = _asOrchestrator(poolId);
        part = _promise(account, poolId, leaves);
        account.vouched[part] = true;
    }

    function signOff(uint256 poolId, uint256 lastEpoch) external {
        Account storage account = _asOrchestrator(poolId);
        uint256 epochs = rewards.epochCount(poolId);
        if (!_isClosed(poolId)) revert PoolNotClosed(poolId);
        if (lastEpoch != epochs) revert WrongEpoch(epochs);

        account.signedOff = true;

        emit SignedOff(poolId, lastEpoch);
    }

    function finishRun(uint256 poolId, uint256 run, Outcome calldata outcome) external {
        Run storage finished = _run(_asOrchestrator(poolId), run);
        if (finished.finishedAt != 0) revert RunIsFinished(run);
        if (outcome.modelHash == 0 || outcome.sharesHash == 0) revert EmptyOutcome();

        finished.finishedAt = uint40(block.timestamp);
        finished.recordedBy = msg.sender;
        finished.outcome = outcome;

        emit RunFinished(poolId, run, outcome);
    }

    /* VIEWS */

    function getStewardship(uint256 poolId) external view returns (Stewardship memory state) {
        Account storage account = _accounts[poolId];
        state.orchestrator = account.orchestrator;
        state.cap = account.cap;
        state.period = account.period;
        state.allowance = account.cap - _spent(account);
        state.promised = account.promised;
        state.signedOff = account.signedOff;
        state.appointments = account.appointments.length;
        state.runs = account.runs.length;
        if (state.runs != 0) state.newestRun = account.runs[state.runs - 1];
    }

    function getPromises(uint256 poolId, address[] calldata owners) external view returns (uint96[] memory highest) {
        highest = new uint96[](owners.length);
        for (uint256 i; i < owners.length; ++i) {
            highest[i] = _accounts[poolId].highest[owners[i]];
        }
    }

    function getAppointments(uint256 poolId, uint256 offset, uint256 limit)
        external
        view
        returns (Appointment[] memory page)
    {
        Appointment[] storage all = _accounts[poolId].appointments;
        page = new Appointment[](Paging.size(all.length, offset, limit));
        for (uint256 i; i < page.length; ++i) {
            page[i] = all[offset + i];
        }
    }

    function getRuns(uint256 poolId, uint256 offset, uint256 limit) external view returns (Run[] memory page) {
        Run[] storage all = _accounts[poolId].runs;
        page = new Run[](Paging.size(all.length, offset, limit));
        for (uint256 i; i < page.length; ++i) {
            page[i] = all[offset + i];
        }
    }

    function hasShares(uint256 poolId, uint256 run, address owner, uint256 shares, bytes32[] calldata proof)
        external
        view
        returns (bool)
    {
        bytes32 root = _run(_accounts[poolId], run).outcome.sharesRoot;
        return MerkleProof.verifyCalldata(proof, root, _hashLeaf(poolId, owner, shares));
    }

    /* INTERNAL */

    /// @dev Raises each owner's highest leaf, pays for the rise from the allowance, and returns the leaves' root.
    function _promise(Account storage account, uint256 poolId, Leaf[] calldata leaves) private returns (bytes32 part) {
        if (leaves.length == 0) revert EmptyEpoch();
        bytes32[] memory nodes = new bytes32[](leaves.length);
        uint256 rise = 0;
        for (uint256 i; i < leaves.length; ++i) {
            (address owner, uint96 cumulative) = (leaves[i].owner, leaves[i].cumulative);
            uint96 highest = account.highest[owner];
            if (cumulative > highest) {
                rise += cumulative - highest;
                account.highest[owner] = cumulative;
            }
            nodes[i] = _hashLeaf(poolId, owner, cumulative);
        }

        uint96 spent = _spent(account);
        if (rise > account.cap - spent) revert CapExceeded(account.cap - spent);
        // `Rewards` would refuse a total above the escrow, so such a promise would block every later epoch.
        uint256 funded = rewards.getEscrow(poolId).funded;
        if (account.promised + rise > funded) revert TotalExceedsEscrow(funded);

        account.promised += uint96(rise);
        account.spent = spent + uint96(rise);
        account.spentAt = uint40(block.timestamp);
        account.signedOff = false;
        part = _root(nodes);

        emit Promised(poolId, part, account.promised);
    }

    /// @dev What was spent comes back evenly over a period. It never exceeds the cap.
    function _spent(Account storage account) private view returns (uint96) {
        if (account.spent == 0) return 0; // Before the first cap there is no period to divide by.
        uint256 regained = account.cap * (block.timestamp - account.spentAt) / account.period;
        return uint96(Math.saturatingSub(account.spent, regained));
    }

    function _asOperator(uint256 poolId) private view returns (Account storage) {
        Pool memory pool = registry.getPool(poolId);
        if (pool.terms.orchestrator != address(this)) revert NotStewarded(poolId);
        if (msg.sender != pool.operator) revert NotOperator(poolId);
        return _accounts[poolId];
    }

    function _asOrchestrator(uint256 poolId) private view returns (Account storage account) {
        account = _accounts[poolId];
        if (msg.sender != account.orchestrator) revert NotOrchestrator(poolId);
    }

    function _isClosed(uint256 poolId) private view returns (bool) {
        return registry.getPool(poolId).status == PoolStatus.Closed;
    }

    function _run(Account storage account, uint256 run) private view returns (Run storage) {
        if (run == 0 || run > account.runs.length) revert UnknownRun(run);
        return account.runs[run - 1];
    }

    function _hashLeaf(uint256 poolId, address owner, uint256 amount) private pure returns (bytes32) {
        return keccak256(bytes.concat(keccak256(abi.encode(poolId, owner, amount))));
    }

    /// @dev A level's odd one out moves up as it is. It overwrites `nodes`.
    function _root(bytes32[] memory nodes) private pure returns (bytes32) {
        for (uint256 count = nodes.length; count > 1; count = (count + 1) / 2) {
            for (uint256 i; i < count; i += 2) {
                nodes[i / 2] = i + 1 < count ? Hashes.commutativeKeccak256(nodes[i], nodes[i + 1]) : nodes[i];
            }
        }
        return nodes[0];
    }
}
