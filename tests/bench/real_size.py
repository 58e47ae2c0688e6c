"""`prime-orchestrator start` through one step of 256 groups of 16 completions, at two lengths of completion.

Simulated workers, validators and a trainer move every group over real connections, as fast as they can. Another process
sends a heartbeat five times a second, and notes how long each waits.
"""

import argparse
import json
import multiprocessing
import sqlite3
import struct
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

import numpy
import trio

from prime_common.p2p.client import Link
from prime_common.protocol import messages
from prime_common.protocol.group import Completion, PolicyVersion
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_common.protocol.work import sign_submission
from prime_common.runtime.interpreter import configure_interpreter
from prime_contracts.records import Hardware
from prime_contracts.units import TOKEN
from prime_devnet.chain import give_gas
from tests.bench.scale import OPERATOR, ORCHESTRATOR, TRAINER, Findings, Orchestrator, key_of
from tests.support.calibration import make_rounding, make_statistics, relative_terms
from tests.support.chain import embedded_chain, make_rules
from tests.support.timing import report_ratio

GROUP_SIZE, VOCABULARY, PROMPT_TERMS, WORKERS = 16, 152_064, 250, 4
REWARDS = (0.0, 1.0) * (GROUP_SIZE // 2)


def connect(key, endpoint):
    return Link(key, ORCHESTRATOR.address, lambda: [endpoint])


def make_group(tokens):
    """A payload and its log-probabilities."""
    chance = numpy.random.default_rng(0)

    def completion():
        proofs = (
            struct.pack(">H", 65_497) + row.tobytes()
            for row in chance.integers(0, 65_497, (-(-tokens // 32), 128)).astype(">u2")
        )
        return Completion(tokens=chance.integers(10, VOCABULARY, tokens).tolist(), proofs=tuple(proofs))

    logprobs = -chance.exponential(0.5, GROUP_SIZE * tokens)
    return encode_payload([completion() for _ in range(GROUP_SIZE)]), logprobs.astype("<f4").tobytes()


def work(key, endpoint, domain, payload, groups):
    with connect(key, endpoint) as link:
        while groups:
            for lease in (leases := link.call(messages.RequestWork(capacity=1)).leases):
                link.call(messages.Submit(submission=sign_submission(key, domain, lease, payload)))
                groups -= 1
            time.sleep(0 if leases else 0.3)


def validate(key, endpoint, domain, logprobs, trainer):
    tokens = len(logprobs) // 4
    accept = {"tokens": tokens, "task_rewards": REWARDS, "rewards": REWARDS, "logprobs_hash": hash_bytes(logprobs)}
    accept |= {"outcome": Outcome.ACCEPT, "statistics": make_statistics(tokens=tokens), "rounding": make_rounding()}
    with connect(key, endpoint) as link:
        while not trainer.done():
            for check in (checks := link.call(messages.RequestJob(capacity=4)).checks):
                verdict = sign_verdict(key, domain, Verdict(submission_hash=check.receipt.submission_hash, **accept))
                link.call(messages.ReportVerdict(verdict=verdict, logprobs=logprobs))
            time.sleep(0 if checks else 0.3)


def take_batch(endpoint, model_hash):
    """Its tokens, and the seconds that its pages took."""
    with connect(TRAINER, endpoint) as link:
        link.call(messages.AnnouncePolicy(policy=PolicyVersion(version=0, hash=model_hash)))
        began = time.monotonic()
        while not (page := link.call(messages.RequestBatch(step=1, offset=0))).groups:
            assert not page.stop_reason
            time.sleep(1)
            began = time.monotonic()
        tokens = sum(sum(group.lengths) for group in page.groups)
        while page.next_offset:
            page = link.call(messages.RequestBatch(step=1, offset=page.next_offset))
            tokens += sum(sum(group.lengths) for group in page.groups)
    return tokens, time.monotonic() - began


def beat(tokens, endpoint, ready, stop, results):
    waits = []
    with connect(key_of("heartbeat", tokens), endpoint) as link:
        link.call(messages.Heartbeat())
        ready.set()
        while not stop.wait(0.2):
            began = time.monotonic()
            link.call(messages.Heartbeat())
            waits.append(time.monotonic() - began)
    results.put(waits)


def database_bytes(folder):
    with closing(sqlite3.connect(folder / "orchestrator/store.sqlite")) as db:
        return db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


def write_problems(path):
    rows = [{"prompt": " + ".join(f"{n:03}" * (PROMPT_TERMS // 3)), "answer": str(n)} for n in range(999)]
    path.write_text(json.dumps(rows))
    return path


def measure(dev, folder, groups, tokens):
    print(f"{groups} groups of {GROUP_SIZE} x {tokens} tokens", flush=True)
    shape = {"group_size": GROUP_SIZE, "max_tokens": tokens, "max_prompt_tokens": 2048, "price_per_token": 10**9}
    rules = make_rules(**relative_terms(publisher=TRAINER.address, **shape))
    rules = rules.model_copy(update={"model": rules.model.model_copy(update={"vocabulary_size": VOCABULARY})})
    pool = dev.create_pool(OPERATOR, rules, orchestrator=ORCHESTRATOR.address, escrow=100 * TOKEN)
    validators = [dev.add_validator(OPERATOR, pool) for _ in range(2)]
    nodes = [dev.add_node(dev.funded_key(), pool) for _ in range(WORKERS)]
    dev.chain.join(dev.funded_key(), key_of("heartbeat", tokens), pool.id, pool.min_stake, Hardware(gpu_model="none"))
    orchestrator = Orchestrator(
        folder, dev.url, dev.deployment_path, pool.id, rules, groups, write_problems(folder / "sums.json")
    )
    (payload, logprobs), endpoint, domain, found = (
        make_group(tokens),
        orchestrator.endpoint,
        dev.chain.domain,
        Findings(),
    )
    spawning = multiprocessing.get_context("spawn")
    ready, stop, results = spawning.Event(), spawning.Event(), spawning.Queue()
    try:
        trio.run(orchestrator.start)
        spawning.Process(target=beat, args=(tokens, endpoint, ready, stop, results), daemon=True).start()
        assert ready.wait(120)
        stored, cpu_seconds = database_bytes(folder), orchestrator.cpu_seconds()
        with ThreadPoolExecutor(WORKERS + 3) as threads:
            trainer = threads.submit(take_batch, endpoint, rules.model.hash)
            others = [threads.submit(work, key, endpoint, domain, payload, groups // WORKERS) for key in nodes]
            others += [threads.submit(validate, key, endpoint, domain, logprobs, trainer) for key in validators]
            try:
                for peer in as_completed([trainer, *others]):
                    peer.result()
            except BaseException:
                orchestrator.kill()  # which ends the other peers
                raise
        trained, found["seconds to fetch the batch"] = trainer.result()
        assert trained == groups * GROUP_SIZE * tokens
        stop.set()
        waits = results.get(timeout=60)
        found["CPU ms a group"] = 1000 * (orchestrator.cpu_seconds() - cpu_seconds) / groups
        found["database kB a group"] = (database_bytes(folder) - stored) / 1000 / groups
    finally:
        orchestrator.kill()
    found["heartbeats"], found["median heartbeat, ms"] = len(waits), 1000 * float(numpy.median(waits))
    found["slowest heartbeat, ms"], found["peak MiB"] = 1000 * max(waits), orchestrator.peak_bytes / 2**20
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=256, help=f"a multiple of {WORKERS}")
    parser.add_argument("--tokens", type=int, default=10_000, help="of a long completion. A short one has a tenth.")
    options = parser.parse_args()
    configure_interpreter()
    with tempfile.TemporaryDirectory() as scratch, embedded_chain(Path(scratch)) as dev:
        give_gas(dev.url, OPERATOR.address)
        dev.chain.transfer(dev.admin, OPERATOR.address, 1000 * TOKEN)
        sizes = (options.tokens // 10, options.tokens)
        short, long = (measure(dev, Path(tempfile.mkdtemp(dir=scratch)), options.groups, size) for size in sizes)
    holds = [
        report_ratio("slowest heartbeat, s", long["slowest heartbeat, ms"] / 1000, at_most=0.5),
        report_ratio("memory in GiB", long["peak MiB"] / 1024, at_most=1),
        report_ratio("database kB a group", long["database kB a group"], at_most=20),
        report_ratio("CPU a group, long / short", long["CPU ms a group"] / short["CPU ms a group"], at_most=10),
    ]
    return all(holds)


if __name__ == "__main__":
    sys.exit(not main())
