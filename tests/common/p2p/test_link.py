import os
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import trio
from libp2p.stream_muxer.exceptions import MuxedStreamError

from prime_common.errors import PrimeError
from prime_common.p2p import client as link_module
from prime_common.p2p import seats, transport
from prime_common.p2p import server as server_module
from prime_common.p2p.client import Link, Refused, Server, Unreachable
from prime_common.protocol.messages import Batch, Done, RefusalCode, ReportVerdict, RequestBatch
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import Domain, Key
from prime_common.protocol.verdict import Verdict, sign_verdict
from tests.support.waiting import eventually

SERVER, CLIENT = Key(b"\1" * 32), Key(b"\2" * 32)
ANY_PORT = "/ip4/127.0.0.1/tcp/0"


def echo(peer, request):
    if isinstance(request, RequestBatch):
        if request.step == 13:
            raise RuntimeError("a secret")
        return Batch(task_reward=request.step, stop_reason=peer)
    return Done()


def large_request(size):
    verdict = Verdict(submission_hash="0x" + "0" * 64, outcome=Outcome.ACCEPT)
    return ReportVerdict(verdict=sign_verdict(CLIENT, Domain(1, SERVER.address), verdict), logprobs=os.urandom(size))


@pytest.fixture
def link():
    with (
        Server(SERVER, ANY_PORT, echo, max_bytes=lambda _: 5_000_000) as server,
        Link(CLIENT, SERVER.address, lambda: server.endpoints) as link,
    ):
        yield link


def test_the_handler_sees_the_callers_address_and_threads_get_their_own_replies(link):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda step: link.call(RequestBatch(step=step)), range(20, 60)))
    assert [reply.task_reward for reply in replies] == list(range(20, 60))
    assert {reply.stop_reason for reply in replies} == {CLIENT.address}


def test_a_call_is_only_unreachable_when_another_thread_gives_up_on_the_connection(monkeypatch):
    arrived, release = threading.Event(), threading.Event()

    def silent(*_):
        arrived.set()
        release.wait(60)
        return Done()

    with (
        Server(SERVER, ANY_PORT, silent) as server,
        Link(CLIENT, SERVER.address, lambda: server.endpoints) as link,
        ThreadPoolExecutor(1) as pool,
    ):
        patient = pool.submit(link.call, RequestBatch(step=1))
        assert arrived.wait(60)
        monkeypatch.setattr(link_module, "_REPLY_SECONDS", 0.2)
        with pytest.raises(Unreachable):
            link.call(RequestBatch(step=2))
        error = patient.exception(30)
        release.set()
    assert isinstance(error, Unreachable)


def test_a_large_request_arrives_whole():
    request, seen = large_request(3_000_000), []
    with (
        Server(SERVER, ANY_PORT, lambda _, received: seen.append(received) or Done()) as server,
        Link(CLIENT, SERVER.address, lambda: server.endpoints) as link,
    ):
        link.call(request)
    assert seen == [request]


def test_an_oversized_request_is_refused_by_name_and_the_link_recovers(link):
    with pytest.raises(Refused, match="limit is 5000000") as caught:
        link.call(large_request(6_000_000))
    assert caught.value.code is RefusalCode.TOO_LARGE
    assert link.call(RequestBatch(step=1)).task_reward == 1


def test_a_handlers_fault_tells_the_peer_nothing_and_the_server_lives(link):
    with pytest.raises(Refused) as caught:
        link.call(RequestBatch(step=13))
    assert caught.value.code is RefusalCode.UNAVAILABLE
    assert "secret" not in str(caught.value)
    assert link.call(RequestBatch(step=1)).task_reward == 1


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (b"0 RequestBatch\n{}", RefusalCode.UPGRADE),
        (b"9" * 5000 + b" RequestBatch\n{}", RefusalCode.UPGRADE),
        (b"\xff\n", RefusalCode.UPGRADE),
        (b"1 Nothing\n{}", RefusalCode.INVALID),
        (b'1 RequestBatch\n{"step": 0}', RefusalCode.INVALID),
        (b"1 RequestBatch\n\xff", RefusalCode.INVALID),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_frame_gets_a_named_refusal(link, monkeypatch, frame, code):
    monkeypatch.setattr(link_module, "pack", lambda *_: frame)
    with pytest.raises(Refused) as caught:
        link.call_until(RequestBatch(step=1), threading.Event())
    assert caught.value.code is code


