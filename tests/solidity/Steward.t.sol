// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import "./support/Stewarded.sol";

contract StewardTest is Stewarded {
    uint256 constant NEW_KEY = 50;

    uint96[2] first = [uint96(1000), 0];

    function setUp() public {
        deployStewarded();
        post(ORCHESTRATOR, 1, leavesOf(first));
    }

    function vouch(uint256 key, Leaf[] memory leaves) private returns (bytes32) {
        vm.prank(who(key));
        return steward.vouch(KEPT, leaves);
    }

    function signOff(uint256 key, uint256 lastEpoch) private {
        vm.prank(who(key));
        steward.signOff(KEPT, lastEpoch);
    }

    function refund(uint256 key) private returns (uint96) {
        vm.prank(who(key));
        return steward.refund(KEPT);
    }

    function openRun(bytes32 rulesHash) private returns (uint256) {
        vm.prank(who(OPERATOR));
        return steward.openRun(KEPT, rulesHash);
    }

    function finishRun(uint256 key, uint256 run, Outcome memory outcome) private {
        vm.prank(who(key));
        steward.finishRun(KEPT, run, outcome);
    }

    function strike(uint256 run) private {
        vm.prank(who(OPERATOR));
        steward.strikeOutcome(KEPT, run);
    }

    /* KEYS */

    function test_onlyTheOperatorOfAPoolThatNamesTheStewardRulesIt() public {
        bytes[5] memory calls = [
            abi.encodeCall(steward.setOrchestrator, (KEPT, who(STRANGER))),
            abi.encodeCall(steward.setCap, (KEPT, 1, 1)),
            abi.encodeCall(steward.openRun, (KEPT, RUN)),
            abi.encodeCall(steward.strikeOutcome, (KEPT, 1)),
            abi.encodeCall(steward.refund, (KEPT))
        ];
        for (uint256 i; i < calls.length; ++i) {
            vm.prank(who(ORCHESTRATOR));
            (, bytes memory reason) = address(steward).call(calls[i]);
            vm.assertEq(reason, abi.encodeWithSelector(ISteward.NotOperator.selector, KEPT));
        }
        for (uint256 poolId = POOL; poolId <= 3; poolId += 2) {
            vm.expectPartialRevert(ISteward.NotStewarded.selector);
            vm.prank(who(OPERATOR));
            steward.setOrchestrator(poolId, who(STRANGER));
        }
    }

    function test_aReplacedKeyCanDoNothingAtOnce() public {
        openRun(RUN);
        closePool(KEPT);
        vm.expectEmit(address(steward));
        emit ISteward.OrchestratorSet(KEPT, who(NEW_KEY));
        appoint(NEW_KEY);

        vm.expectPartialRevert(ISteward.NotOrchestrator.selector);
        post(ORCHESTRATOR, 2, leavesOf(first));
        vm.expectPartialRevert(ISteward.NotOrchestrator.selector);
        vouch(ORCHESTRATOR, leavesOf(first));
        vm.expectPartialRevert(ISteward.NotOrchestrator.selector);
        signOff(ORCHESTRATOR, 1);
        vm.expectPartialRevert(ISteward.NotOrchestrator.selector);
        finishRun(ORCHESTRATOR, 1, Outcome(RUN, RUN, RUN, 1));
        post(NEW_KEY, 2, leavesOf(first));
    }

    function test_appointmentsAreListedAndNoKeyServesTwice() public {
        wait(5);
        appoint(NEW_KEY);
        Appointment[] memory page = steward.getAppointments(KEPT, 1, 10);
        vm.assertEq(page.length, 1);
        vm.assertEq(abi.encode(page[0]), abi.encode(Appointment(who(NEW_KEY), uint40(time()), 1)));

        vm.expectPartialRevert(ISteward.KeyUsed.selector);
        appoint(ORCHESTRATOR);
        vm.expectRevert(ISteward.ZeroOrchestrator.selector);
        vm.prank(who(OPERATOR));
        steward.setOrchestrator(KEPT, address(0));
    }

    function test_theHotKeyHasNoPowerPastTheStewardOrInAnotherPool() public {
        vm.expectPartialRevert(Rewards.NotOrchestrator.selector);
        settle(KEPT, 2, RUN, 1000);
        vm.expectPartialRevert(Registry.NotOperator.selector);
        vm.prank(who(ORCHESTRATOR));
        registry.setEndpoints(KEPT, new string[](0), new string[](0));

        uint48 other = createStewardedPool();
        vm.expectPartialRevert(ISteward.NotOrchestrator.selector);
        vm.prank(who(ORCHESTRATOR));
        steward.vouch(other, leavesOf(first));
        vm.assertEq(steward.getStewardship(other).allowance, 0);
    }

    /* SETTLING */

    function test_aRootThatRaisesNothingTakesNothing() public {
        // With the owner's 1000 moved to the stranger, the leaves add up to what was settled before.
        uint96[2] memory moved = [uint96(0), 1000];
        setCap(1, 1 days);
        vm.expectPartialRevert(ISteward.CapExceeded.selector);
        post(ORCHESTRATOR, 2, leavesOf(moved));

        setCap(CAP, PERIOD);
        post(ORCHESTRATOR, 2, leavesOf(moved));
        vm.assertEq(rewards.getEscrow(KEPT).settled, 2000);
        vm.assertEq(claim(KEPT, 2, STRANGER, moved), 1000);
        vm.assertEq(claim(KEPT, 1, OWNER, first), 1000);
    }

    function test_anOwnerWhoIsListedTwiceCountsOnce() public {
        Leaf[] memory twice = leavesOf([uint96(1500), 1200]);
        twice[1].owner = who(OWNER);
        post(ORCHESTRATOR, 2, twice);
        address[] memory owners = new address[](2);
        (owners[0], owners[1]) = (who(STRANGER), who(OWNER));
        vm.assertEq(steward.getPromises(KEPT, owners)[1], 1500);
        vm.assertEq(steward.getStewardship(KEPT).promised, 1500);
    }

    function test_anEpochNeedsLeavesItsNumberAndEscrow() public {
        vm.expectRevert(ISteward.EmptyEpoch.selector);
        post(ORCHESTRATOR, 2, new Leaf[](0));
        vm.expectRevert(abi.encodeWithSelector(Rewards.WrongEpoch.selector, 2));
        post(ORCHESTRATOR, 1, leavesOf(first));

        setCap(type(uint96).max, PERIOD);
        vm.expectRevert(abi.encodeWithSelector(ISteward.TotalExceedsEscrow.selector, ESCROW));
        vouch(ORCHESTRATOR, leavesOf([ESCROW, 1]));
        vm.expectPartialRevert(ISteward.CapExceeded.selector);
        vouch(ORCHESTRATOR, leavesOf([type(uint96).max, type(uint96).max]));
        post(ORCHESTRATOR, 2, leavesOf([ESCROW - 1, 1]));
    }

    function test_aPartMustHaveBeenVouchedForInThisPool() public {
        bytes32[] memory parts = new bytes32[](1);
        parts[0] = rootOf(KEPT, [uint96(0), ESCROW]);
        vm.expectRevert(abi.encodeWithSelector(ISteward.UnknownPart.selector, parts[0]));
        vm.prank(who(ORCHESTRATOR));
        steward.settle(KEPT, 2, parts, leavesOf(first), LEAVES);
    }

    function testFuzz_aRollInPartsHasTheRootOfTheWholeAndPaysEveryone(uint8 size, uint8[40] memory amounts) public {
        wait(PERIOD);
        Leaf[] memory all = new Leaf[](1 + size % amounts.length);
        uint256 total = 1000;
        for (uint256 i; i < all.length; ++i) {
            all[i] = Leaf(address(uint160(0x1000 + i)), amounts[i] / 4);
            total += all[i].cumulative;
        }
        bytes32[] memory parts = new bytes32[]((all.length - 1) / 8);
        for (uint256 i; i < parts.length; ++i) {
            parts[i] = vouch(ORCHESTRATOR, slice(all, 8 * i, 8 * i + 8));
        }
        vm.prank(who(ORCHESTRATOR));
        steward.settle(KEPT, 2, parts, slice(all, 8 * parts.length, all.length), LEAVES);

        vm.assertEq(rewards.getEpoch(KEPT, 2).root, subtree(all, 0, all.length));
        vm.assertEq(rewards.getEpoch(KEPT, 2).total, total);
        for (uint256 i; i < all.length; ++i) {
            collect(2, all, i);
            vm.assertEq(token.balanceOf(all[i].owner), all[i].cumulative);
        }
    }

    function slice(Leaf[] memory all, uint256 from, uint256 to) private pure returns (Leaf[] memory some) {
        some = new Leaf[](to - from);
        for (uint256 i; i < some.length; ++i) {
            some[i] = all[from + i];
        }
    }

    /* THE CAP */

    function testFuzz_theAllowanceComesBackEvenlyAndNeverPilesUp(uint24 idle) public {
        wait(idle);
        uint96 left = idle < 1000 ? CAP - 1000 + idle : CAP;
        vm.assertEq(allowance(), left);
        vm.expectRevert(abi.encodeWithSelector(ISteward.CapExceeded.selector, left));
        post(ORCHESTRATOR, 2, leavesOf([1000, left + 1]));
        post(ORCHESTRATOR, 2, leavesOf([1000, left]));
        vm.assertEq(allowance(), 0);
    }

    function test_vouchingSpendsTheAllowanceAndTheEpochThenSpendsNone() public {
        Leaf[] memory large = leavesOf([uint96(1000), 6000]);
        vouch(ORCHESTRATOR, leavesOf([uint96(1000), 2600]));
        vm.expectPartialRevert(ISteward.CapExceeded.selector);
        post(ORCHESTRATOR, 2, large);
        wait(3400);
        post(ORCHESTRATOR, 2, large);
        vm.assertEq(allowance(), 0);
    }

    function test_neitherANewKeyNorTheSameCapRefillsTheAllowance() public {
        appoint(NEW_KEY);
        vm.expectEmit(address(steward));
        emit ISteward.CapSet(KEPT, CAP, PERIOD);
        setCap(CAP, PERIOD);
        vm.assertEq(allowance(), CAP - 1000);
        setCap(2 * CAP, PERIOD);
        vm.assertEq(allowance(), 2 * CAP - 1000);
        setCap(10, PERIOD);
        vm.assertEq(allowance(), 0);
    }

    function test_aCapNeedsAnAmountAndAPeriodOfADayAtMost() public {
        vm.expectPartialRevert(ISteward.BadCap.selector);
        setCap(0, 1);
        vm.expectPartialRevert(ISteward.BadCap.selector);
        setCap(1, 0);
        vm.expectPartialRevert(ISteward.BadCap.selector);
        setCap(1, 1 days + 1);
    }

    /* CLOSING */

    function test_aRefundTakesTheHotKeysWordAndThenTheOperators() public {
        vm.expectPartialRevert(ISteward.PoolNotClosed.selector);
        signOff(ORCHESTRATOR, 1);
        closePool(KEPT);
        vm.expectPartialRevert(ISteward.NotSignedOff.selector);
        refund(OPERATOR);
        vm.expectRevert(abi.encodeWithSelector(ISteward.WrongEpoch.selector, 1));
        signOff(ORCHESTRATOR, 0);

        signOff(ORCHESTRATOR, 1);
        vm.expectPartialRevert(Rewards.AwaitingSettlement.selector);
        rewards.refund(KEPT);
        vm.assertEq(refund(OPERATOR), ESCROW - 1000);
        vm.assertEq(balance(OPERATOR), WEALTH - 1000);
        vm.assertEq(claim(KEPT, 1, OWNER, first), 1000);
    }

    function test_aNewKeyOrANewPromiseVoidsASignOff() public {
        closePool(KEPT);
        signOff(ORCHESTRATOR, 1);
        post(ORCHESTRATOR, 2, leavesOf([uint96(1001), 0]));
        vm.assertFalse(steward.getStewardship(KEPT).signedOff);
        signOff(ORCHESTRATOR, 2);
        appoint(NEW_KEY);
        vm.expectPartialRevert(ISteward.NotSignedOff.selector);
        refund(OPERATOR);
    }

    /* RUNS */

    function test_runsAreListedInOrderAndRulesServeOnce() public {
        vm.expectEmit(address(steward));
        emit ISteward.RunOpened(KEPT, 1, RUN);
        openRun(RUN);
        vm.assertEq(openRun(LEAVES), 2);
        vm.assertEq(steward.getRuns(KEPT, 0, 10)[0].rulesHash, RUN);
        vm.assertEq(steward.getRuns(KEPT, 1, 10)[0].openedAt, time());
        vm.assertEq(steward.getStewardship(KEPT).newestRun.rulesHash, LEAVES);

        vm.expectRevert(abi.encodeWithSelector(ISteward.RulesUsed.selector, 1));
        openRun(RUN);
        vm.expectRevert(ISteward.ZeroRunHash.selector);
        openRun(0);
        closePool(KEPT);
        vm.expectPartialRevert(ISteward.PoolIsClosed.selector);
        openRun(keccak256("late"));
    }

    function test_anOutcomeProvesSharesAndStandsUntilTheOperatorStrikesIt() public {
        uint96[2] memory shares = [uint96(3), 4];
        Outcome memory outcome = Outcome(RUN, rootOf(KEPT, shares), LEAVES, 7);
        bytes32[] memory proof = proofOf(KEPT, OWNER, shares);
        openRun(RUN);
        finishRun(ORCHESTRATOR, 1, outcome);
        Run memory expected = Run(RUN, uint40(time()), uint40(time()), who(ORCHESTRATOR), outcome);
        vm.assertEq(abi.encode(steward.getRuns(KEPT, 0, 1)[0]), abi.encode(expected));
        vm.assertTrue(steward.hasShares(KEPT, 1, who(OWNER), 3, proof));
        vm.assertFalse(steward.hasShares(KEPT, 1, who(OWNER), 4, proof));

        appoint(NEW_KEY);
        vm.expectPartialRevert(ISteward.RunIsFinished.selector);
        finishRun(NEW_KEY, 1, outcome);
        strike(1);
        vm.assertFalse(steward.hasShares(KEPT, 1, who(OWNER), 3, proof));
        vm.expectPartialRevert(ISteward.RunNotFinished.selector);
        strike(1);
        finishRun(NEW_KEY, 1, outcome);
    }

    function test_anOutcomeNeedsARunAModelAndShares() public {
        openRun(RUN);
        for (uint256 run; run <= 2; run += 2) {
            vm.expectRevert(abi.encodeWithSelector(ISteward.UnknownRun.selector, run));
            finishRun(ORCHESTRATOR, run, Outcome(RUN, RUN, RUN, 1));
        }
        vm.expectRevert(ISteward.EmptyOutcome.selector);
        finishRun(ORCHESTRATOR, 1, Outcome(0, RUN, RUN, 1));
        vm.expectRevert(ISteward.EmptyOutcome.selector);
        finishRun(ORCHESTRATOR, 1, Outcome(RUN, RUN, 0, 1));
    }
}
