"""A run of the tiny model, with the keys and paperwork that a validator expects."""

import secrets
import time

from prime_common.environments import read_problems
from prime_common.protocol.leases import Terms
from prime_common.protocol.messages import Check
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.relative import SHIPPED_LIMITS
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.signing import Key
from prime_common.protocol.work import Assignment, sign_assignment, sign_receipt, sign_submission
from prime_common.shardcast import content_hash
from tests.support.tiny import cached_tiny_model, tiny_sampling
from tests.validator.conftest import TINY_TASK


class Scene:
    def __init__(self, calibration=None, mixture=False):
        from prime_common.policy import Policy

        self.folder = cached_tiny_model(mixture=mixture)
        self.policy = Policy(self.folder)
        self.orchestrator, self.node, self.validator, self.publisher = (Key(secrets.token_bytes(32)) for _ in range(4))
        self.problem = read_problems(TINY_TASK)[0]
        model = ModelFacts(
            name="tiny",
            hash=content_hash(self.folder),
            parameters=1,
            vocabulary_size=self.policy.vocabulary_size,
            hidden_size=self.policy.hidden_size,
            stop_tokens=self.sampling().stop_tokens,
            experts=self.policy.experts,
        )
        rules = Rules(
            model=model,
            publisher=self.publisher.address,
            group_size=8,
            temperature=1.0,
            max_prompt_tokens=32,
            max_tokens=12,
            max_lag=2,
            length_penalty=0.01,
            engines=("torch",),
            device_classes=("cpu",),
            calibration=calibration and calibration.model_copy(update={"relative": None}),
            limits=None if calibration else SHIPPED_LIMITS,
            price_per_token=10**15,
            slash_bps=5000,
        )
        self.terms = Terms(
            chain_id=1337, staking="0x" + "55" * 20, pool_id=1, orchestrator=self.orchestrator.address, rules=rules
        )

    def sampling(self, seed=0, **changes):
        return tiny_sampling(self.folder, seed, self.problem.messages[-1].content, **changes)

    def work(self, sampling, cheat="withhold"):
        """A group by that kind of cheater. The default kind generates honestly."""
        from prime_devnet.cheaters.cheat import Cheat

        worker = Cheat(cheat, self.policy)
        worker.load(self.folder)
        return worker.generate([sampling])[0]

    def check(self, seed=0, cheat="withhold", payload=None, seconds_late=0, target_tokens=None, **changes):
        now, domain = int(time.time()), self.terms.domain
        fields = {
            "pool_id": self.terms.pool_id,
            "run_hash": self.terms.run_hash,
            "rules_hash": self.terms.rules_hash,
            "policy_version": 0,
            "policy_hash": self.terms.rules.model.hash,
            "node": self.node.address,
            "sampling": changes.get("sampling") or self.sampling(seed),
            "issued_at": now,
            "deadline": now + 60,
        }
        lease = sign_assignment(self.orchestrator, domain, Assignment(**fields | changes))
        payload = encode_payload(self.work(fields["sampling"], cheat)) if payload is None else payload
        submission = sign_submission(self.node, domain, lease, payload)
        receipt = sign_receipt(self.orchestrator, domain, submission.hash(domain), now + 60 + seconds_late)
        return Check(submission=submission, receipt=receipt, problem=self.problem, target_tokens=target_tokens)
