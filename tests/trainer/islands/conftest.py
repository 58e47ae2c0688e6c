import pytest

from tests.support.islands import Archipelago


@pytest.fixture
def sea(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # the islands' threads share the variable
    with Archipelago() as archipelago:
        yield archipelago
