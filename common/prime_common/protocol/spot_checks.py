"""Spot checks: which of a group's completions are replayed in place of all, and when a pool can afford that."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from prime_common.protocol.base import Document
from prime_common.protocol.filtering import has_signal
from prime_common.protocol.judging import may_slash
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import hash_bytes, unhex
from prime_common.protocol.work import Receipt

_DOMAIN = b"prime-swarm spot check 1"


class SpotCheck(Document):
    """Leave to accept a group on a sample, if its task rewards are all equal."""

    completions: Annotated[int, Field(ge=1, le=256)]
    any_rewards: bool = False  # and also if they are not

    def covers(self, task_rewards: Sequence[float]) -> bool:
        return self.any_rewards or not has_signal(task_rewards)


def draw_completions(receipt: Receipt, lengths: Sequence[int], count: int) -> tuple[int, ...]:
    """Places in the group, ascending. Each draw takes the completion that holds a random one of the tokens left.

    So junk that earns a share of a group's pay is drawn with at least that chance. A short completion earns little,
    but its reward counts in full. So one more draw may add one, which makes up its chance to about an even share.
    The worker cannot foresee any of it, because the orchestrator signs the receipt only once the submission is final.
    """

    def draw(turn: bytes, weights: Sequence[int], total: int) -> int:
        point = int(hash_bytes(_DOMAIN + unhex(receipt.signature) + turn), 16) % total
        return bisect_right(list(accumulate(weights)), point)

    left, size, tokens = list(lengths), len(lengths), sum(lengths)
    for turn in range(min(count, size)):
        left[draw(bytes([turn]), left, sum(left))] = 0
    short = draw(b"short", [max(tokens - size * length, 0) for length in lengths], size * tokens)
    return tuple(place for place in range(size) if not left[place] or place == short)


def why_no_spot_checks(rules: Rules, min_stake: int) -> str | None:
    """A sample deters junk only if being caught costs more than a whole group of it could earn."""
    if rules.limits is None:
        return "the run's rules have a fixed calibration"
    if not may_slash(rules):
        return "the run does not slash"
    if rules.model.experts:
        return "the model is a mixture of experts, and forged routes are never slashed"
    if min_stake * rules.slash_bps // 10_000 <= rules.group_size * rules.max_tokens * rules.price_per_token:
        return "a slash of the pool's least stake costs no more than a full group pays"
    return None
