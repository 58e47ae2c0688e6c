"""The API of an orchestrator on a real chain, and pools with a history to show."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import httpx
import psutil
from sqlalchemy import func, insert, literal, select

from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.merkle import Leaves
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import checksum_address, hash_bytes
from prime_contracts.records import Hardware, Node, NodeStatus
from prime_orchestrator.api.process import serve_api
from prime_orchestrator.api.server import serve
from prime_orchestrator.store import tables
from tests.orchestrator.conftest import Pool, Stage
from tests.support.chain import embedded_chain, new_key

MARKUP = '<img src=x onerror="document.title=1"><b>H100</b>\u202e'
GROUP_PAY = 6 * 10**15
BEGAN = 1_700_000_000


@contextmanager
def api_of(pool, port=0):
    """Yields a client. The server runs on a thread here, which saves a process's start, and lets a test patch it."""
    pool.duties.watcher.read_cases()
    pool.duties.monitor.observe()
    listener, stop = socket.create_server(("127.0.0.1", port)), threading.Event()
    with client_of(listener.getsockname()[1]) as client, pool.feed.lines() as lines, ThreadPoolExecutor(1) as thread:
        served = thread.submit(
            asyncio.run, serve(pool.feed.setup(), listener, lines, partial(asyncio.to_thread, stop.wait))
        )
        try:
            yield client
        finally:
            client.close()
            stop.set()
            served.result()
            for line in lines:
                line.shutdown(socket.SHUT_RDWR)


@contextmanager
def api_process_of(pool):
    """Yields a client of the API in its own process, as the daemon runs it."""
    pool.duties.watcher.read_cases()
    pool.duties.monitor.observe()
    with serve_api(pool.feed, "127.0.0.1", 0) as port, client_of(port) as client:
        yield client


def client_of(port, scheme="http", verify=False):
    return httpx.Client(base_url=f"{scheme}://127.0.0.1:{port}", trust_env=False, timeout=60, verify=verify)


def api_child(writer=None):
    """The one API process that the writer, by default this process, has."""
    (child,) = (it for it in psutil.Process(writer).children() if "prime_orchestrator.api" in it.cmdline())
    return child


@contextmanager
def new_pool(folder, model, url=None, stewarded=False, parameters=None, run=None, **settings):
    """Each call of `duties.settle` closes an epoch."""
    with embedded_chain(folder, parameters) as dev:
        url = url or f"sqlite:///{folder}/store.sqlite"
        pool = Pool(
            Stage(dev, stewarded=stewarded),
            folder,
            model,
            url,
            run=run or {"groups_per_step": 1},
            epoch_seconds=1e-6,
            silence_seconds=3600,
            **settings,
        )
        try:
            yield pool
        finally:
            pool.database.close()


def play(pool):
    """Three steps and two epochs. An owner has a GPU node, a CPU node and an absent one, and a rival is accused."""
    dev, it = pool.dev, SimpleNamespace(pool=pool, gpu=new_key())
    it.owner, it.rival = dev.funded_key(), dev.funded_key()
    hardware = Hardware(gpu_count=2, gpu_memory_mib=81920, gpu_model=MARKUP)
    dev.chain.join(it.owner, it.gpu, pool.on_chain.id, pool.on_chain.min_stake, hardware)
    it.cpu, it.absent, it.cheater = pool.add_node(it.owner), pool.add_node(it.owner), pool.add_node(it.rival)
    it.first_epoch = []
    for step, node in enumerate((it.gpu, it.cpu, it.cheater), 1):
        it.first_epoch.append(pool.accepted(node))
        pool.batch(step)
        pool.announce(step, seconds=2.5)
    it.rejected = pool.submit(it.cpu)
    pool.judge(Outcome.REJECT, detail=MARKUP + "\0")
    pool.duties.settle()
    it.fraud = pool.submit(it.cheater)
    pool.judge(Outcome.FRAUD)
    pool.judge(Outcome.FRAUD)
    it.accusation = next(filter(None, (pool.job(validator).accusation for validator in pool.validators)))
    dev.chain.accuse(pool.validators[0], it.accusation)
    pool.accepted(it.gpu)
    pool.duties.settle()
    pool.duties.settle()  # sees the root on chain
    it.unsettled = pool.accepted(it.gpu)
    it.in_doubt = pool.submit(it.cpu)
    pool.judge(Outcome.FRAUD)
    pool.duties.read_chain()
    return it


def numbered(kind, number):
    if kind == "submission":
        return f"0x{number:064x}"
    return checksum_address(hash_bytes(f"{kind} {number}".encode())[:42])


