"""The pool's runs, as the node knows them: the one that it may work for, and those that its earlier work was for."""

from collections.abc import Callable

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.charter import Charter
from prime_common.protocol.leases import Terms
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.shardcast import Unavailable
from prime_contracts.client import Chain
from prime_contracts.records import Pool
from prime_contracts.units import format_tokens
from prime_node.pool.rules import fetch_terms, needs_upgrade, save_terms
from prime_node.state.activity import State
from prime_node.state.folder import StateFolder

log = structlog.get_logger()

_READING = State.STARTING, "Reading the rules of the pool's run."


class Runs:
    def __init__(self, chain: Chain, state: StateFolder, key: Key, check_fit: Callable[[Pool, Terms], None]) -> None:
        """`check_fit` raises if this machine cannot serve a run."""
        self.current: Rules | None = None  # the last that the node has accepted
        self.charter: Charter | None = None
        self._chain, self._state, self._key, self._check_fit = chain, state, key, check_fit
        self._known: dict[Hash | None, Rules] = {}  # by the names that leases give them
        self._accepted: Hash | None = None
        self._fault: tuple[Hash | None, tuple[State, str]] = None, _READING

    def follow(self, pool: Pool, served: Hash | None) -> None:
        """Takes up a run. Raises if it is not on chain, or its rules are missing, break the charter or do not fit.

        `served` is the one that the orchestrator names: it winds a run up after the chain shows the next.
        """
        if (name := _name(pool, served)) == self._accepted:
            return
        try:
            terms = self._learn(fetch_terms(self._chain, pool, self._state, self._key, served))
            self._check_fit(pool, terms)
        except PrimeError as error:
            state = State.WAITING if isinstance(error, Unavailable) else State.UNFIT
            self._fault = name, (State.OUTDATED if needs_upgrade(error) else state, str(error))
            raise
        try:
            save_terms(terms, self._state)
        except OSError as error:
            log.warning("cannot save the run's rules", cause=error.strerror)
        self.current, self._accepted = terms.rules, name
        if terms.charter:
            log.info("run accepted", pool=pool.id, rules=name, swarm_a_token=format_tokens(terms.rules.price_per_token))

    def obstacle(self, pool: Pool, served: Hash | None) -> tuple[State, str] | None:
        name, (faulty, fault) = _name(pool, served), self._fault
        return None if name == self._accepted else fault if name == faulty else _READING

    def named(self, pool: Pool, rules_hash: Hash | None) -> Rules:
        """The run that a lease names. A pool with no charter has only one, and its leases name none."""
        if rules_hash is None and self.current:
            return self.current
        if rules_hash not in self._known:
            return self._learn(fetch_terms(self._chain, pool, self._state, self._key, rules_hash)).rules
        return self._known[rules_hash]

    def _learn(self, terms: Terms) -> Terms:
        self.charter, self._known[terms.rules_hash] = terms.charter, terms.rules
        return terms


def _name(pool: Pool, served: Hash | None) -> Hash:
    return (served or pool.run.rules_hash) if pool.run else pool.run_hash
