import socket
import threading
from types import SimpleNamespace

import psutil
import pytest

from prime_common.errors import PrimeError
from prime_trainer.islands.addresses import interface_address
from prime_trainer.islands.lighthouse import serve_lighthouse
from prime_trainer.islands.settings import read_islands

SECTION = '[islands]\nlighthouse = "127.0.0.1:29510"\ninterface = "lo"\n'
ORIGIN = 'origin_url = "http://127.0.0.1:8001"\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "run.toml").write_text(text)
        return read_islands(tmp_path / "run.toml")

    return read


def test_a_pool_has_defaults_of_its_own_and_keeps_what_is_set(read):
    assert read("[run]\n") is None
    alone, pool = read(SECTION), read(SECTION + ORIGIN + "outer_momentum = 0.5").for_pool()
    assert (alone.inner_steps, alone.outer_learning_rate, alone.outer_momentum) == (100, 1, 0)
    assert (pool.inner_steps, pool.outer_learning_rate, pool.outer_momentum) == (1, 1, 0.5)
    assert (alone.weighting, pool.weighting) == ("mean", "root")
    assert read(SECTION + ORIGIN + 'weighting = "mean"').for_pool().weighting == "mean"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SECTION, "origin_url"),
        (SECTION + ORIGIN + "inner_steps = 10", "optimizer_steps"),
        (SECTION.replace("127.0.0.1", "http://127.0.0.1"), "as in 10.8.0.1:29510"),
        (SECTION.replace(":29510", ":99999"), "and a port"),
        ("[islands]\n", "lighthouse"),
    ],
)
def test_a_bad_section_names_its_cause(read, text, cause):
    with pytest.raises(PrimeError, match=cause):
        read(text).for_pool()


def test_an_island_listens_only_on_a_private_interface_that_exists(monkeypatch):
    addresses = {"eth0": "8.8.8.8", "wg0": "10.8.0.2", "tailscale0": "100.64.0.7"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    assert [interface_address("wg0"), interface_address("tailscale0")] == ["10.8.0.2", "100.64.0.7"]
    with pytest.raises(PrimeError, match=r"not private.*WireGuard"):
        interface_address("eth0")
    with pytest.raises(PrimeError, match="one of: eth0, wg0"):
        interface_address("wg1")


def test_the_lighthouse_refuses_every_interface_and_a_port_in_use(read):
    (stop := threading.Event()).set()
    with pytest.raises(PrimeError, match="not private"):
        serve_lighthouse(read(SECTION.replace("127.0.0.1", "0.0.0.0")), stop)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(PrimeError, match="Cannot listen on"):
        serve_lighthouse(read(SECTION.replace("29510", str(taken.getsockname()[1]))), stop)