def add_history(pool, nodes, steps, groups_per_step, steps_per_epoch):
    """Writes the rows of a range of steps straight to SQLite, and stakes to the view of the chain.

    Node N has owner N // 4, and made every submission whose number is N modulo `nodes`.
    """
    members = [{"address": numbered("node", n), "owner": numbered("owner", n // 4)} for n in range(nodes)]
    owners = {member["owner"] for member in members}
    view, hardware = pool.context.members.view, Hardware(1, 24576, gpu_model="GPU")
    terms = pool.on_chain.id, pool.on_chain.min_stake, NodeStatus.ACTIVE, 0, 0, 0, 0, hardware
    staked = {member["address"]: Node(member["address"], member["owner"], *terms) for member in members}
    pool.context.members.view = replace(view, nodes=view.nodes | staked)
    with pool.database.transaction() as db:

        def add(table, rows):
            db.connection().execute(insert(table), rows)

        if steps.start == 1:
            counts = [{"accepted": n, "accepted_tokens": 6 * n, "first_seen": BEGAN + n} for n in range(nodes)]
            add(tables.NodeRow, [member | count for member, count in zip(members, counts, strict=True)])
        _add_submissions(db, nodes, steps, groups_per_step, steps_per_epoch)
        batch = {"mean_tokens": 3, "max_lag": 0, "no_signal": 0, "stale": 0}
        add(tables.BatchRow, [batch | {"step": n, "task_reward": n % 2, "made_at": BEGAN + n} for n in steps])
        sizes, name = {"seconds": 1, "weights_bytes_sent": 1, "weights_bytes_full": 1}, hash_bytes(b"")
        policies = [{"version": n, "document": PolicyVersion(version=n, hash=name).encode()} for n in steps]
        add(tables.PolicyRow, [sizes | policy for policy in policies])
        roll = Leaves.of(pool.on_chain.id, 1, dict.fromkeys(owners, GROUP_PAY))
        pay = {"groups": 1, "tokens": 6}
        root = {"closed_at": BEGAN, "posted": True, "leaves_hash": roll.hash(), "leaves": roll.encode()}
        for epoch in (step // steps_per_epoch for step in steps if step % steps_per_epoch == 0):
            add(tables.EpochRow, [pay | root | {"index": epoch, "owners": len(owners)}])
            add(tables.PaymentRow, [pay | {"owner": owner, "epoch": epoch} for owner in owners])


def _add_submissions(db, nodes, steps, groups_per_step, steps_per_epoch):
    """SQLite counts them out itself, which is many times faster. Three at a time share a timestamp."""
    numbers = select(literal((steps.start - 1) * groups_per_step).label("n")).cte(recursive=True)
    numbers = numbers.union_all(select(numbers.c.n + 1).where(numbers.c.n + 1 < steps[-1] * groups_per_step))
    n, node = numbers.c.n, tables.NodeRow
    name, version = func.printf("0x%064x", n), n // groups_per_step
    lease = {"state": "submitted", "issued_at": BEGAN, "deadline": 0}
    submission = {"lease_hash": name, "owner": node.owner, "received_at": BEGAN + n // 3, "tokens": 6, "audited": False}
    submission |= {"outcome": "accept", "step": version + 1, "use": "trained", "epoch": version // steps_per_epoch + 1}
    for table, own in ((tables.LeaseRow, lease), (tables.SubmissionRow, submission)):
        row = {"hash": name, "node": node.address, "policy_version": version} | own
        values = select(*(literal(it) if isinstance(it, int | str) else it for it in row.values()))
        values = values.select_from(numbers).join(node, node.accepted == n % nodes)
        db.connection().execute(insert(table).from_select(list(row), values))


def every_route():
    """A question of each kind, about the rows of `add_history`."""
    owner, node, submission = numbered("owner", 1), numbered("node", 7), numbered("submission", 7)
    plain = ["status", "pool", "steps?limit=1", "curve", "nodes", "nodes?sort=-earned&limit=11", "reasons", "cases"]
    lists = ["", f"owner={owner}", f"node={node}", f"owner={owner}&epoch=1", f"owner={owner}&before={submission}"]
    return [
        *plain,
        *("terms", "runs", "shares?limit=11", f"shares?owner={owner}"),
        *("validators", "epochs/1", f"nodes?owner={owner}&unconnected=true"),
        *("epochs?limit=11", "payments?epoch=1", f"payments?owner={owner}&limit=11", f"submissions/{submission}"),
        *(f"submissions?limit=11&{query}" for query in lists),
        *(f"addresses/{address}" for address in (owner, node)),
    ]
