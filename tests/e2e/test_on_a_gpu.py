"""The whole network with every role on one GPU."""

import pytest
import torch

from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work

has_gpu = torch.cuda.is_available()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not has_gpu, reason="needs an NVIDIA GPU")
def test_it_learns_pays_and_slashes(tmp_path):
    with Devnet(tmp_path / "devnet", "--model", "tiny", "--gpu", "--stay") as net:
        report = net.report()
        assert_books_balance(net, report)
        assert_trained_on_verified_work(net, report)
        with net.chain() as chain:
            cards = {chain.node(node["address"]).self_reported_hardware.gpu_model for node in report["nodes"]}
    print(net.output)
    assert cards == {torch.cuda.get_device_name(0)}
    assert report["eval"]["after"] > report["eval"]["before"] + 0.3
    for node in report["nodes"]:
        assert node["rejected"] == 0 or node["cheat"]
        assert (int(node["stake_after"]) < int(node["stake_before"])) == bool(node["cheat"])


@pytest.mark.skipif(has_gpu, reason="needs a machine without a GPU")
def test_without_one_it_says_why_and_starts_nothing(tmp_path):
    with Devnet(tmp_path / "devnet", "--model", "tiny", "--gpu") as net:
        assert net.process.wait(120) == 1
    assert "There is no GPU 0" in net.output
    assert not (net.folder / "deployment.json").exists()
