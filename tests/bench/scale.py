"""`prime-orchestrator start` under the same work with 1,000 staked nodes, beside release 0.1.0, and with 10,000.

Each is measured at a steady pace. The orchestrator is then killed and started again, and at last drained, so that what
it paid on chain can be compared with the receipts that it gave.
"""

import argparse
import gc
import hashlib
import os
import re
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.resources import files
from pathlib import Path

import httpx
import numpy
import psutil
import tomli_w
import trio

from prime_common.p2p.seats import connection_limit
from prime_common.protocol.messages import MAX_HOLD_SECONDS
from prime_common.protocol.signing import Key
from prime_common.runtime.interpreter import configure_interpreter
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_contracts.records import Hardware
from prime_contracts.rpc.failover import Rpc
from prime_devnet.chain import give_gas
from prime_devnet.plan import choose_ports
from tests.bench import scale_peers as peers
from tests.support.chain import DevChain, anvil, make_rules
from tests.support.postgres import Postgres
from tests.support.release import unpack_release
from tests.support.timing import report_ratio
from tests.support.tiny import cached_tiny_model

COMMAND = Path(sys.executable).with_name("prime-orchestrator")
POOL, SMALL = 1, 1000
CACHE = Path(__file__).parents[2] / ".pytest_cache" / "scale"
PROBLEMS = files("prime_devnet") / "tasks/tiny.jsonl"
NODES_PER_OWNER = 50
JOINS_PER_SECOND = 50  # at first. After the restart they all come at once.
WARM_SECONDS = 3 * peers.STEP_SECONDS
PATIENCE_SECONDS = 600


def key_of(*name):
    return Key(hashlib.sha256(repr(name).encode()).digest())


OPERATOR, ORCHESTRATOR, TRAINER = key_of("operator"), key_of("orchestrator"), key_of("trainer")
VALIDATORS = [key_of("validator", number) for number in range(2)]
RULES = make_rules(publisher=TRAINER.address, group_size=peers.GROUP_SIZE, max_tokens=peers.COMPLETION_TOKENS)


class Hasty(Chain):
    """Sends an owner's joins in one block. The client would wait for each, which takes ten minutes for a thousand."""

    def join_all(self, owner, nodes, pool):
        rpc = self.state.rpc
        rpc.request("anvil_impersonateAccount", owner.address)
        rpc.request("evm_setAutomine", False)
        self._queue(owner, self.encode("Token", "approve", self.deployment.staking, len(nodes) * pool.min_stake))
        for node in nodes:
            self.join(owner, node, pool.id, pool.min_stake, Hardware(gpu_model="simulated"))
        rpc.request("evm_mine")
        rpc.request("evm_setAutomine", True)

    def _pay_in(self, key, amount, contract, function, *arguments):
        no_permit = {"deadline": 0, "v": 0, "r": "00" * 32, "s": "00" * 32}
        self._queue(key, self.encode(contract, function, *arguments, no_permit))

    def _queue(self, key, call):
        transaction = {"from": key.address, "to": call.to, "data": f"0x{call.data.hex()}", "gas": hex(500_000)}
        self.state.rpc.request("eth_sendTransaction", transaction)


def stake(url, folder, size):
    dev = DevChain(url, folder)
    for key in (OPERATOR, ORCHESTRATOR, *VALIDATORS):
        give_gas(url, key.address)
        dev.chain.transfer(dev.admin, key.address, 10**24)
    pool = dev.create_pool(OPERATOR, RULES, orchestrator=ORCHESTRATOR.address, escrow=10**23)
    for key in VALIDATORS:
        dev.chain.admit_validator(OPERATOR, pool.id, key.address)
        dev.chain.bond_validator(key, pool.id, pool.min_stake)
    with Hasty(dev.deployment) as hasty:
        for first in range(0, size, NODES_PER_OWNER):
            nodes = [key_of(pool.id, number) for number in range(first, size)[:NODES_PER_OWNER]]
            hasty.join_all(dev.funded_key(), nodes, pool)
    assert len(dev.chain.nodes(pool.id)) == size


@contextmanager
def staked_chain(size):
    """The chain's state is kept for the next run."""
    contracts = files("prime_contracts").joinpath("artifacts/standard-input.json").read_bytes()
    folder = CACHE / hashlib.sha256(contracts + RULES.encode() + repr([size]).encode()).hexdigest()[:16]
    state = folder / "state.hex"
    with anvil("--chain-id", "31337", "--no-request-size-limit") as url, closing(Rpc([url])) as rpc:
        if state.exists():
            rpc.request("anvil_loadState", state.read_text())
        else:
            folder.mkdir(parents=True, exist_ok=True)
            for leftover in folder.iterdir():
                leftover.unlink()
            stake(url, folder, size)
            state.write_text(rpc.request("anvil_dumpState"))
        yield url, folder / "deployment.json"


