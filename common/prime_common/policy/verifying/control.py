"""Second looks at a replayed group: what bf16's rounding does to its tokens, and what the version before gives."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.hardware.devices import reporting_memory
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import RouteLog
from prime_common.policy.noise import add_noise, best_tokens
from prime_common.policy.verifying.replaying import (
    MEMORY_FIX,
    GroupReplay,
    cut,
    list_spans,
    logit_chunks,
    noise_columns,
    proof_tops,
    score_tiles,
    span_states,
)
from prime_common.policy.verifying.route_gaps import compare_choices, note_choices
from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK
from prime_common.protocol.limits import Staleness
from prime_common.protocol.relative import Rounding
from prime_common.toploc.proofs import Top, claimed_values, compare_proofs, encode_proofs

_RIVALS = 8
_OUTLIER_MEDIANS = 8
_PRIOR_VALUES = 4


def measure_rounding(exact: Policy, group: GroupReplay, attention: str = "eager") -> Rounding:
    """Runs the control. `exact` is the policy that replayed the group, and the control shares its weights."""
    return measure_roundings(exact, [group], attention)[0]


@torch.inference_mode()
def measure_roundings(exact: Policy, turns: Sequence[GroupReplay], attention: str = "eager") -> list[Rounding]:
    """Each turn's control, in one prefill."""
    control, replayed = exact.variant(torch.bfloat16, attention), [rows for turn in turns for rows in turn.states]
    spans = list_spans((turn.sampling, turn.completions) for turn in turns)
    tops: dict[int, list[Top]] = {}
    figures: dict[int, Tensor] = {}
    log = RouteLog(note_choices) if any(turn.router_scores for turn in turns) else None
    with reporting_memory("replaying a group's control", MEMORY_FIX):
        for states in span_states(control, spans, log):
            tops |= {index: proof_tops([rows]) for index, rows in states.items()}
            both, tiles = (torch.cat([replayed[index] for index in states]), torch.cat([*states.values()])), []
            for wide, narrow, *noise in logit_chunks(exact, *both, *noise_columns([spans[index] for index in states])):
                for ours, theirs, keys, temperatures in score_tiles(exact.logits(wide), control.logits(narrow), *noise):
                    tiles.append(_compare_scores(ours.div_(temperatures), theirs.div_(temperatures), keys).cpu())
            figures.update(zip(states, torch.cat(tiles, 1).split([*map(len, states.values())], 1), strict=True))
    return [
        _sum_up(
            turn,
            [top for index in own for top in tops[index]],
            torch.cat([figures[index] for index in own], 1),
            compare_choices(turn.router_scores, map(log.of, own)) if log and turn.router_scores else {},
        )
        for turn, own in zip(turns, cut(range(len(spans)), (len(turn.states) for turn in turns)), strict=True)
    ]


def _sum_up(group: GroupReplay, tops: list[Top], figures: Tensor, routers: dict[str, float]) -> Rounding:
    expected, gaps, errors = table = figures.double()
    if not (table.isfinite().all() and all(map(math.isfinite, routers.values()))):
        raise PrimeError("The control gave NaN or infinity. Check this machine's device and its copy of the weights.")
    results = compare_proofs(proof_tops(group.states), encode_proofs(tops, PROOF_TOPK))
    exponents, mantissas = [each.exp_mismatches for each in results], [each.mant_err_mean for each in results]
    return Rounding(
        exponent_mismatches_mean=sum(exponents) / len(results),
        exponent_mismatches_max=max(exponents),
        mantissa_error_mean=sum(mantissas) / len(results),
        mantissa_error_max=max(mantissas),
        gap_expected=expected.clamp(min=0).sum().item(),
        gap_trimmed_sum=gaps.sort().values[:-2].sum().item(),
        score_error_mean=errors.mean().item(),
        score_error_max=errors.max().item(),
        **routers,
    )


def _compare_scores(exact: Tensor, control: Tensor, keys: Tensor) -> Tensor:
    """[3, tokens]: the expected gap, the gap of the control's own draw, and the error among the likeliest tokens."""
    exact, control = exact.log_softmax(dim=1), control.log_softmax(dim=1)
    errors = control - exact
    expected = control.exp_().mul_(errors).sum(dim=1)
    spread = errors.gather(1, exact.topk(min(_RIVALS, exact.shape[1])).indices).std(dim=1)
    drawn = best_tokens(errors.add_(add_noise(exact, keys)))
    return torch.stack([expected, exact.amax(dim=1) - exact.gather(1, drawn[:, None])[:, 0], spread])


@torch.inference_mode()
def measure_staleness(previous: Policy, group: GroupReplay) -> Staleness | None:
    """Projects the proofs' errors on the step back to `previous`. None if that step changes nothing here."""
    with reporting_memory("replaying the version before", MEMORY_FIX):
        found = span_states(previous, list_spans([(group.sampling, group.completions)]))
        by_place = {place: rows.cpu() for states in found for place, rows in states.items()}
    before = [by_place[place] for place in range(len(by_place))]
    tops, width = proof_tops(group.states), group.states[0].shape[1]
    starts = accumulate((chunk.numel() for rows in group.states for chunk in rows.split(PROOF_CHUNK_TOKENS)), initial=0)
    indices = torch.from_numpy(np.concatenate([(top >> 16) + start for top, start in zip(tops, starts, strict=False)]))
    now, then = (torch.cat(states).flatten()[indices].double() for states in (group.states, before))
    bits = np.concatenate(claimed_values(tops, [proof for each in group.completions.values() for proof in each.proofs]))
    claimed = torch.from_numpy(bits.astype(np.uint16).view(np.int16)).view(torch.bfloat16).double()
    errors, steps = (claimed - now) / now.abs(), (then - now) / now.abs()
    # At an index that only the validator ranks in the top, a proof gives an arbitrary value.
    shared = errors.abs() <= _OUTLIER_MEDIANS * errors.abs().nanmedian() + 2**-7
    errors, steps, rows = errors[shared], steps[shared], indices[shared] // width
    # Both are largest at a few touchy tokens. Weighting each token by its step keeps those from deciding alone.
    power = (rows.bincount(steps**2) + _PRIOR_VALUES * steps.square().mean()) / (rows.bincount() + _PRIOR_VALUES)
    errors, steps = errors / power[rows].sqrt(), steps / power[rows].sqrt()
    slope = errors @ steps / (steps @ steps)
    scatter = (errors - slope * steps).norm() / steps.norm()
    return Staleness(slope=slope.item(), scatter=scatter.item()) if (slope + scatter).isfinite() else None
