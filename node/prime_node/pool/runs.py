"""The pool's runs, as the node knows them: the one that it may work for, and those that its earlier work was for."""

from collections.abc import Callable
from contextlib import suppress

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.protocol.work import Submission
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import Unavailable
from prime_contracts.records import Pool
from prime_node.pool.rules import accept_rules, fetch_rules, needs_upgrade
from prime_node.state.activity import State
from prime_node.state.folder import StateFolder

log = structlog.get_logger()


class Runs:
    def __init__(self, state: StateFolder, key: Key, check_fit: Callable[[Pool, Rules], None]) -> None:
        """`check_fit` raises if this machine cannot serve those rules."""
        self.current: Rules | None = None  # the newest that the node has accepted
        self._state, self._key, self._check_fit = state, key, check_fit
        self._accepted: Hash | None = None
        self._known: Rules | None = None
        self._fault = State.STARTING, "Reading the pool's rules."

    def follow(self, pool: Pool) -> None:
        """Takes up the pool's newest run. Raises if its rules cannot be read or accepted."""
        if pool.run_hash == self._accepted:
            return
        try:
            self._known = rules = fetch_rules(pool, self._state, self._key)
            accept_rules(pool, rules)
            self._check_fit(pool, rules)
        except PrimeError as error:
            waits = isinstance(error, Unavailable)
            self._fault = (
                State.OUTDATED if needs_upgrade(error) else State.WAITING if waits else State.UNFIT,
                str(error),
            )
            raise
        with suppress(OSError):  # a relay has them too
            write_atomically(self._state.rules_path, rules.encode())
        self.current, self._accepted = rules, pool.run_hash

    def obstacle(self, pool: Pool) -> tuple[State, str] | None:
        return None if pool.run_hash == self._accepted else self._fault

    def of_submission(self, submission: Submission | None) -> Rules:
        """The rules that it was made under."""
        if self._known is None:
            raise Unavailable("The node has not read the pool's rules yet.")
        return self._known
