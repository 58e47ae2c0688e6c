"""Each rogue, and the subtler cheaters, against honest workers with a GPU's noise."""

from contextlib import contextmanager

import pytest

from prime_common.protocol.reasons import Reason
from prime_devnet.chain_setup import STAKE
from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work
from tests.support.invariants import store_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@contextmanager
def play(tmp_path, *flags):
    """Whatever happens, the run must end by itself, and no honest worker may be accused."""
    flags = ("--model", "tiny", "--precision", "bfloat16", "--workers", 1, "--stay", *flags)
    with Devnet(tmp_path / "net", *flags) as net:
        report = net.report(seconds=800)
        net.wait_for(lambda: "The network stays up" in net.output)
        print(net.output)
        honest, *cheaters = report["nodes"]
        assert (honest["cheat"], honest["fraud"], honest["stake_after"]) == (None, 0, str(STAKE))
        with net.chain() as chain:
            assert not chain.cases_of(honest["address"])
        yield net, report, honest, {cheater["cheat"]: cheater for cheater in cheaters}


def test_cheaters_who_stall_select_or_lag_earn_less_than_an_honest_worker(tmp_path):
    flags = [part for kind in ("sitter", "hold-back", "stale-policy", "int8-prefill") for part in ("--cheater", kind)]
    with play(tmp_path, "--steps", 12, *flags) as (net, report, honest, cheaters):
        assert len(report["steps"]) == 12
        assert_books_balance(net, report)
        assert_trained_on_verified_work(net, report)
        assert (honest["cut_off"], honest["stopped"]) == (False, None)
        assert [cheater["stopped"] for cheater in cheaters.values()] == [None] * 4

        sitter, selector, laggard = cheaters["sitter"], cheaters["hold-back"], cheaters["stale-policy"]
        assert sitter["cut_off"] and sitter["earned"] == "0"
        assert {each["reason"] for each in net.api(f"submissions?node={sitter['address']}")} == {Reason.LATE}
        assert store_rows(net, "SELECT 1 FROM leases WHERE node = ? AND held_back", selector["address"])
        assert laggard["cut_off"]
        assert all(int(cheater["earned"]) < int(honest["earned"]) / 2 for cheater in (selector, laggard))
        # On so small a model int8 is quieter than bfloat16, so it passes, and must not be called fraud.
        assert cheaters["int8-prefill"]["fraud"] == 0


def test_hostile_weights_get_no_honest_worker_accused(tmp_path):
    with play(tmp_path, "--rogue", "hostile-weights", "--cheater", "none", "--steps", 6) as (net, report, honest, _):
        assert report["steps"]
        assert_books_balance(net, report)
        assert honest["stopped"] or store_rows(net, "SELECT 1 FROM submissions WHERE policy_version AND epoch")
        assert int(honest["claimed"]) > 0
        assert "trainer is a rogue" in net.output


def test_workers_stop_for_a_silent_operator_and_the_run_still_ends(tmp_path):
    flags = ("--rogue", "silent-operator", "--cheater", "none", "--validators", 1, "--steps", 5000)
    with play(tmp_path, *flags) as (net, report, honest, _):
        assert honest["stopped"] and not honest["cut_off"]
        assert int(honest["earned"]) > 0 == int(honest["claimed"])
        assert (report["stop_reason"], report["eval"]["after"]) == (
            "Every honest worker has stopped or is cut off.",
            None,
        )
        assert "worker-1 was paid nothing of the" in net.output


def test_a_lazy_validator_is_barred_and_neither_it_nor_junk_is_paid(tmp_path):
    with play(tmp_path, "--rogue", "lazy-validator", "--cheater", "garbage", "--steps", 12) as found:
        net, report, honest, cheaters = found
        assert_books_balance(net, report)
        assert int(honest["claimed"]) > 0 and not honest["cut_off"]
        fates = [(each["rogue"], each["barred"], int(each["claimed"]) > 0) for each in report["validators"]]
        assert fates == [(False, False, True), (False, False, True), (True, True, False)]
        junk = cheaters["garbage"]
        assert junk["cut_off"] and (junk["claimed"], junk["stake_after"]) == ("0", str(STAKE // 2))
