// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import "./support/Network.sol";

contract RewardsTest is Network {
    uint96[2] first = [uint96(10), 20];
    uint96[2] second = [uint96(25), 40];

    function setUp() public {
        deployNetwork();
        fund(POOL, 100);
        settle(POOL, 1, rootOf(POOL, first), 30);
    }

    function test_fundingTakesAPermitAnAmountAndALivePool() public {
        vm.prank(who(STRANGER));
        token.approve(address(rewards), 0);
        vm.expectEmit(address(rewards));
        emit Rewards.Funded(POOL, who(STRANGER), 5);
        vm.prank(who(STRANGER));
        rewards.fund(POOL, 5, permit(STRANGER, address(rewards), 5));
        vm.assertEq(rewards.getEscrow(POOL).funded, 105);

        vm.expectRevert(Rewards.ZeroAmount.selector);
        fund(POOL, 0);
        vm.expectPartialRevert(Rewards.UnknownPool.selector);
        fund(2, 1);
        closePool(POOL);
        vm.expectPartialRevert(Rewards.PoolIsClosed.selector);
        fund(POOL, 1);
    }

    function test_anEpochKeepsItsRootTotalAndLeavesHash() public {
        vm.expectEmit(address(rewards));
        emit Rewards.Settled(POOL, 2, rootOf(POOL, second), 65, LEAVES);
        settle(POOL, 2, rootOf(POOL, second), 65);

        bytes memory expected = abi.encode(Epoch(rootOf(POOL, second), LEAVES, 65, 0, uint40(time())));
        vm.assertEq(abi.encode(rewards.getEpoch(POOL, 2)), expected);
        vm.assertEq(abi.encode(rewards.getEpochs(POOL, 1, 10)[0]), expected);
        vm.assertEq(rewards.getEpochs(POOL, 0, 10).length, 2);
    }

    function test_onlyTheOrchestratorSettlesAndOnlyTheNextEpoch() public {
        vm.expectPartialRevert(Rewards.NotOrchestrator.selector);
        vm.prank(who(OPERATOR));
        rewards.settle(POOL, 2, RUN, 30, LEAVES);
        vm.expectRevert(abi.encodeWithSelector(Rewards.WrongEpoch.selector, 2));
        settle(POOL, 1, RUN, 30);
        vm.expectRevert(abi.encodeWithSelector(Rewards.WrongEpoch.selector, 2));
        settle(POOL, 3, RUN, 30);
    }

    function test_anEpochNeedsARootAndLeaves() public {
        vm.expectRevert(Rewards.EmptyEpoch.selector);
        settle(POOL, 2, 0, 30);
        vm.expectRevert(Rewards.EmptyEpoch.selector);
        vm.prank(who(ORCHESTRATOR));
        rewards.settle(POOL, 2, RUN, 30, 0);
    }

    function test_theTotalNeverFallsNorPassesTheEscrow() public {
        vm.expectPartialRevert(Rewards.TotalDecreased.selector);
        settle(POOL, 2, RUN, 29);
        vm.expectPartialRevert(Rewards.TotalExceedsEscrow.selector);
        settle(POOL, 2, RUN, 101);
        settle(POOL, 2, RUN, 100);
    }

    function test_anyoneClaimsForTheOwnerWhoGetsOnlyWhatIsNew() public {
        claim(POOL, 1, OWNER, first);
        vm.expectRevert(Rewards.NothingToClaim.selector);
        claim(POOL, 1, OWNER, first);

        settle(POOL, 2, rootOf(POOL, second), 65);
        vm.expectEmit(address(rewards));
        emit Rewards.Claimed(POOL, who(OWNER), 2, 15);
        claim(POOL, 2, OWNER, second);
        vm.assertEq(balance(OWNER), WEALTH + 25);
        vm.assertEq(rewards.claimed(POOL, who(OWNER)), 25);
    }

    function test_anOldRootStaysClaimableWhenANewOneDropsTheOwner() public {
        uint96[2] memory dropped = [uint96(0), 40];
        settle(POOL, 2, rootOf(POOL, dropped), 50);
        claim(POOL, 2, STRANGER, dropped);
        vm.assertEq(claim(POOL, 1, OWNER, first), 10);
        vm.expectRevert(Rewards.NothingToClaim.selector);
        claim(POOL, 1, STRANGER, first);
    }

    function test_aProofBindsPoolEpochOwnerAndAmount() public {
        bytes32[] memory proof = proofOf(POOL, OWNER, first);
        vm.expectRevert(Rewards.BadProof.selector);
        rewards.claim(POOL, 1, who(OWNER), 11, proof);
        vm.expectRevert(Rewards.BadProof.selector);
        rewards.claim(POOL, 1, who(ALICE), 10, proof);
        vm.expectPartialRevert(Rewards.UnknownEpoch.selector);
        rewards.claim(POOL, 2, who(OWNER), 10, proof);

        fund(createPool(terms()), 100);
        settle(2, 1, rootOf(POOL, first), 30);
        vm.expectRevert(Rewards.BadProof.selector);
        rewards.claim(2, 1, who(OWNER), 10, proof);
    }

    function testFuzz_aLyingRootCannotReachAnotherPool(uint96[2] memory lie, uint8 total) public {
        fund(createPool(terms()), 255);
        lie[0] |= 256;
        lie[1] |= 256;
        settle(2, 1, rootOf(2, lie), total | 1);
        settle(2, 2, rootOf(2, lie), total | 1);

        vm.assertEq(claim(2, 1, STRANGER, lie), total | 1);
        vm.expectPartialRevert(Rewards.EpochExhausted.selector);
        claim(2, 2, OWNER, lie);
        vm.assertEq(claim(POOL, 1, OWNER, first) + claim(POOL, 1, STRANGER, first), 30);
    }

    function test_aLyingRootCannotWaitForLaterEpochsMoney() public {
        uint96[2] memory lie = [uint96(0), 1000];
        fund(createPool(terms()), 100);
        settle(2, 1, rootOf(2, lie), 1);
        settle(2, 2, rootOf(2, [uint96(99), 1]), 100);

        vm.assertEq(claim(2, 1, STRANGER, lie), 1);
        vm.expectPartialRevert(Rewards.EpochExhausted.selector);
        claim(2, 1, STRANGER, lie);
        vm.assertEq(claim(2, 2, OWNER, [uint96(99), 1]), 99);
    }

    /// @dev A limit that docs/trust.md states: pay is safe from the orchestrator only once it is claimed.
    function test_aLaterLyingRootCanTakeUnclaimedPay() public {
        uint96[2] memory lie = [uint96(0), 30];
        settle(POOL, 2, rootOf(POOL, lie), 30);
        vm.assertEq(claim(POOL, 2, STRANGER, lie), 30);
        vm.expectPartialRevert(Rewards.EpochExhausted.selector);
        claim(POOL, 1, OWNER, first);
    }

    /// @dev A limit that docs/trust.md states: a refund that finds nothing to return does not end settlement.
    function test_aFullySettledPoolTakesRootsUntilItsOrchestratorFinalizes() public {
        settle(POOL, 2, rootOf(POOL, [uint96(80), 20]), 100);
        closePool(POOL);
        wait(SETTLEMENT_WINDOW);
        vm.expectRevert(Rewards.NothingToRefund.selector);
        rewards.refund(POOL);

        uint96[2] memory lie = [uint96(0), 100];
        settle(POOL, 3, rootOf(POOL, lie), 100);
        vm.assertEq(claim(POOL, 3, STRANGER, lie), 100);
    }

    function test_theOperatorGetsBackOnlyWhatWasNeverSettled() public {
        vm.expectPartialRevert(Rewards.PoolNotClosed.selector);
        rewards.refund(POOL);
        closePool(POOL);
        vm.expectPartialRevert(Rewards.AwaitingSettlement.selector);
        rewards.refund(POOL);

        settle(POOL, 2, rootOf(POOL, second), 65);
        finalize(POOL, 2);
        vm.expectEmit(address(rewards));
        emit Rewards.Refunded(POOL, who(OPERATOR), 35);
        rewards.refund(POOL);
        vm.assertEq(balance(OPERATOR), WEALTH - 65);
        vm.expectRevert(Rewards.NothingToRefund.selector);
        rewards.refund(POOL);

        wait(3650 days);
        vm.assertEq(claim(POOL, 2, OWNER, second) + claim(POOL, 2, STRANGER, second), 65);
        vm.assertEq(token.balanceOf(address(rewards)), 0);
    }

    function test_onlyTheOrchestratorFinalizesAClosedPoolAtItsLastEpoch() public {
        vm.expectPartialRevert(Rewards.PoolNotClosed.selector);
        finalize(POOL, 1);
        closePool(POOL);
        vm.expectPartialRevert(Rewards.NotOrchestrator.selector);
        vm.prank(who(OPERATOR));
        rewards.finalize(POOL, 1);
        vm.expectPartialRevert(Rewards.WrongEpoch.selector);
        finalize(POOL, 2);

        vm.expectEmit(address(rewards));
        emit Rewards.Finalized(POOL, 30);
        finalize(POOL, 1);
        vm.expectPartialRevert(Rewards.AlreadyFinalized.selector);
        finalize(POOL, 1);
        vm.expectPartialRevert(Rewards.AlreadyFinalized.selector);
        settle(POOL, 2, RUN, 40);
    }

    function test_aLostOrchestratorKeyStrandsNoEscrow() public {
        wait(30 days);
        closePool(POOL);
        wait(SETTLEMENT_WINDOW - 1);
        vm.expectRevert(abi.encodeWithSelector(Rewards.AwaitingSettlement.selector, time() + 1));
        rewards.refund(POOL);

        wait(1);
        vm.assertEq(rewards.refund(POOL), 70);
        vm.expectPartialRevert(Rewards.AlreadyFinalized.selector);
        settle(POOL, 2, RUN, 100);
    }
}
