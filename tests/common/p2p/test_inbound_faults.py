"""What goes wrong with a peer is logged, and what does not is not."""

import socket

import pytest
import trio
from structlog.testing import capture_logs

from prime_common.p2p import transport
from prime_common.p2p.client import Server, Unreachable
from prime_common.protocol.messages import RequestBatch
from prime_common.runtime import rates
from tests.common.p2p.test_link import ANY_PORT, CLIENT, SERVER, echo, large_request, link_to
from tests.support.waiting import eventually


@pytest.fixture
def lines(monkeypatch):
    monkeypatch.setattr(rates, "_LINES", rates.RateLimit(1, 100))
    with capture_logs() as lines:
        yield lines


def first_of(lines):
    return eventually(lambda: lines, 60)[0]


def test_peers_that_come_and_go_leave_no_line(lines):
    with Server(SERVER, ANY_PORT, echo) as server:
        for _ in range(5):
            with link_to(server) as link:
                link.call(RequestBatch(step=1))
    assert lines == []


def test_a_failed_handshake_is_logged(lines):
    with Server(SERVER, ANY_PORT, echo) as server:
        socket.create_connection(("127.0.0.1", int(server.endpoints[0].rpartition("/")[2])), 10).close()
        assert first_of(lines)["event"] == "a peer's connection failed"


def test_a_frame_that_is_cut_short_is_logged(lines):
    async def send_half(endpoint):
        async with transport.connect(CLIENT, endpoint, SERVER.address) as connection:
            channel = await connection.open_channel()
            await channel._stream.write((100).to_bytes(4) + b"half")
            await channel.close()
            return await trio.to_thread.run_sync(first_of, lines)

    with Server(SERVER, ANY_PORT, echo) as server:
        assert trio.run(send_half, server.endpoints[0])["event"] == "a peer's stream failed"


def test_a_bug_outside_the_handler_is_logged_with_its_traceback_and_the_server_lives(lines, monkeypatch):
    with Server(SERVER, ANY_PORT, echo) as server, link_to(server) as link:
        with monkeypatch.context() as patch, pytest.raises(Unreachable):
            patch.setattr(server, "_admit", lambda _: 1 / 0)
            link.call(large_request(1))
        assert (lines[0]["event"], lines[0]["exc_info"]) == ("a bug while serving a peer", True)
        assert link.call(RequestBatch(step=1)).task_reward == 1
