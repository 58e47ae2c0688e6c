"""Which leases are valid in a pool. Workers and validators apply the same rules, so neither surprises the other."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Self

from prime_common.protocol.base import Address, Count, Document, Hash, added_field
from prime_common.protocol.charter import Charter, charter_faults
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Domain
from prime_common.protocol.work import Assignment, SignedAssignment

MAX_PACE_SECONDS = 600  # the longest that an orchestrator can ask a peer to wait between two requests
_HANDOVER_SECONDS = 900  # an orchestrator signs on until it has seen its key replaced, and its clock is not the chain's


def run_url(relay: str, rules_hash: Hash) -> str:
    """Each run of a pool with a charter numbers its versions from 0, so each has a store of its own on the relays."""
    return f"{relay.rstrip('/')}/runs/{rules_hash}"


class Terms(Document):
    """What every lease of a run is held to. All of it can be checked on chain. Evidence bundles store it."""

    chain_id: Count
    staking: Address
    pool_id: Count
    orchestrator: Address
    rules: Rules
    charter: Charter | None = added_field()
    former_keys: dict[Address, Count] | None = added_field()  # the orchestrator's, and when each was replaced

    @classmethod
    def of(
        cls, domain: Domain, pool_id: int, orchestrator: Address, rules: Rules, charter: Charter | None = None
    ) -> Self:
        place = {"chain_id": domain.chain_id, "staking": domain.contract, "pool_id": pool_id}
        return cls(**place, orchestrator=orchestrator, rules=rules, charter=charter)

    @property
    def domain(self) -> Domain:
        return Domain(self.chain_id, self.staking)

    @property
    def run_hash(self) -> Hash:
        """The pool's hash on chain."""
        return (self.charter or self.rules).hash()

    @property
    def rules_hash(self) -> Hash | None:
        """How leases and messages name the run. A pool with no charter has only one, and they do not."""
        return self.rules.hash() if self.charter else None

    def is_orchestrator(self, signer: Address | None, signed_at: float) -> bool:
        """A thief can backdate, so a former key counts only in what the current one sends, or a node has signed."""
        replaced_at = (self.former_keys or {}).get(signer or "")
        return signer == self.orchestrator or (replaced_at is not None and signed_at <= replaced_at + _HANDOVER_SECONDS)

    def weight_relays(self, relays: Iterable[str]) -> list[str]:
        name = self.rules_hash
        return [run_url(url, name) if name else url for url in relays]


class LeaseFault(StrEnum):
    SIGNATURE = "the pool's orchestrator did not sign it"
    POOL = "it is for another pool"
    RUN = "it is under other rules"
    CHARTER = "its rules are outside the pool's charter"
    BASE_MODEL = "its policy version 0 is not the run's model"
    EPISODE = "it is a turn of an episode, and the run has none"
    NO_EPISODE = "it names no episode, and the run has only episodes"
    GROUP_SIZE = "its group size is not the run's"
    TEMPERATURE = "its temperature is not the run's"
    TOKEN_LIMIT = "its token limit is above the run's"
    STOP_TOKENS = "its stop tokens are not the model's"
    PROMPT_LENGTH = "its prompt is longer than the run allows"
    PROMPT_TOKENS = "its prompt has a token that the model lacks"
    PREFIX_LENGTH = "its episode is longer than the run allows"
    PREFIX_TOKENS = "its episode has a token that the model lacks"
    NODE = "it is for another node"
    POSTDATED = "it is dated ahead of this machine's clock"
    EXPIRED = "its deadline has passed by this machine's clock"


def check_assignment(lease: SignedAssignment, terms: Terms) -> LeaseFault | None:
    """Limits are measured only within the rules, so a lease outside them could make honest work look like fraud."""
    assignment, sampling, rules = lease.assignment, lease.assignment.sampling, terms.rules
    prefixes = [prefix for prefix in sampling.prefixes or () if prefix]
    least_rows = 1 if prefixes else rules.group_size  # episodes end at different turns
    holds = {
        LeaseFault.SIGNATURE: terms.is_orchestrator(lease.signer(terms.domain), assignment.issued_at),
        LeaseFault.POOL: assignment.pool_id == terms.pool_id,
        LeaseFault.RUN: (assignment.run_hash, assignment.rules_hash) == (terms.run_hash, terms.rules_hash),
        LeaseFault.CHARTER: not (terms.charter and charter_faults(rules, terms.charter)),
        LeaseFault.BASE_MODEL: assignment.policy_version > 0 or assignment.policy_hash == rules.model.hash,
        LeaseFault.EPISODE: bool(rules.episodes) or (sampling.prefixes is None and sampling.episode is None),
        LeaseFault.NO_EPISODE: not rules.episodes or sampling.episode is not None,
        LeaseFault.GROUP_SIZE: least_rows <= sampling.group_size <= rules.group_size,
        LeaseFault.TEMPERATURE: sampling.temperature == rules.temperature,
        LeaseFault.TOKEN_LIMIT: sampling.max_tokens <= rules.max_tokens,
        LeaseFault.STOP_TOKENS: set(sampling.stop_tokens) == set(rules.model.stop_tokens),
        LeaseFault.PROMPT_LENGTH: len(sampling.prompt_tokens) <= rules.max_prompt_tokens,
        LeaseFault.PROMPT_TOKENS: max(sampling.prompt_tokens) < rules.model.vocabulary_size,
        LeaseFault.PREFIX_LENGTH: all(len(prefix) <= rules.max_prefix_tokens for prefix in prefixes),
        LeaseFault.PREFIX_TOKENS: all(max(prefix) < rules.model.vocabulary_size for prefix in prefixes),
    }
    return next((fault for fault, held in holds.items() if not held), None)


def check_offer(assignment: Assignment, node: Address, now: float, clock_skew_seconds: int) -> LeaseFault | None:
    """What a node checks besides, before it starts. A validator goes by the submission's signer and its receipt."""
    if assignment.node != node:
        return LeaseFault.NODE
    # Evidence ages from `issued_at`, so a later date would keep the stake at risk for longer.
    if assignment.issued_at > now + clock_skew_seconds:
        return LeaseFault.POSTDATED
    return LeaseFault.EXPIRED if assignment.deadline < now else None