def cpu_seconds_of(pid):
    """With its children, living or dead."""
    seconds = 0
    for process in (parent := psutil.Process(pid), *parent.children()):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


class Orchestrator:
    def __init__(self, folder, url, deployment, pool_id, rules=RULES, groups=peers.GROUPS_PER_STEP, problems=PROBLEMS):
        self.folder, self.peak_bytes = folder, 0
        self.variables, self.database = {}, None  # of its process, and the database's server
        self.ports = ports = choose_ports({}, ["peers", "admin", "api", "origin", "metrics"])
        self.endpoint = f"/ip4/127.0.0.1/tcp/{ports['peers']}"
        run = {"model": "tiny", "dir": ".", "deployment": str(deployment), "rpc_urls": [url], "pool": pool_id}
        settings = {"listen": self.endpoint, "admin_listen": f"/ip4/127.0.0.1/tcp/{ports['admin']}"}
        sections = {
            "run": run | {"steps": 10_000, "groups_per_step": groups},
            "data": {"sources": [str(problems)]},
            "orchestrator": settings | {"api_port": ports["api"], "origin_port": ports["origin"]},
        }
        (folder / "run.toml").write_text(tomli_w.dumps(sections))
        (folder / "rules.json").write_bytes(rules.encode())
        (folder / "base-model").symlink_to(cached_tiny_model())
        for name, key in (("operator", OPERATOR), ("orchestrator", ORCHESTRATOR)):
            (folder / f"{name}.key").touch(0o600)
            (folder / f"{name}.key").write_text(key.secret.hex())

    def command(self, word, wallet):
        return [COMMAND, word, "--config", self.folder / "run.toml", "--wallet", self.folder / f"{wallet}.key"]

    async def start(self):
        log = self.folder / "orchestrator.log"
        with log.open("w") as file:
            metrics = ["--metrics-port", str(self.ports["metrics"])]
            # In a session of its own, so that Linux does not make it share its CPU time with the simulated peers.
            command = [*self.command("start", "orchestrator"), *metrics]
            self.process = psutil.Popen(command, stderr=file, env=os.environ | self.variables, start_new_session=True)
        while '"serving"' not in log.read_text():
            assert self.process.poll() is None, log.read_text()
            await trio.sleep(0.1)

    def kill(self):
        if self.process.poll() is None:
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
            self.peak_bytes = max(self.peak_bytes, int(peak[1]) * 1024)
            self.process.kill()
            self.process.wait()

    def cpu_seconds(self):
        """With the API's process."""
        return cpu_seconds_of(self.process.pid)

    def series(self):
        text = httpx.get(f"http://127.0.0.1:{self.ports['metrics']}/metrics", trust_env=False, timeout=60).text
        return {line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")}


async def all_answered(swarm, workers):
    """The seconds until each worker has had an answer."""
    started = time.monotonic()
    with trio.move_on_after(PATIENCE_SECONDS):
        while not swarm.answered.issuperset(workers):
            await trio.sleep(0.1)
    return time.monotonic() - started


async def watch(swarm, orchestrator, seconds):
    def totals():
        server = cpu_seconds_of(orchestrator.database.pid) if orchestrator.database else 0
        return numpy.array([time.monotonic(), orchestrator.cpu_seconds(), server, swarm.receipts.total()])

    swarm.answers.clear()
    before = totals()
    await trio.sleep(seconds)
    seconds, own, server, groups = totals() - before
    waits = [1000 * took for _, took in swarm.answers if took is not None] or [0]
    return {
        "cores": (own + server) / seconds,
        "of them the database server's": server / seconds,
        "groups a second": groups / seconds,
        "requests a second": len(swarm.answers) / seconds,
        "p50 ms": numpy.percentile(waits, 50),
        "p99 ms": numpy.percentile(waits, 99),
        "slowest ms": max(waits),
    }


class Findings(dict):
    """Printed as they come."""

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        if isinstance(value, dict):
            value = ", ".join(f"{number:.3f} {unit}" for unit, number in value.items()) or "none"
        value = len(value) if isinstance(value, set) else round(value, 1) if isinstance(value, float) else value
        print(f"  {name}: {value}", flush=True)


async def measure(orchestrator, chain, size, seconds, steady_only):
    found = Findings()
    await orchestrator.start()
    async with trio.open_nursery() as nursery:
        swarm = peers.Swarm(nursery, orchestrator.endpoint, ORCHESTRATOR.address, chain.domain)
        workers, began = [], trio.current_time()
        for number in range(size):
            workers.append(peers.Worker(swarm, key_of(POOL, number)))
            await trio.sleep_until(began + number / JOINS_PER_SECOND)
        await all_answered(swarm, workers)
        if size == SMALL:
            found["idle"] = await watch(swarm, orchestrator, seconds)
        nursery.start_soon(peers.train, peers.Peer(swarm, TRAINER), RULES.model.hash)
        for key in VALIDATORS:
            nursery.start_soon(peers.validate, peers.Peer(swarm, key))
        await trio.sleep(WARM_SECONDS)
        found["steady"] = await watch(swarm, orchestrator, seconds)
        if steady_only:
            nursery.cancel_scope.cancel()
            return found
        found["series"] = await trio.to_thread.run_sync(orchestrator.series)
        breaks = swarm.breaks

        orchestrator.kill()
        await trio.sleep(1)  # for the answers that were on their way
        swarm.answered.clear()
        await orchestrator.start()
        found["seconds to reconnect"] = await all_answered(swarm, workers)
        found["reconnected"] = len(swarm.answered.intersection(workers))

        # If it never ends, its last line says what is outstanding, and the pay falls short.
        drain = await nursery.start(trio.run_process, orchestrator.command("drain", "operator"))
        with trio.move_on_after(PATIENCE_SECONDS):
            await drain.wait()
        found["drained"] = drain.returncode == 0
        orchestrator.kill()
        nursery.cancel_scope.cancel()
    paid = chain.escrow(POOL).settled / (peers.GROUP_TOKENS * RULES.price_per_token)
    found["groups leased, acknowledged, paid"] = (len(swarm.leases), swarm.receipts.total(), paid)
    found["nodes that got work, and the most that one got"] = (len(swarm.receipts), max(swarm.receipts.values()))
    found["refusals"], found["broken requests before the kill"] = dict(swarm.refusals), breaks
    found["checks dealt again after the kill"] = swarm.dealt_again
    found["peak MiB"] = orchestrator.peak_bytes / 2**20
    return found


def run(size, seconds, postgres=False, earlier=False):
    print(f"{'Release 0.1.0: ' * earlier}{size} nodes on {'PostgreSQL' if postgres else 'SQLite'}", flush=True)
    with ExitStack() as stack:
        url, deployment = stack.enter_context(staked_chain(size))
        chain = stack.enter_context(Chain(load_deployment(deployment), [url]))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if earlier:
            fields = chain.deployment.model_dump_json(exclude={"creations"})
            (deployment := folder / "deployment.json").write_text(fields)
        orchestrator = Orchestrator(folder, url, deployment, POOL)
        if earlier:
            orchestrator.variables |= unpack_release(folder / "release")
        if postgres:
            server = stack.enter_context(Postgres(durable=True))
            orchestrator.variables["PRIME_ORCHESTRATOR_DATABASE_URL"] = server.new_url()
            orchestrator.database = server.process
        stack.callback(orchestrator.kill)
        return trio.run(measure, orchestrator, chain, size, seconds, earlier)


def report(size, found):
    leased, acknowledged, paid = found["groups leased, acknowledged, paid"]
    dropped = leased - acknowledged + abs(acknowledged - paid) + found["broken requests before the kill"]
    steady, wanted = found["steady"], peers.GROUPS_PER_STEP / peers.STEP_SECONDS
    return [
        found["drained"],
        report_ratio("  cores", steady["cores"], at_most=1),
        report_ratio("  p99 in seconds", steady["p99 ms"] / 1000, at_most=1),
        report_ratio("  groups, of what the trainer can take", steady["groups a second"] / wanted, at_least=0.9),
        report_ratio("  dropped or refused", dropped + sum(found["refusals"].values()), at_most=0),
        report_ratio("  share that reconnected", found["reconnected"] / size, at_least=1),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=10_000, help="nodes")
    parser.add_argument("--seconds", type=int, default=MAX_HOLD_SECONDS, help="of the steady pace")
    options = parser.parse_args()
    configure_interpreter()
    gc.disable()  # this process's pauses would count as the orchestrator's
    connection_limit()  # it has a socket for each node too
    earlier = run(SMALL, 5 * peers.STEP_SECONDS, earlier=True)  # a whole number of its polls, and of steps
    small = run(SMALL, options.seconds)
    holds = report(SMALL, small)
    for phase in ("idle", "steady"):
        ratio = small[phase]["cores"] / earlier[phase]["cores"]
        holds.append(report_ratio(f"  CPU, {phase}, over 0.1.0's", ratio, at_most=0.2))
    large = run(options.large, options.seconds, postgres=True)
    holds += report(options.large, large)
    holds.append(report_ratio("  new metric series", len(large["series"] - small["series"]), at_most=0))
    return all(holds)


if __name__ == "__main__":
    sys.exit(not main())
