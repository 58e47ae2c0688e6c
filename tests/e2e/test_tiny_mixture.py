"""The whole loop on a mixture of experts, with a GPU's noise in the honest workers."""

import pytest

from prime_common.protocol.reasons import Reason
from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def test_a_mixture_learns_pays_and_slashes_and_forged_routes_are_refused(tmp_path):
    cheaters = ("--cheater", "prefill", "--cheater", "forge-routes")
    with Devnet(tmp_path / "net", "--model", "tiny-moe", "--precision", "bfloat16", "--stay", *cheaters) as net:
        report = net.report(seconds=1400)
        print(net.output)
        assert report["eval"]["after"] >= report["eval"]["before"] + 0.25
        assert_books_balance(net, report)
        assert_trained_on_verified_work(net, report)
        *honest, prefill, forger = report["nodes"]
        assert [(int(node["claimed"]) > 0, node["cut_off"]) for node in honest] == [(True, False)] * 2
        assert int(prefill["stake_after"]) == int(prefill["stake_before"]) // 2
        assert (forger["accepted"], forger["earned"]) == (0, "0")
        assert Reason.ROUTE_MISMATCH in {each["reason"] for each in net.api(f"submissions?node={forger['address']}")}
