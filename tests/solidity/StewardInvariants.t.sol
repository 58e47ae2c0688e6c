// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import "./support/Stewarded.sol";

/// @notice An honest orchestrator, a thief who shares its key, and an operator who replaces that key now and then.
/// @dev The thief's calls may fail, and the steward alone decides which do. Honest calls must succeed.
contract Theft is Stewarded {
    uint256 constant OWNERS = 3; // The first never claims before the end. Two more addresses are the thief's.

    uint256 key = ORCHESTRATOR;
    uint256 stolenKey;
    uint256 stolenAt;
    uint256 boundOfPastThefts;
    uint256 raisedByThief;
    uint96[OWNERS] earned;
    Leaf[][] rolls; // By epoch, from 0.
    uint256 lastHonestEpoch;

    function start() external {
        deployStewarded();
    }

    function account(uint256 index) private pure returns (address) {
        return address(uint160(0x1000 + index));
    }

    function promised() private view returns (uint256) {
        return steward.getStewardship(KEPT).promised;
    }

    /// @dev The stated bound: for each theft, one cap, and one more for each period until the key is replaced.
    function bound() private view returns (uint256) {
        return boundOfPastThefts + (stolenKey == key ? CAP + CAP * (time() - stolenAt) / PERIOD : 0);
    }

    function keep(Leaf[] memory leaves) private {
        Leaf[] storage kept = rolls.push();
        for (uint256 i; i < leaves.length; ++i) {
            kept.push(leaves[i]);
        }
    }

    function passTime(uint16 period, bool idle) external {
        wait(idle && stolenKey != key ? 30 days : period % (PERIOD / 2));
    }

    function settleHonestly(uint16[OWNERS] memory pay) external {
        uint256 room = ESCROW - promised() < allowance() ? ESCROW - promised() : allowance();
        Leaf[] memory leaves = new Leaf[](OWNERS);
        for (uint256 i; i < OWNERS; ++i) {
            earned[i] += uint96(pay[i] % (room / OWNERS + 1));
            leaves[i] = Leaf(account(i), earned[i]);
        }
        post(key, rolls.length + 1, leaves);
        keep(leaves);
        lastHonestEpoch = rolls.length;
    }

    function steal() external {
        if (stolenKey != key) (stolenKey, stolenAt) = (key, time());
    }

    function replaceKey(uint8 luck) external {
        if (luck % 2 == 0) return;
        boundOfPastThefts = bound();
        appoint(key += 1000);
    }

    /// @dev Each leaf is one of: nothing, a little more, all that the cap allows, a unit past that, all settled pay.
    function postFalsely(uint8[3] memory owners, uint8[3] memory ploys, uint8 size, bool onlyVouch) external {
        Leaf[] memory leaves = new Leaf[](1 + size % 3);
        address[] memory one = new address[](1);
        for (uint256 i; i < leaves.length; ++i) {
            one[0] = account(owners[i] % (OWNERS + 2));
            uint96 had = steward.getPromises(KEPT, one)[0];
            uint96[5] memory amounts = [0, had + ploys[i], had + allowance(), had + allowance() + 1, uint96(promised())];
            leaves[i] = Leaf(one[0], amounts[ploys[i] % 5]);
        }
        uint256 before = promised();
        bytes memory data = onlyVouch
            ? abi.encodeCall(steward.vouch, (KEPT, leaves))
            : abi.encodeCall(steward.settle, (KEPT, rolls.length + 1, new bytes32[](0), leaves, LEAVES));
        vm.prank(who(stolenKey == 0 ? STRANGER : stolenKey));
        (bool posted,) = address(steward).call(data);
        if (posted && !onlyVouch) keep(leaves);
        raisedByThief += promised() - before;
    }

    function claimAny(uint8 epoch, uint8 line) external {
        if (rolls.length == 0) return;
        Leaf[] memory leaves = rolls[epoch % rolls.length];
        if (leaves[line % leaves.length].owner != account(0)) {
            collect(epoch % rolls.length + 1, leaves, line % leaves.length);
        }
    }

    function checkBound() external view {
        vm.assertLe(raisedByThief, bound());
        vm.assertLe(token.balanceOf(account(OWNERS)) + token.balanceOf(account(OWNERS + 1)), raisedByThief);
        uint256 honestPay;
        for (uint256 i; i < OWNERS; ++i) {
            honestPay += earned[i];
        }
        Escrow memory escrow = rewards.getEscrow(KEPT);
        vm.assertLe(escrow.settled, honestPay + bound());

        uint256 unclaimed;
        for (uint256 i; i < OWNERS; ++i) {
            uint256 had = rewards.claimed(KEPT, account(i));
            unclaimed += earned[i] > had ? earned[i] - had : 0;
        }
        vm.assertLe(unclaimed, escrow.settled - escrow.paid);
    }

    /// @dev The worst order for the owners: the thief claims every leaf of every epoch first.
    function thiefClaimsAllAndThenOwnersDo() external {
        for (uint256 epoch; epoch < rolls.length; ++epoch) {
            for (uint256 i; i < rolls[epoch].length; ++i) {
                if (rolls[epoch][i].owner >= account(OWNERS)) collect(epoch + 1, rolls[epoch], i);
            }
        }
        for (uint256 i; lastHonestEpoch != 0 && i < OWNERS; ++i) {
            collect(lastHonestEpoch, rolls[lastHonestEpoch - 1], i);
            vm.assertLe(earned[i], token.balanceOf(account(i)));
        }
    }
}

contract StewardInvariantsTest {
    struct FuzzSelector {
        address target;
        bytes4[] selectors;
    }

    Theft theft;
    bytes4[] steps = [
        Theft.passTime.selector,
        Theft.settleHonestly.selector,
        Theft.steal.selector,
        Theft.replaceKey.selector,
        Theft.postFalsely.selector,
        Theft.postFalsely.selector,
        Theft.claimAny.selector
    ];

    function setUp() public {
        theft = new Theft();
        theft.start();
    }

    function targetContracts() external view returns (address[] memory targets) {
        targets = new address[](1);
        targets[0] = address(theft);
    }

    function targetSelectors() external view returns (FuzzSelector[] memory targets) {
        targets = new FuzzSelector[](1);
        targets[0] = FuzzSelector(address(theft), steps);
    }

    function invariant_aThiefStaysWithinTheBoundAndSettledPayStaysCovered() public view {
        theft.checkBound();
    }

    function afterInvariant() public {
        theft.thiefClaimsAllAndThenOwnersDo();
        theft.checkBound();
    }
}
