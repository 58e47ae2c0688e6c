"""A scripted pool whose groups are episodes. It holds heartbeats, as the orchestrator does."""

import secrets
from functools import partial

from prime_common.p2p.hold import Hold
from prime_common.protocol import messages
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.reasons import Outcome
from tests.support.scripted_pool import ScriptedPool


class TurnPool(ScriptedPool):
    """Every episode has `turns` turns, and its turns are accepted once it has ended."""

    def __init__(self, *parts, turns=3, **changes):
        self.turns, self.respond = turns, lambda number, row: (20 + number, 30 + row)
        self.played, self.live, self.asked = {}, set(), []  # each group's submissions; names; requests for work
        self.stepping, self._waiting = True, []  # while it is false, the environment does not respond
        self._hold, self._versions = None, {}
        super().__init__(*parts, **{"episodes": EpisodeRules(max_turns=turns + 1, max_tokens=1024)} | changes)
        self.on_submission, self.news, self.retry_seconds = self._take_turn, "0", 600

    def publish(self):
        super().publish()
        self._versions[self.policy.version] = self.policy

    def deal(self, to, **changes):
        with self._lock:
            name = "0x" + secrets.token_hex(32)
            sampling = changes.pop("sampling", self.sampling.model_copy(update={"seed": name}))
            sampling = sampling.model_copy(update={"episode": sampling.episode or name})
            self.live.add(sampling.episode)
            lease = super().deal(to, sampling=sampling, **changes)
            self.tell()
            return lease

    def tell(self):
        self.news = str(int(self.news) + 1)
        if self._hold:
            self._hold.release()

    def step_on(self):
        with self._lock:
            self.stepping, waiting, self._waiting = True, self._waiting, []
            for submission in waiting:
                self._step(submission)

    def _take_turn(self, submission):
        self.played.setdefault(submission.assignment.sampling.episode, []).append(submission)
        (self._step if self.stepping else self._waiting.append)(submission)

    def _step(self, submission):
        lease, sampling = submission.assignment, submission.assignment.sampling
        if len(played := self.played[sampling.episode]) >= self.turns:
            self.live.discard(sampling.episode)
            for turn in played:
                self.decide(turn, Outcome.ACCEPT)
            self.tell()
            return
        prefixes = tuple(
            (*sampling.context(row)[len(sampling.prompt_tokens) :], *said.tokens, *self.respond(len(played), row))
            for row, said in enumerate(self.completions(submission))
        )
        sampling = sampling.model_copy(update={"prefixes": prefixes, "seed": "0x" + secrets.token_hex(32)})
        self.deal(lease.node, sampling=sampling, policy_version=lease.policy_version, policy_hash=lease.policy_hash)

    def _handle(self, peer, request):
        with self._lock:
            if isinstance(request, messages.Heartbeat) and request.news == self.news:
                self._hold = Hold(10, partial(super()._handle, peer, request), lambda _: None)
                return self._hold
            return super()._handle(peer, request)

    def _answer(self, peer, request):
        if not isinstance(request, messages.RequestWork):
            return super()._answer(peer, request)
        self.asked.append(request)
        work = super()._answer(peer, request.model_copy(update={"capacity": 0}) if request.only_turns else request)
        older = {lease.assignment.policy_version for lease in work.leases} - {self.policy.version}
        return work.model_copy(update={"episodes": (*self.live,), "older": tuple(map(self._versions.get, older))})
