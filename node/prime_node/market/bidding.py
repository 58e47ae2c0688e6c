"""What a staked pool promises the node now. Only a daemon with several stakes asks."""

import time
from collections.abc import Sequence

from prime_common.protocol.messages import GetRules, Outlook
from prime_common.runtime.retrying import Chore
from prime_node.market.prospects import judge_pool, tokens_per_second
from prime_node.market.rota import Bid
from prime_node.stake import Stake
from prime_node.state.activity import State
from prime_node.work.throughput import Throughput, speed_for, step_parameters

_LOOKS_IN_A_STAY = 10
_CREDIT_STAYS = 15  # more than two usual epochs
# Until the node has made a group, any speed ranks the pools alike.
_NOMINAL = Throughput(parameters=10**9, tokens=1000, seconds=1)


class Bidder:
    def __init__(self, stake: Stake, stay_seconds: float) -> None:
        self.chore = Chore("bid", self._look, stay_seconds / _LOOKS_IN_A_STAY)
        self._stake, self._credit_seconds = stake, _CREDIT_STAYS * stay_seconds
        self._seen: tuple[int, Outlook | None] | None = None  # with what the node can expect the pool to pay
        self._run: object = None

    def is_ready(self) -> bool:
        """Whether it has heard all that a bid rests on, or has failed to."""
        stake = self._stake
        if obstacle := stake.obstacle():
            return obstacle[0] is not State.STARTING
        heard = stake.reports.epoch_seconds is not None or stake.heart.fault
        return bool(heard and (self._seen or self.chore.fault))

    def bid(self, known: Sequence[Throughput]) -> Bid | None:
        """None while the node must not work for the pool."""
        stake, rules = self._stake, self._stake.runs.current
        if rules is None or stake.obstacle():
            return None
        if self._run is not rules:
            self._run = rules
            self.chore.wake()
        nothing = Bid(rules.price_per_token, 0)
        if self._seen is None or stake.heart.fault:
            return nothing
        escrow_left, outlook = self._seen
        if not judge_pool(stake.standing.pool, stake.member.terms_of(rules), escrow_left, outlook).may_earn:
            return nothing
        speed = speed_for(step_parameters(rules), known or [_NOMINAL]) or 0
        return Bid(rules.price_per_token, tokens_per_second(speed, outlook if known else None, joined=True))

    def _look(self) -> None:
        """To accept work costs a pool nothing. So its escrow must cover its debt, and it must settle in good time."""
        stake, member = self._stake, self._stake.member
        outlook = stake.link.call(GetRules()).outlook
        escrow_left = member.chain.escrow(member.pool.id).unsettled
        if (settled := stake.pay.settlements.settled) is not None:
            late = stake.ledger.owed_before(time.time() - self._credit_seconds) > settled
            escrow_left = 0 if late else escrow_left - max(stake.reports.owed - settled, 0)
        self._seen = escrow_left, outlook
