// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Steward} from "../../../contracts/Steward.sol";
import "../../../contracts/interfaces/ISteward.sol";
import "./Network.sol";

/// @notice The network with a Steward, and a second pool that names it.
abstract contract Stewarded is Network {
    uint48 constant KEPT = 2;
    uint96 constant CAP = 3600;
    uint32 constant PERIOD = 1 hours;
    uint96 constant ESCROW = 100_000;

    Steward steward;

    function deployStewarded() internal {
        deployNetwork();
        steward = Steward(deploy("Steward", abi.encode(registry, rewards)));
        createStewardedPool();
        fund(KEPT, ESCROW);
        appoint(ORCHESTRATOR);
        setCap(CAP, PERIOD);
    }

    function createStewardedPool() internal returns (uint48) {
        PoolTerms memory offered = terms();
        offered.orchestrator = address(steward);
        return createPool(offered);
    }

    function appoint(uint256 key) internal {
        vm.prank(who(OPERATOR));
        steward.setOrchestrator(KEPT, who(key));
    }

    function setCap(uint96 cap, uint32 period) internal {
        vm.prank(who(OPERATOR));
        steward.setCap(KEPT, cap, period);
    }

    function allowance() internal view returns (uint96) {
        return steward.getStewardship(KEPT).allowance;
    }

    function leavesOf(uint96[2] memory roll) internal pure returns (Leaf[] memory leaves) {
        leaves = new Leaf[](2);
        leaves[0] = Leaf(who(OWNER), roll[0]);
        leaves[1] = Leaf(who(STRANGER), roll[1]);
    }

    function post(uint256 key, uint256 epoch, Leaf[] memory leaves) internal {
        vm.prank(who(key));
        steward.settle(KEPT, epoch, new bytes32[](0), leaves, LEAVES);
    }

    /// @dev Written apart from the contract's own tree: it splits at a power of two, from the top down.
    function subtree(Leaf[] memory leaves, uint256 from, uint256 to) internal pure returns (bytes32) {
        if (to - from == 1) {
            return keccak256(bytes.concat(keccak256(abi.encode(KEPT, leaves[from].owner, leaves[from].cumulative))));
        }
        uint256 middle = split(from, to);
        (bytes32 a, bytes32 b) = (subtree(leaves, from, middle), subtree(leaves, middle, to));
        return keccak256(a < b ? bytes.concat(a, b) : bytes.concat(b, a));
    }

    function split(uint256 from, uint256 to) private pure returns (uint256) {
        uint256 half = 1;
        while (2 * half < to - from) half *= 2;
        return from + half;
    }

    function proofAt(Leaf[] memory leaves, uint256 index) internal pure returns (bytes32[] memory proof) {
        bytes32[8] memory downwards;
        (uint256 from, uint256 to, uint256 depth) = (0, leaves.length, 0);
        while (to - from > 1) {
            uint256 middle = split(from, to);
            downwards[depth++] = index < middle ? subtree(leaves, middle, to) : subtree(leaves, from, middle);
            (from, to) = index < middle ? (from, middle) : (middle, to);
        }
        proof = new bytes32[](depth);
        for (uint256 i; i < depth; ++i) {
            proof[i] = downwards[depth - 1 - i];
        }
    }

    /// @dev Claims a leaf unless its owner has had as much.
    function collect(uint256 epoch, Leaf[] memory leaves, uint256 index) internal {
        Leaf memory line = leaves[index];
        if (line.cumulative > rewards.claimed(KEPT, line.owner)) {
            rewards.claim(KEPT, epoch, line.owner, line.cumulative, proofAt(leaves, index));
        }
    }
}
