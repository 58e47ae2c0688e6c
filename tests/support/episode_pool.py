"""The orchestrator tests' pool, with real tools. Its nodes follow a script, and its validators run the environment."""

import re
from itertools import count

from prime_common.environments.episodes.play import Play
from prime_common.protocol import messages
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.group import Completion
from prime_common.protocol.payload import decode_payload, encode_payload, pack_logprobs
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.protocol.rules import Grading
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.work import sign_submission
from prime_orchestrator.episodes.conductor import Conductor
from prime_orchestrator.store.tables import NodeRow
from tests.common.environments.test_tools import Scripted
from tests.orchestrator.conftest import PROOF, Pool
from tests.support.chain import make_rules

STOP = 258
# By turn, what each episode that is still running says. N is the problem's answer.
SCRIPT = (("calc(N + 1)", "calc(N / 0)"), ("calc(N + 0)", "77"), ("N",))


def episode_rules(replayed=True, experts=None):
    model = make_rules().model.model_copy(update={"vocabulary_size": 261, "stop_tokens": (STOP,), "experts": experts})
    return {
        "model": model,
        "max_prompt_tokens": 400,
        "max_tokens": 32,
        "max_lag": 1,
        "episodes": EpisodeRules(max_turns=4, max_tokens=1000, replayed=replayed),
        "grading": Grading(plug_ins={}, tools=hash_bytes(b"tools")),
    } | ({"calibration": None, "limits": SHIPPED_LIMITS} if experts else {})


def logprob_of(token):
    return -token / 1024


def turn_routes(sampling, place, row, layers):
    """One expert a position, which tells the turns and their rows apart."""
    return bytes([(len(sampling.context(place)) + place) % 256]) * sampling.positions(place, len(row)) * layers


class EpisodePool(Pool):
    def __init__(self, stage, folder, url, tools=("calculator",), **options):
        (model := folder / "model").mkdir()
        self.scripted, self.script = Scripted(model, tools=tools, tool_seconds=1), SCRIPT
        self.environment = self.scripted.environment
        super().__init__(stage, folder, model, url, **{"run": {"groups_per_step": 1}} | options)

    def restart(self):
        super().restart()
        self.conductor = Conductor(self.context, self.prompts, self.router.policy, self.environment)

    def conduct(self):
        self.conductor.conduct_episodes()
        while self.conductor.wait(30):
            self.conductor.conduct_episodes()

    def add_node(self, owner=None):
        """The run begins no group until a node has asked."""
        self.call(node := super().add_node(owner), messages.RequestWork(capacity=1, only_turns=True))
        return node

    def proven_node(self, owner=None):
        node = self.add_node(owner)
        with self.database.transaction() as db:
            db.get_one(NodeRow, node.address).window = 4
        return node

    def lease(self, node):
        self.conduct()
        (lease,) = self.work(node).leases
        return lease

    def next_turn(self, node):
        self.conduct()
        leases = self.call(node, messages.RequestWork(capacity=1, only_turns=True)).leases
        return leases[0] if leases else None

    def says(self, lease):
        sampling = lease.assignment.sampling
        answer = re.findall(r"\d", self.scripted.spell(sampling.prompt_tokens))[-1]
        turn = self.scripted.spell(sampling.context(0)).count("<|im_start|>assistant") - 1
        return [tuple(self.scripted.say(text.replace("N", answer))) for text in self.script[turn]]

    def sign(self, node, lease, tokens=None):
        sampling, experts = lease.assignment.sampling, self.rules.model.experts
        rows = [
            Completion(
                tokens=row, proofs=(PROOF,), routes=experts and turn_routes(sampling, place, row, experts.layers)
            )
            for place, row in enumerate(tokens or self.says(lease))
        ]
        payload = encode_payload(rows, experts)
        return sign_submission(node, self.dev.chain.domain, lease, payload)

    def play(self, node, lease=None, turns=None):
        """Gives each turn's lease by its submission, up to the group's end."""
        played, lease = {}, lease or self.lease(node)
        for _ in range(turns) if turns else count():
            played[self.submit(node, lease)] = lease
            if not (lease := self.next_turn(node)):
                break
        return played

    def report(self, validator, check, outcome=Outcome.ACCEPT, **changes):
        rules, rewards = self.rules, ()
        if check.turn.scores:
            rewards = check.turn.scores.rewards
        elif check.turn.grades:
            with Play(self.scripted.environment, rules.episode_limits, (STOP,), check.problem) as play:
                rewards = (0.0, 0.0) if changes else play.resume(check.turn.group).score().rewards
        rows = decode_payload(check.submission.payload, check.submission.assignment.sampling, rules.model)
        logprobs = pack_logprobs([logprob_of(token) for row in rows for token in row.tokens])
        if outcome is Outcome.ACCEPT:
            changes = (changes if check.turn.grades else {}) | {"logprobs_hash": hash_bytes(logprobs)}
        return super().report(validator, check, outcome, rewards, **changes).model_copy(update={"logprobs": logprobs})

    def outcomes(self, node):
        return {result.submission_hash: result.outcome for result in self.results(node)}

    def earned_tokens(self, node):
        return self.call(node, messages.Heartbeat()).earned // self.rules.price_per_token

    def sampled_tokens(self, leases):
        return sum(len(row) for lease in leases for row in self.says(lease))
