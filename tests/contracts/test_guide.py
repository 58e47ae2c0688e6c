"""Runs docs/deployment.md: every shell line, in order, as an operator would type it."""

import re
from contextlib import ExitStack
from functools import cache

import pytest

from prime_common.runtime.wallets import load_wallet
from prime_contracts.client import Chain
from prime_contracts.deploy import SUPPLY
from prime_contracts.deployment import load_deployment
from prime_contracts.units import TOKEN
from tests.support.chain import new_key
from tests.support.guide import FIRST_SECTION, Shell, guide_lines, guide_sections


def test_a_pool_takes_at_most_eight_commands():
    name, lines = next(iter(guide_sections().items()))
    assert name == FIRST_SECTION and len(lines) <= 8
    assert all(re.fullmatch(r"prime-[\w .-]+", line) for line in lines)  # one command each, with no variable


@pytest.mark.slow
def test_the_guide_takes_a_pool_from_nothing_through_two_runs_to_its_refund(anvil_url, tmp_path):
    arbiter = new_key().address

    @cache
    def chain():
        return stack.enter_context(Chain(load_deployment(tmp_path / "deployment.json")))

    with ExitStack() as stack:
        shell = Shell(tmp_path, anvil_url, stack)
        for count, line in enumerate(guide_lines(shell, arbiter)):
            if count == len(guide_sections()[FIRST_SECTION]):  # these alone train a model, and pay for it
                shell.wait_for(lambda: chain().pool(1).run.finished and chain().latest_epoch(1))
            if "wallet new" in line:  # the second run is under way
                shell.wait_for((tmp_path / "run-2/metrics.jsonl").exists)
            if "pool close" in line:
                shell.wait_for(lambda: chain().pool(1).run.finished)
            if "pool refund" in line:
                shell.wait_for(lambda: chain().allowance(1).signed_off)
            shell.run(line)

        reader, pool = chain(), chain().pool(1)
        operator, validator, hot = (
            load_wallet(tmp_path / f"{name}.json").address for name in ("operator", "validator-1", "orchestrator-2")
        )
        escrow, (first, second) = reader.escrow(1), reader.runs(1)
        assert reader.arbiter() == arbiter and len(reader.nodes(1)) == 1
        assert first.total_shares > 0 and second.total_shares > 0 and pool.orchestrator == hot
        assert escrow.funded > 5_000 * TOKEN and escrow.settled > escrow.unsettled == 0
        held = 3 * pool.min_stake + escrow.settled - reader.claimed(1, operator)  # two bonds, a stake, and others' pay
        assert reader.token_balance(operator) == SUPPLY - held
        assert reader.token_balance(validator) == pool.min_stake
        assert (tmp_path / "verification/Staking.sourcify.json").is_file()