def test_a_peer_past_its_rate_is_refused(monkeypatch):
    monkeypatch.setattr(server_module, "REQUESTS_PER_SECOND", 1)
    with Server(SERVER, ANY_PORT, echo) as server, link_to(server) as link, pytest.raises(Refused) as caught:
        for _ in range(50):
            link.call(RequestBatch(step=1))
    assert caught.value.code is RefusalCode.RATE_LIMITED


def test_an_impostor_at_the_endpoint_gets_no_request():
    seen = []
    with (
        Server(Key(b"\3" * 32), ANY_PORT, lambda _, request: seen.append(request)) as server,
        Link(CLIENT, SERVER.address, lambda: server.endpoints) as link,
        pytest.raises(Unreachable, match=f"not {SERVER.address}"),
    ):
        link.call(RequestBatch(step=1))
    assert not seen


def test_the_link_outlives_a_server_restart():
    with Link(CLIENT, SERVER.address, lambda: endpoints) as link:
        with Server(SERVER, ANY_PORT, echo) as server:
            endpoints = server.endpoints
            link.call(RequestBatch(step=1))
        with pytest.raises(Unreachable):
            link.call(RequestBatch(step=2))
        with Server(SERVER, endpoints[0], echo):
            assert link.call_until(RequestBatch(step=3), threading.Event()).task_reward == 3


def test_a_taken_port_or_a_bad_endpoint_is_named():
    with Server(SERVER, ANY_PORT, echo) as server:
        for endpoint in (server.endpoints[0], "localhost:80"):
            with pytest.raises(PrimeError, match="Cannot listen"), Server(SERVER, endpoint, echo):
                pass


def link_to(server, key=CLIENT):
    return Link(key, SERVER.address, lambda: server.endpoints)


def is_cut_off(link):
    return eventually(lambda: link._session.connection.closed, 10)


def test_a_closed_connection_gives_its_place_back():
    with Server(SERVER, ANY_PORT, echo, connections=2) as server:
        for number in range(3, 9):
            with link_to(server, Key(bytes([number]) * 32)) as link:
                assert link.call_until(RequestBatch(step=number), threading.Event()).task_reward == number


def test_a_peers_third_connection_closes_its_oldest():
    with Server(SERVER, ANY_PORT, echo) as server, ExitStack() as stack:
        links = [stack.enter_context(link_to(server)) for _ in range(3)]
        for link in links:
            link.call(RequestBatch(step=1))
        assert is_cut_off(links[0])
        assert not any(link._session.connection.closed for link in links[1:])
        assert links[0].call(RequestBatch(step=2)).task_reward == 2


def test_when_it_is_full_a_stranger_makes_room_and_a_member_does_not():
    first, stranger, second, third = (Key(bytes([number]) * 32) for number in range(3, 7))
    with (
        Server(SERVER, ANY_PORT, echo, lambda peer: 0 if peer == stranger.address else 2**20, 2) as server,
        ExitStack() as stack,
    ):
        links = [stack.enter_context(link_to(server, key)) for key in (first, stranger, second, third)]
        for link in links[:3]:
            link.call(RequestBatch(step=1))
        assert is_cut_off(links[1])
        with pytest.raises(Unreachable):
            links[3].call(RequestBatch(step=1))
        assert not links[0]._session.connection.closed


def test_an_idle_connection_is_closed_and_the_next_call_dials_again(monkeypatch):
    with Server(SERVER, ANY_PORT, echo) as server, link_to(server) as link:
        link.call(RequestBatch(step=1))
        with monkeypatch.context() as patch:
            patch.setattr(server_module, "IDLE_SECONDS", 0.05)
            patch.setattr(transport, "_STALL_SECONDS", 0.5)
            link.call(RequestBatch(step=1))
            assert is_cut_off(link)
        assert link.call(RequestBatch(step=2)).task_reward == 2


def test_channels_that_sat_idle_are_closed_and_do_not_pile_up(link, monkeypatch):
    monkeypatch.setattr(link_module, "IDLE_SECONDS", 0)
    assert [link.call(RequestBatch(step=step)).task_reward for step in range(20, 60)] == list(range(20, 60))


