"""A pool's charter: what every run of the pool must keep to, and so what an owner consents to by staking."""

from typing import Annotated, Literal, Self

from pydantic import Field

from prime_common.errors import PrimeError
from prime_common.protocol.base import Amount, Count, Hash
from prime_common.protocol.judging import check_rules, figures_at_least, run_ratios
from prime_common.protocol.relative import Ratios, name_platforms
from prime_common.protocol.rules import MAX_GROUP_SIZE, Rules
from prime_common.protocol.signing import HashedDocument
from prime_common.text import printable

_GROWTH = 4
_LEAST_MAX_LAG = 4


class Charter(HashedDocument):
    """Its hash, its least price and its slash share are the pool's terms on chain."""

    format: Literal[1] = 1
    min_price_per_token: Annotated[Amount, Field(gt=0)]
    min_validator_price_per_token: Amount
    slash_bps: Annotated[int, Field(ge=0, le=5_000)]  # a run has this share, or slashes nobody
    slash_platforms: tuple[str, ...]  # a run that slashes permits no other "engine/device class"
    min_ratios: Ratios | None = None  # without them, a run may have fixed limits, and only the protocol's floors hold
    max_parameters: Count
    max_group_size: Count
    max_prompt_tokens: Count  # with an episode's earlier turns
    max_tokens: Count
    max_lag: Count  # a node keeps that many more versions on its disk
    salt: Hash | None = None  # tells apart two pools with the same terms

    @classmethod
    def around(cls, rules: Rules) -> Self:
        """Later runs may be four times as large and pay half as much. They may not judge more strictly."""
        return cls(
            min_price_per_token=(rules.price_per_token + 1) // 2,
            min_validator_price_per_token=rules.wage(1) // 2,
            slash_bps=rules.slash_bps,
            slash_platforms=tuple(sorted({*_platforms(rules), *(rules.limits.platforms if rules.limits else ())})),
            min_ratios=rules.limits.ratios if rules.limits else None,
            max_parameters=_GROWTH * rules.model.parameters,
            max_group_size=min(_GROWTH * rules.group_size, MAX_GROUP_SIZE),
            max_prompt_tokens=_GROWTH * rules.max_context_tokens,
            max_tokens=_GROWTH * rules.max_tokens,
            max_lag=max(rules.max_lag, _LEAST_MAX_LAG),
            salt=rules.hash(),
        )


def charter_faults(rules: Rules, charter: Charter) -> list[str]:
    """Why the pool may not host this run. Empty if it may."""
    context = "longest prompt with an episode's earlier turns" if rules.episodes else "max_prompt_tokens"
    floors = (
        ("price_per_token", rules.price_per_token, charter.min_price_per_token),
        ("validator_price_per_token", rules.wage(1), charter.min_validator_price_per_token),
    )
    ceilings = (
        ("number of parameters", rules.model.parameters, charter.max_parameters),
        ("group_size", rules.group_size, charter.max_group_size),
        (context, rules.max_context_tokens, charter.max_prompt_tokens),
        ("max_tokens", rules.max_tokens, charter.max_tokens),
        ("max_lag", rules.max_lag, charter.max_lag),
    )
    faults = [f"its {name} is {value}, and the least is {least}" for name, value, least in floors if value < least]
    faults += [f"its {name} is {value}, and the most is {most}" for name, value, most in ceilings if value > most]
    if rules.slash_bps not in (0, charter.slash_bps):
        faults.append(f"its slash_bps is {rules.slash_bps}, and the pool's is {charter.slash_bps}")
    elif rules.slash_bps and (others := sorted(_platforms(rules) - set(charter.slash_platforms))):
        faults.append(f"it permits {printable(', '.join(others))[:200]}, which needs slash_bps = 0 in this pool")
    if charter.min_ratios and not (rules.limits and figures_at_least(run_ratios(rules), charter.min_ratios)):
        faults.append("its limits are fixed or stricter than the pool's: name the calibration of the pool's first run")
    return faults


def check_charter(rules: Rules, charter: Charter) -> None:
    """Raises PrimeError for a run that is outside the charter, or below the protocol's own floors."""
    if faults := charter_faults(rules, charter):
        raise PrimeError(f"This run is outside its pool's charter: {'; '.join(faults)}.")
    check_rules(rules)


def _platforms(rules: Rules) -> set[str]:
    return name_platforms(rules.engines, rules.device_classes)
