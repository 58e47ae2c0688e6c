"""2 relays and 16 clients: the origin's traffic, recovery from bad relays, and the time to spread at 100 Mbit/s."""

import asyncio
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import structlog

from prime_common.shardcast import Client, Store, serve
from prime_common.shardcast.manifest import BLOCK_BYTES
from tests.support.shardcast import (
    PUBLISHER,
    file_hash,
    flip,
    is_shard,
    nudge_checkpoint,
    relay_process,
    scripted_relay,
    write_checkpoint,
)
from tests.support.timing import report_ratio
from tests.support.waiting import eventually

RELAYS, CLIENTS = 2, 16
LINK_BYTES_PER_SECOND = 100e6 / 8
CHANGED_SHARE = 0.0075  # what a training step of the default run changes
LARGE_BYTES, LARGE_WORKERS = 2 * 32e9, 50


class Link:
    """One direction of one machine's line, shared by all its connections."""

    def __init__(self):
        self.free_at = 0.0

    async def carry(self, size):
        now = time.monotonic()
        # Up to 5 ms of idle time counts as credit, which makes up for late timers.
        self.free_at = max(self.free_at, now - 0.005) + size / LINK_BYTES_PER_SECOND
        await asyncio.sleep(max(0, self.free_at - now))


@contextmanager
def slow_network():
    """Yields `connect(url, uplink, downlink)`, which gives a URL whose replies pass through both links."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    servers = []

    async def pump(reader, writer, links):
        with suppress(ConnectionError):
            while data := await reader.read(32768):
                await asyncio.gather(*(link.carry(len(data)) for link in links))
                writer.write(data)
                await writer.drain()
        writer.close()

    def connect(url, *links):
        async def join(reader, writer):
            with suppress(ConnectionError, asyncio.CancelledError):
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
                await asyncio.gather(pump(reader, far_writer, ()), pump(far_reader, writer, links))

        servers.append(asyncio.run_coroutine_threadsafe(asyncio.start_server(join, "127.0.0.1", 0), loop).result())
        return f"http://127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}"

    async def finish():
        for server in servers:
            server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    thread.start()
    try:
        yield connect
    finally:
        asyncio.run_coroutine_threadsafe(finish(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextmanager
def swarm(size):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield stack, folder, write_checkpoint(folder / "model", size), stack.enter_context(serve(folder / "origin"))


def open_clients(stack, folder, urls_of):
    return [
        stack.enter_context(Client(folder / f"client{number}", urls_of(number), PUBLISHER.address, keep=1))
        for number in range(CLIENTS)
    ]


def spread(folder, weights, clients):
    """Publishes, and returns the manifest, the seconds from then to the last client, and how many have the bytes."""
    manifest = Store(folder / "origin").publish(weights.parent, PUBLISHER)
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        paths = list(pool.map(lambda client: client.fetch(manifest.version, manifest.content_hash, 60), clients))
    seconds = time.perf_counter() - started
    return manifest, seconds, [file_hash(path / weights.name) for path in paths].count(file_hash(weights))


def origin_traffic():
    with swarm(100 * 10**6) as (stack, folder, weights, origin):
        relays = [stack.enter_context(relay_process(folder / f"relay{n}", origin.url)) for n in range(RELAYS)]
        clients = open_clients(stack, folder, lambda _: [relay.url for relay in relays])
        results = []
        for kind in ("a full checkpoint", "a delta"):
            before = origin.bytes_sent
            manifest, _, right = spread(folder, weights, clients)
            assert right == CLIENTS
            copies = (origin.bytes_sent - before) / manifest.update_bytes
            results.append(report_ratio(f"copies of {kind} sent by the origin", copies, at_most=2.2))
            nudge_checkpoint(weights, 1, CHANGED_SHARE)
        return results


def bad_relays():
    with swarm(100 * 10**6) as (stack, folder, weights, origin):
        honest = stack.enter_context(relay_process(folder / "honest", origin.url))
        # At this rate a shard takes over 3 s, so the kill lands inside one.
        doomed = stack.enter_context(relay_process(folder / "doomed", origin.url, "--client-mbps", 10))
        liar = stack.enter_context(
            scripted_relay(folder / "origin", lambda request, body: flip(body) if is_shard(request.path) else body)
        )
        clients = open_clients(stack, folder, lambda _: [liar.url, doomed.url, honest.url])

        def kill():
            eventually(lambda: any(map(is_shard, liar.paths)))
            time.sleep(2)
            doomed.kill()

        threading.Thread(target=kill, daemon=True).start()
        with structlog.testing.capture_logs() as logs:
            manifest, _, right = spread(folder, weights, clients)
        cut = sum(log.get("relay") == doomed.url and "cut short" in log["cause"] for log in logs)
        corrupt = sum(map(is_shard, liar.paths))
        waste = sum(client.bytes_downloaded for client in clients) / CLIENTS / manifest.full_bytes - 1
        print(f"{corrupt} corrupt shards sent, {cut} clients cut off in mid-shard, {waste:.0%} more bytes downloaded")
        assert corrupt and cut and doomed.wait() == -9, "the faults did not happen"
        return [report_ratio("clients with the right bytes", right / CLIENTS, at_least=1)]


def slow_links(stack, folder, origin):
    """Starts the relays, and returns each client's URLs for them."""
    connect = stack.enter_context(slow_network())
    origin_uplink = Link()
    relays = {
        stack.enter_context(relay_process(folder / f"relay{n}", connect(origin.url, origin_uplink, Link()))).url: Link()
        for n in range(RELAYS)
    }
    downlinks = [Link() for _ in range(CLIENTS)]
    return [[connect(url, uplink, downlink) for url, uplink in relays.items()] for downlink in downlinks]


