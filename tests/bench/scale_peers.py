"""Simulated workers, validators and a trainer, all in one event loop. Only the model is missing."""

import random
import struct
import time
from collections import Counter
from contextlib import suppress

import trio

from prime_common.p2p import transport
from prime_common.p2p.frames import Refused, pack, unpack_reply
from prime_common.protocol import messages
from prime_common.protocol.group import Completion, PolicyVersion
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_common.protocol.work import sign_submission
from prime_common.runtime.retrying import Backoff
from tests.support.calibration import make_statistics

GROUP_SIZE, COMPLETION_TOKENS = 8, 256
GROUP_TOKENS = GROUP_SIZE * COMPLETION_TOKENS
GROUPS_PER_STEP, STEP_SECONDS = 32, 8
GENERATING_SECONDS = 3
POLL_SECONDS = 10  # for a heartbeat, and again for work: what release 0.1.0 asks of 1,000 nodes that it cannot call
_PROOF = struct.pack(">H", 65_497) + bytes(256)
_LOGPROBS = struct.pack("<f", -1) * GROUP_TOKENS


class Swarm:
    """What the peers share, and what they have seen."""

    def __init__(self, nursery, endpoint, orchestrator, domain):
        self.nursery, self.endpoint, self.orchestrator, self.domain = nursery, endpoint, orchestrator, domain
        completion = Completion(tokens=(5,) * (COMPLETION_TOKENS - 1) + (0,), proofs=(_PROOF,) * 8)
        self.payload = encode_payload([completion] * GROUP_SIZE)
        self.answers = []  # the kind and the seconds of each request that was answered. None if it could be held.
        self.answered = set()  # peers
        self.refusals, self.breaks, self.dealt_again = Counter(), 0, 0
        self.leases, self.receipts = set(), Counter()


class Peer:
    """It dials with the worker's backoff, keeps its streams, and repeats a request until it is answered."""

    def __init__(self, swarm, key):
        self.swarm, self.key = swarm, key
        self._up, self._broken = trio.Event(), trio.Event()
        swarm.nursery.start_soon(self._stay_connected)

    async def _stay_connected(self):
        backoff = Backoff(limit_seconds=15)
        while True:
            with suppress(transport.TransportError):
                async with transport.connect(self.key, self.swarm.endpoint, self.swarm.orchestrator) as connection:
                    self._connection, self._idle, self._broken = connection, [], trio.Event()
                    self._up.set()
                    await self._broken.wait()
                    backoff.reset()
            await trio.sleep(backoff.delay())

    async def call(self, request):
        swarm, backoff = self.swarm, Backoff(limit_seconds=5)
        while True:
            await self._up.wait()
            started, idle, broken = time.perf_counter(), self._idle, self._broken
            try:
                channel = idle.pop() if idle else await self._connection.open_channel()
                await channel.send(pack(request))
                frame = await channel.receive(await channel.receive_length(60 + messages.MAX_HOLD_SECONDS))
                idle.append(channel)
                reply = unpack_reply(request, frame)
            except transport.TransportError:
                swarm.breaks += 1
                if not broken.is_set():
                    self._up = trio.Event()
                    broken.set()
            except Refused as refused:
                if not refused.may_pass_later:
                    raise
                swarm.refusals[refused.detail] += 1
                await trio.sleep(backoff.delay())
            else:
                seconds = None if request.may_be_held else time.perf_counter() - started
                swarm.answers.append((type(request).__name__, seconds))
                swarm.answered.add(self)
                return reply


class Worker(Peer):
    """It calls as `prime-worker` does."""

    def __init__(self, swarm, key):
        super().__init__(swarm, key)
        self._held, self._sequence = set(), 0
        swarm.nursery.start_soon(self._listen)

    async def _listen(self):
        seen = ""
        while (news := await self.beat(seen)) is not None:
            if news != seen:
                self.swarm.nursery.start_soon(self.ask)
            seen = news
            await trio.sleep(0.1)
        for step in (self.beat, self.ask):
            self.swarm.nursery.start_soon(_repeat, step, POLL_SECONDS)

    async def beat(self, news=None):
        report = await self.call(messages.Heartbeat(results_after=self._sequence, news=news))
        self._sequence = max((result.sequence for result in report.results), default=self._sequence)
        return report.news

    async def ask(self):
        for lease in (await self.call(messages.RequestWork(capacity=4, held=tuple(self._held)))).leases:
            if (name := lease.assignment.hash()) not in self.swarm.leases:
                self.swarm.leases.add(name)
                self._held.add(name)
                self.swarm.nursery.start_soon(self._work, name, lease)

    async def _work(self, name, lease):
        swarm = self.swarm
        await trio.sleep(GENERATING_SECONDS)
        submission = sign_submission(self.key, swarm.domain, lease, swarm.payload)
        receipt = (await self.call(messages.Submit(submission=submission))).receipt
        assert receipt.signer(swarm.domain) == swarm.orchestrator
        swarm.receipts[self.key.address] += 1
        self._held.remove(name)


async def _repeat(step, period_seconds):
    due = trio.current_time() + random.uniform(0, period_seconds)
    while True:
        await trio.sleep_until(due)
        await step()
        while due <= trio.current_time():
            due += period_seconds


async def validate(peer):
    rewards, domain = (0.0, 1.0) * (GROUP_SIZE // 2), peer.swarm.domain
    accept = {"outcome": Outcome.ACCEPT, "tokens": GROUP_TOKENS, "task_rewards": rewards, "rewards": rewards}
    accept |= {"statistics": make_statistics(tokens=GROUP_TOKENS), "logprobs_hash": hash_bytes(_LOGPROBS)}
    while True:
        job = await peer.call(messages.RequestJob(capacity=4))
        for check in job.checks:
            verdict = sign_verdict(peer.key, domain, Verdict(submission_hash=check.receipt.submission_hash, **accept))
            try:
                await peer.call(messages.ReportVerdict(verdict=verdict, logprobs=_LOGPROBS))
            except Refused as refused:
                # After a restart, the checks of the validator that returns last are dealt to the other.
                if not (peer.swarm.breaks and "not this validator's" in refused.detail):
                    raise
                peer.swarm.dealt_again += 1
        await trio.sleep(0 if job.checks else job.retry_seconds)


async def train(peer, model_hash):
    policy = PolicyVersion(version=0, hash=model_hash)
    while True:
        await peer.call(messages.AnnouncePolicy(policy=policy, checkpoint_step=policy.version))
        step, due = policy.version + 1, trio.current_time() + STEP_SECONDS
        while not (batch := await peer.call(messages.RequestBatch(step=step))).groups:
            await trio.sleep(batch.retry_seconds)
            due = trio.current_time() + STEP_SECONDS
        await trio.sleep_until(due)
        policy = PolicyVersion(version=step, hash=hash_bytes(b"%d" % step))
