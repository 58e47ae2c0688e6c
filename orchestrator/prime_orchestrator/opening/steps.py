"""What is left to send before a run is open, worked out from the chain alone. So any interruption is safe.

Opening the run comes after all that is paid for it, and admission after all that a validator is given. Once either is
on chain, those payments are never made again, however much of them has been spent.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from prime_common.protocol.base import Address
from prime_common.protocol.charter import Charter
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.runtime.run import RunSettings
from prime_contracts.client import Chain
from prime_contracts.records import NOBODY, Cap, Pool
from prime_contracts.units import format_tokens
from prime_contracts.values import tokens
from prime_orchestrator.opening.settings import PoolSettings

_SPARE = 4  # the default escrow, in runs at full length: groups that are not trained on are paid too
_CAP_SHARE = 10


@dataclass(frozen=True)
class Step:
    what: str
    send: Callable[[], object]
    swarm: int = 0  # from the operator
    wei: int = 0


@dataclass(frozen=True)
class Opening:
    chain: Chain
    operator: Key
    validator_keys: tuple[Key, ...]
    settings: PoolSettings
    run: RunSettings
    rules: Rules
    charter: Charter

    def creation(self) -> Step:
        terms = self.settings
        send = partial(self.chain.create_pool, self.operator, self.charter, requirements=terms.hardware)
        send = partial(send, endpoints=terms.endpoints, relays=terms.relays)
        return Step("Create the pool", partial(send, min_stake=terms.min_stake, quorum=terms.quorum))

    def is_open(self, pool: Pool | None) -> bool:
        return bool(pool and pool.run and pool.run.rules_hash == self.rules.hash())

    def escrow(self, pool: Pool | None) -> int:
        """What the run starts with."""
        if self.settings.escrow is not None:
            return self.settings.escrow
        limits = self.rules.episode_limits
        sampled = min(limits.turns * limits.turn_tokens, limits.tokens)
        most = self.run.steps * self.run.groups_per_step * self.rules.group_size * sampled
        return _SPARE * (self.rules.pay(most) + (pool or self.settings).quorum * self.rules.wage(most))

    def cap(self, pool: Pool | None) -> Cap:
        """Only the setting replaces a pool's cap, which its operator may have lowered by hand."""
        if pool and pool.cap and (self.is_open(pool) or self.settings.cap_per_hour is None):
            return pool.cap
        return Cap(self.settings.cap_per_hour or self.usual_cap_amount(pool))

    def usual_cap_amount(self, pool: Pool | None) -> int:
        least = (pool or self.settings).min_stake  # a small run would otherwise wait hours for its pay
        return max(self.escrow(pool) // _CAP_SHARE, least)

    def operators_steps(self, pool: Pool | None) -> Iterator[Step]:
        """Those after the creation. With no pool yet they can be shown, but not sent."""
        chain, key, pool_id = self.chain, self.operator, pool.id if pool else 0
        yield from self._validators_steps(pool)
        if self.is_open(pool):
            return
        hot = pool.orchestrator if pool else NOBODY
        if hot == NOBODY:
            hot = self.settings.orchestrator
            yield Step(f"Appoint {hot} as the orchestrator", partial(chain.replace_orchestrator, key, pool_id, hot))
        yield from self._gas(hot)
        if (cap := self.cap(pool)) != (pool and pool.cap):
            yield Step(f"Cap settlements at {tokens(cap.amount)} an hour", partial(chain.set_cap, key, pool_id, cap))
        escrow = chain.escrow(pool_id)
        if (short := self.escrow(pool) - escrow.unsettled) > 0:
            fund = partial(chain.fund_pool, key, pool_id, short, once=self._label("escrow", escrow.funded))
            yield Step(f"Pay {tokens(short)} into the escrow", fund, swarm=short)
        number = pool.run.number + 1 if pool and pool.run else 1
        yield Step(f"Open run {number}", partial(chain.open_run, key, pool_id, self.rules.hash()))

    def bonds(self, pool: Pool | None) -> Iterator[Step]:
        """Each validator sends its own, once it has the SWARM."""
        for key in self.validator_keys:
            if short := self._bond_lacking(pool, key.address):
                bond = partial(self.chain.bond_validator, key, pool.id if pool else 0, short)
                yield Step(f"Bond {tokens(short)} as {key.address}", bond)

    def _validators_steps(self, pool: Pool | None) -> Iterator[Step]:
        # One that the operator has removed is listed, and so stays removed.
        listed = {one.address for one in self.chain.validators(pool.id)} if pool else set()
        held = [key.address for key in self.validator_keys]
        for address in dict.fromkeys((*held, *self.settings.validators)):
            if address in held and (address not in listed or not self.is_open(pool)):
                yield from self._gas(address)
            if address in listed:
                continue
            if address in held and (short := self._bond_lacking(pool, address) - self.chain.token_balance(address)) > 0:
                give = partial(self.chain.transfer, self.operator, address, short, once=self._label("bond", address))
                yield Step(f"Give {address} {tokens(short)} for its bond", give, swarm=short)
            admit = partial(self.chain.admit_validator, self.operator, pool.id if pool else 0, address)
            yield Step(f"Admit {address} as a validator", admit)

    def _bond_lacking(self, pool: Pool | None, address: Address) -> int:
        """Nothing, for one that was admitted and has since left, been removed, or has no SWARM to mend a cut bond."""
        if pool is None:
            return self.settings.min_stake
        mine = self.chain.validator(pool.id, address)
        short = max(pool.min_stake - (mine.bond if mine else 0), 0)
        if mine is None or address not in {one.address for one in self.chain.validators(pool.id)}:
            return short
        return short if mine.admitted and not mine.unbonding and self.chain.token_balance(address) >= short else 0

    def _gas(self, address: Address) -> Iterator[Step]:
        if 2 * (balance := self.chain.gas_balance(address)) < self.settings.gas_eth:
            wei = self.settings.gas_eth - balance
            send = partial(self.chain.send_eth, self.operator, address, wei, self._label("gas", address, balance))
            yield Step(f"Give {address} {format_tokens(wei)} ETH for gas", send, wei=wei)

    def _label(self, *words: object) -> str:
        """For the journal, which knows of a payment that a lagging node does not show yet."""
        return " ".join(map(str, (self.rules.hash(), *words)))