def timed_spread(name, folder, weights, clients):
    manifest, seconds, right = spread(folder, weights, clients)
    assert right == CLIENTS
    ideal = manifest.update_bytes * CLIENTS / RELAYS / LINK_BYTES_PER_SECOND
    print(
        f"100 Mbit/s, {name} ({manifest.update_bytes / 1e6:.2f} MB): {seconds:.2f} s to the last client; "
        f"the relays' links alone need {ideal:.2f} s",
        flush=True,
    )
    return manifest, seconds / ideal


def slow_checkpoint():
    """Returns the time taken, as a multiple of what the links need."""
    with swarm(12 * BLOCK_BYTES) as (stack, folder, weights, origin):
        clients = open_clients(stack, folder, slow_links(stack, folder, origin).__getitem__)
        return timed_spread("a full checkpoint", folder, weights, clients)[1]


def slow_delta():
    """Returns the delta's share of the checkpoint, and the seconds for each byte that a client alone rebuilds."""
    with swarm(100 * 10**6) as (stack, folder, weights, origin):
        slow = slow_links(stack, folder, origin)
        urls = [[origin.url]] * CLIENTS
        clients = open_clients(stack, folder, lambda number: lambda: urls[number])
        shards = len(spread(folder, weights, clients)[0].shards())
        eventually(lambda: len(list(folder.glob("relay*/versions/0/[0-9a-f]*"))) == RELAYS * shards, 120)
        urls = slow
        nudge_checkpoint(weights, 1, CHANGED_SHARE)
        manifest, _ = timed_spread("a delta to 100 MB", folder, weights, clients)
        nudge_checkpoint(weights, 2, CHANGED_SHARE)
        alone = spread(folder, weights, clients[:1])[1]
    return manifest.update_bytes / manifest.full_bytes, alone / manifest.full_bytes


def project(slowdown, share, rebuild_seconds_per_byte):
    """A 32B delta has many shards, so it is taken to use the links as well as the measured checkpoint did."""
    print(f"Measured: {slowdown:.2f} times the links' need; a delta is 1/{1 / share:.0f} of the checkpoint")
    for relays in (RELAYS, 7):
        # A relay's link carries the update once for each of its workers, and the origin's once for each relay.
        minutes = slowdown * LARGE_BYTES * max(LARGE_WORKERS / relays, relays) / LINK_BYTES_PER_SECOND / 60
        print(
            f"Projection for 32B weights, {LARGE_WORKERS} workers and {relays} relays: a full checkpoint "
            f"{minutes / 60:.0f} hours; a delta {share * minutes:.1f} minutes, "
            f"then {rebuild_seconds_per_byte * LARGE_BYTES / 60:.1f} to rebuild"
        )


def main():
    random.seed(0)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    results = origin_traffic() + bad_relays()
    project(slow_checkpoint(), *slow_delta())
    return results


if __name__ == "__main__":
    sys.exit(not all(main()))