def test_a_handshake_that_never_ends_is_cut_off():
    with Server(SERVER, ANY_PORT, echo) as server:
        port = int(server.endpoints[0].rpartition("/")[2])
        with socket.create_connection(("127.0.0.1", port), 10) as raw, pytest.raises(ConnectionError):
            raw.sendall(b"\xff\xff\xff\x7f")  # the length of a protocol's name
            for _ in range(256):
                raw.sendall(bytes(2**16))


def test_a_peer_that_sends_past_its_window_is_cut_off(monkeypatch):
    monkeypatch.setattr(transport, "_UNREAD_BYTES", 2**20)

    async def flood(endpoint):
        async with transport.connect(CLIENT, endpoint, SERVER.address) as connection:
            channel = await connection.open_channel()
            channel._stream.send_window = 2**30
            with pytest.raises(transport.TransportError):
                await channel.send(bytes(2**25))

    with Server(SERVER, ANY_PORT, echo, max_bytes=lambda _: 2**19) as server, link_to(server) as link:
        trio.run(flood, server.endpoints[0])
        assert link.call(RequestBatch(step=1)).task_reward == 1


def test_a_stranger_cannot_make_the_server_hold_megabytes():
    async def flood(endpoint):
        async with transport.connect(CLIENT, endpoint, SERVER.address) as connection:
            channel = await connection.open_channel()
            channel._stream.send_window = 2**30
            with suppress(transport.TransportError):
                await channel.send(bytes(2**22))
            with trio.move_on_after(10):
                await connection._muxer.event_shutting_down.wait()
            return connection.closed

    with Server(SERVER, ANY_PORT, echo, max_bytes=lambda _: 0) as server:
        assert trio.run(flood, server.endpoints[0])


def test_a_stream_that_names_a_huge_protocol_is_closed_unread():
    async def name_it(endpoint):
        async with transport.connect(CLIENT, endpoint, SERVER.address) as connection:
            stream = await connection._muxer.open_stream()
            await stream.write(b"\xff\xff\xff\x7f")  # the length of the name
            with trio.move_on_after(10) as patience, suppress(MuxedStreamError):
                while await stream.read(1):
                    pass
            return not patience.cancelled_caught

    with Server(SERVER, ANY_PORT, echo) as server:
        assert trio.run(name_it, server.endpoints[0])


def test_a_large_first_request_may_come_before_the_server_has_taken_up_its_stream(monkeypatch, link):
    negotiate = transport.Multiselect.negotiate

    async def slowly(self, communicator, *arguments):
        agreed = await negotiate(self, communicator, *arguments)
        await trio.sleep(0.5 if transport._PROTOCOL in self.handlers else 0)
        return agreed

    monkeypatch.setattr(transport.Multiselect, "negotiate", slowly)
    assert link.call(large_request(200_000)) == Done()


@pytest.mark.parametrize("limit", ["BACKLOG_REQUESTS", "BACKLOG_BYTES"])
def test_a_full_backlog_is_refused_at_once(monkeypatch, limit):
    monkeypatch.setattr(server_module, limit, 1)
    entered, release = threading.Event(), threading.Event()

    def slow(peer, request):
        entered.set()
        release.wait(30)
        return echo(peer, request)

    with Server(SERVER, ANY_PORT, slow) as server, link_to(server) as link, ThreadPoolExecutor(1) as pool:
        first = pool.submit(link.call, RequestBatch(step=1))
        assert entered.wait(30)
        with pytest.raises(Refused, match="busy") as caught:
            link.call(RequestBatch(step=2))
        release.set()
        assert caught.value.may_pass_later
        assert first.result().task_reward == link.call(RequestBatch(step=1)).task_reward == 1


def test_strangers_who_fill_the_backlog_keep_no_member_out(monkeypatch):
    monkeypatch.setattr(server_module, "BACKLOG_REQUESTS", 1)
    stranger, entered, release = Key(b"\3" * 32), threading.Event(), threading.Event()

    def slow_for_strangers(peer, request):
        if peer == stranger.address:
            entered.set()
            release.wait(30)
        return echo(peer, request)

    with (
        Server(SERVER, ANY_PORT, slow_for_strangers, lambda peer: 2**20 * (peer == CLIENT.address)) as server,
        link_to(server) as member,
        link_to(server, stranger) as other,
        ThreadPoolExecutor(1) as pool,
        ExitStack() as stack,
    ):
        stack.callback(release.set)
        pool.submit(other.call, RequestBatch(step=1))
        assert entered.wait(30)
        with pytest.raises(Refused, match="busy"):
            other.call(RequestBatch(step=2))
        assert member.call(RequestBatch(step=3)).task_reward == 3


