"""The cost of each route on a large store, and what a flood takes from the writer: python -m tests.bench.api"""

import argparse
import itertools
import multiprocessing
import tempfile
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx
from sqlalchemy import text

from prime_common.runtime.interpreter import configure_interpreter
from prime_common.runtime.logs import configure_logs
from prime_orchestrator.store.database import set_fact
from tests.support.api import add_history, api_child, api_process_of, every_route, new_pool
from tests.support.tiny import cached_tiny_model

GROUPS_PER_STEP, STEPS_PER_EPOCH, REPEATS = 256, 20, 10
FLOOD_CLIENTS, FLOOD_SECONDS = 64, 20
DEAR_ROUTES = ["nodes?sort=-uptime&limit=11", "submissions", "steps?limit=50"]


def flood(url, begun, stop, results):
    """Half the clients repeat the dashboard's questions, and half ask for whole pages of nodes."""
    statuses, offsets = Counter(), itertools.count()

    def ask(dear):
        for route in itertools.cycle(["health", *every_route()]):
            if stop.is_set():
                return
            statuses[client.get(f"/v1/nodes?offset={next(offsets) % 500}" if dear else f"/v1/{route}").status_code] += 1

    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        threads = [threading.Thread(target=ask, args=(n % 2,)) for n in range(FLOOD_CLIENTS)]
        for thread in threads:
            thread.start()
        begun.set()
        for thread in threads:
            thread.join()
    results.put(dict(statuses))


def others_cpu_seconds():
    """Of all threads but this one, so what the API costs the writer."""
    return time.process_time() - time.thread_time()


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def write(pool, child):
    """The writer at work: each 10 ms a commit and 10 nodes heard, and each second 99 nodes changed on chain."""
    began, spent, spent_by_child = time.monotonic(), others_cpu_seconds(), cpu_seconds(child)
    members, log, largest = pool.context.members, Path(f"{pool.database.engine.url.database}-wal"), 0
    nodes = itertools.cycle(members.view.nodes.values())
    for turn in itertools.takewhile(lambda _: time.monotonic() < began + FLOOD_SECONDS, itertools.count()):
        with pool.database.transaction() as db:
            set_fact(db, "filler", f"{turn:10}" * 4000)
        for node in itertools.islice(nodes, 10):
            pool.context.nodes.hear(node.address)
        if turn % 100 == 0:
            swept = {node.address: replace(node, stake=turn) for node in itertools.islice(nodes, 99)}
            members.view = replace(members.view, nodes=members.view.nodes | swept)
        largest = max(largest, log.stat().st_size)
        time.sleep(0.01)
    return (
        f"the API took {(others_cpu_seconds() - spent) / FLOOD_SECONDS:.1%} of a core from the writer, and used "
        f"{(cpu_seconds(child) - spent_by_child) / FLOOD_SECONDS:.0%} and {child.memory_info().rss >> 20} MiB itself. "
        f"After {turn} commits, the write-ahead log has {largest >> 20} MiB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=1_024_000)
    parser.add_argument("--nodes", type=int, default=10_000)
    options = parser.parse_args()
    steps = options.submissions // GROUPS_PER_STEP // STEPS_PER_EPOCH * STEPS_PER_EPOCH
    configure_interpreter()
    configure_logs()
    with tempfile.TemporaryDirectory() as folder, new_pool(Path(folder), cached_tiny_model()) as pool:
        with pool.database.transaction() as db:
            db.execute(text("PRAGMA cache_size = -500000"))
        add_history(pool, options.nodes, range(1, steps + 1), GROUPS_PER_STEP, STEPS_PER_EPOCH)
        pool.database.engine.dispose()  # and with it that cache and the log
        for node in pool.context.members.view.nodes:
            pool.context.nodes.hear(node)
        print(f"{options.nodes:,} nodes, {steps:,} steps, {steps * GROUPS_PER_STEP:,} submissions")
        with api_process_of(pool) as api:
            api.get("/healthz")
            child, spent = api_child(), others_cpu_seconds()
            print(f"The API's start: {cpu_seconds(child):.2f} s of CPU, {child.memory_info().rss >> 20} MiB")
            api.get("/v1/cases")
            print(f"The first view: {1000 * (others_cpu_seconds() - spent):.0f} ms of the writer's CPU")
            print("ms of CPU: API, writer")
            for route in ["health", *every_route(), *DEAR_ROUTES]:
                size = len(api.get(f"/v1/{route}").raise_for_status().content)
                before = cpu_seconds(child), others_cpu_seconds()
                for _ in range(REPEATS):
                    api.get(f"/v1/{route}").raise_for_status()
                own, writers = cpu_seconds(child) - before[0], others_cpu_seconds() - before[1]
                print(
                    f"{1000 * own / REPEATS:5.0f} {1000 * abs(writers) / REPEATS:6.1f} {size:>10,} bytes  {route}",
                    flush=True,
                )

            print("Quiet:  ", write(pool, child))
            spawn = multiprocessing.get_context("spawn")
            begun, stop, results = spawn.Event(), spawn.Event(), spawn.Queue()
            flooder = spawn.Process(target=flood, args=(str(api.base_url), begun, stop, results))
            flooder.start()
            begun.wait()
            print("Flooded:", write(pool, child))
            stop.set()
            print("The flood's replies, by status:", results.get())
            flooder.join()


if __name__ == "__main__":
    main()
