"""Spot checks: which of a group's completions are replayed in place of all, and when a pool can afford that."""

from collections.abc import Sequence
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

    So junk that earns a share of a group's pay is drawn with at least that chance. The worker cannot foresee the
    draw, because the orchestrator signs the receipt only once the submission is final.
    """
    left, drawn = dict(enumerate(lengths)), []
    for turn in range(min(count, len(lengths))):
        token = int(hash_bytes(_DOMAIN + unhex(receipt.signature) + bytes([turn])), 16) % sum(left.values())
        for place, length in left.items():
            if (token := token - length) < 0:
                drawn.append(place)
                break
        del left[drawn[-1]]
    return tuple(sorted(drawn))


def why_no_spot_checks(rules: Rules, min_stake: int) -> str | None:
    """A sample deters junk only if being caught costs more than a whole group of it could earn."""
    if rules.limits is None:
        return "the run's rules have a fixed calibration"
    if not may_slash(rules):
        return "the run does not slash"
    if min_stake * rules.slash_bps // 10_000 <= rules.group_size * rules.max_tokens * rules.price_per_token:
        return "a slash of the pool's least stake costs no more than a full group pays"
    return None