def test_strangers_have_fewer_seats_and_one_that_has_staked_since_keeps_its_own(monkeypatch):
    monkeypatch.setattr(seats, "MAX_STRANGERS", 2)
    members, closed = {"member"}, []
    room = seats.Seats(10, members.__contains__)
    for name in ("member", "late", "first", "second", "third"):
        seat = seats.Seat(lambda name=name: closed.append(name))
        assert room.take(seat)
        room.name(seat, name)
        members.add("late")
    assert closed == ["first"]


def test_connections_are_taken_slowly_while_requests_queue_up(monkeypatch):
    monkeypatch.setattr(server_module, "_BUSY_REQUESTS", 1)
    monkeypatch.setattr(transport, "_BUSY_ACCEPT_SECONDS", 3600)
    monkeypatch.setattr(transport, "_STALL_SECONDS", 2)
    entered, release = threading.Event(), threading.Event()

    def slow(peer, request):
        if isinstance(request, RequestBatch):
            entered.set()
            release.wait(30)
        return Done()

    with (
        Server(SERVER, ANY_PORT, slow) as server,
        link_to(server) as first,
        link_to(server, Key(b"\3" * 32)) as second,
        link_to(server, Key(b"\4" * 32)) as third,
        ThreadPoolExecutor(1) as pool,
        ExitStack() as stack,
    ):
        stack.callback(release.set)
        pool.submit(first.call, RequestBatch(step=1))
        assert entered.wait(30)
        second.call(large_request(1))  # the listener was already waiting for this one
        with pytest.raises(Unreachable):
            third.call(large_request(1))


def test_the_limit_on_open_files_is_raised_for_the_connections():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        assert 256 < seats.connection_limit() < resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_machine_without_a_name_server_can_import_the_link(tmp_path):
    program = f"""
from dns.resolver import BaseResolver
read = BaseResolver.read_resolv_conf
BaseResolver.read_resolv_conf = lambda self, _: read(self, {str(tmp_path / "missing")!r})
import prime_common.p2p.client
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_requests_of_one_kind_hold_up_no_other_kind():
    entered, release, steps = threading.Event(), threading.Event(), []

    def handle(peer, request):
        if isinstance(request, RequestBatch):
            steps.append(request.step)
            entered.set()
            release.wait(30)
        return echo(peer, request)

    with Server(SERVER, ANY_PORT, handle) as server, link_to(server) as link, ThreadPoolExecutor(2) as pool:
        slow = [pool.submit(link.call, RequestBatch(step=step)) for step in (1, 2)]
        assert entered.wait(30)
        for _ in range(5):
            link.call(large_request(1))
        assert (len(steps), slow[0].done(), slow[1].done()) == (1, False, False)
        release.set()
        assert [future.result().task_reward for future in slow] == [1, 2]


def test_a_link_leaves_a_replaced_key_at_once_and_drops_its_last_reply():
    successor, current = Key(b"\3" * 32), [SERVER.address]

    def replaced_meanwhile(peer, request):
        if request.step == 2:
            current[0] = successor.address
        return Batch(stop_reason="old")

    with (
        Server(SERVER, ANY_PORT, replaced_meanwhile) as old,
        Server(successor, ANY_PORT, lambda *_: Batch(stop_reason="new")) as new,
        Link(CLIENT, lambda: current[0], lambda: [*old.endpoints, *new.endpoints]) as busy,
        Link(CLIENT, lambda: current[0], lambda: [*old.endpoints, *new.endpoints]) as idle,
    ):
        assert idle.call(RequestBatch(step=1)).stop_reason == "old"
        with pytest.raises(Unreachable, match="replaced"):
            busy.call(RequestBatch(step=2))
        assert [link.call(RequestBatch(step=3)).stop_reason for link in (busy, idle)] == ["new", "new"]


def test_a_key_that_several_hosts_share_has_seats_for_each():
    closed = []
    room = seats.Seats(20, lambda _: True, {"islands": 3, "worker": 1}.get)
    for name in ["islands"] * 7 + ["worker"] * 4:
        room.take(seat := seats.Seat(lambda name=name: closed.append(name)))
        room.name(seat, name)
    assert closed == ["islands", "worker", "worker"]
