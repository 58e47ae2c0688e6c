"""Published results that show a worker, before it signs anything, whether its engine computes the policy."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from prime_common.policy.errors import ReferenceMismatch
from prime_common.policy.noise import completion_key, gumbel_at, row_keys
from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK, Completion, Reference, Sampling, TopLogits
from prime_common.toploc import ProofError, verify_proofs_bytes

if TYPE_CHECKING:
    from prime_common.policy.loading.model import Policy

# One token's state is noisier than a chunk's, so the mantissa limits are twice TOPLOC's published ones.
_MAX_EXPONENT_MISMATCHES = 38
_MAX_MANTISSA_ERROR_MEAN = 20
_MAX_MANTISSA_ERROR_MEDIAN = 16

_PLACES = 4
_TOP_TOKENS = 16
_DRAWS = 64  # at each place. They share one prefill.
MAX_MEAN_GAP = 0.02
_GROSS_MEAN_GAP = 0.5  # rounding alone does not come near this
# Rounding may flip a router's near tie, which moves that token's state as far as a fault would. But a fault moves every
# token's. So a mixture's reference has more states, and an engine is judged where it does best.
_EARLIER_STATES = 7

Generate = Callable[[Sequence[Sampling]], Sequence[Sequence[Completion]]]


@torch.inference_mode()
def make_reference(policy: "Policy", prompt_tokens: Sequence[int]) -> Reference:
    """Use an ordinary prompt: on a single token or a run of special ones, bf16's own error is several times larger."""
    from prime_common.policy.prefill import completion_states  # a checking engine may not need transformers

    start, rest = split_prompt(prompt_tokens)
    (states,) = completion_states(policy, start, [rest])
    return encode_reference(prompt_tokens, states, policy.logits(states.float()), policy.mixture is not None)


def split_prompt(prompt_tokens: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A prompt and a completion whose rows are the places that a reference may use: those of the second half."""
    half = (len(prompt_tokens) + 1) // 2
    return tuple(prompt_tokens[:half]), (*prompt_tokens[half:], 0)


def encode_reference(prompt_tokens: Sequence[int], states: Tensor, logits: Tensor, mixture: bool = False) -> Reference:
    """Both have a row for each place of `split_prompt`. An error shows best where the choice is most open."""
    bits = states[-1 - _EARLIER_STATES :].to(torch.bfloat16).view(torch.int16).cpu().numpy()
    *earlier, last = (row.astype("<i2").tobytes() for row in bits)
    top = logits.topk(min(_TOP_TOKENS, logits.shape[1]))
    shares = logits.softmax(dim=1).gather(1, top.indices)
    rows = (shares * (1 - shares)).sum(dim=1).topk(min(_PLACES, len(logits))).indices.tolist()
    places = tuple(
        TopLogits(
            prompt_length=len(prompt_tokens) - len(logits) + 1 + row,
            tokens=top.indices[row].tolist(),
            below_best=tuple(round(each, 2) for each in (top.values[row, 0] - top.values[row]).tolist()),
        )
        for row in sorted(rows)
    )
    return Reference(
        prompt_tokens=tuple(prompt_tokens),
        hidden_state=last,
        logits=places,
        earlier_states=tuple(earlier) if mixture else None,
    )


def is_reference_check(sampling: Sampling) -> bool:
    """An assignment has the model's stop tokens."""
    return sampling.max_tokens == 1 and not sampling.stop_tokens


def check_reference(reference: Reference, generate: Generate) -> None:
    """Checks the engine's hidden state, and its tokens if the reference has logits. Raises ReferenceMismatch."""
    prompt, states = reference.prompt_tokens, (*(reference.earlier_states or ()), reference.hidden_state)
    if len(states) > len(prompt) or any(not state or len(state) % 2 for state in states):
        raise ReferenceMismatch("The pool's reference holds no bf16 hidden state. Tell the pool's operator.")
    # In one call and shortest first, so that an engine computes the prompt once.
    lengths = range(len(prompt) + 1 - len(states), len(prompt) + 1)
    groups = generate([*_draws(reference), *(_one_token(prompt[:length], 1, 1, 0) for length in lengths)])
    faults = [_compare_state(state, group[0]) for state, group in zip(states, groups[-len(states) :], strict=True)]
    if all(faults):
        raise ReferenceMismatch(faults[-1])
    if reference.logits is None or (gap := _mean_gap(reference, groups[: -len(states)])) <= MAX_MEAN_GAP:
        return
    cause = (
        "Its LM head or its sampling noise is wrong. Try another --engine, or tell the pool's operator."
        if gap > _GROSS_MEAN_GAP
        else "Its logits are too coarse for these weights. Set precision to float32, or tell the pool's operator."
    )
    raise ReferenceMismatch(
        f"This engine reproduces the hidden state of the pool's reference, but not its tokens (mean gap {gap:.3f}, "
        f"limit {MAX_MEAN_GAP}), so its work could be refused. {cause}"
    )


def measure_mean_gap(reference: Reference, generate: Generate) -> float:
    """How far the engine's draws score below the best token, by the published logits and this release's own noise."""
    return _mean_gap(reference, generate(_draws(reference)))


def _draws(reference: Reference) -> list[Sampling]:
    samplings = []
    for place in reference.logits or ():
        if place.prompt_length > len(reference.prompt_tokens):
            raise ReferenceMismatch(
                "The pool's reference has logits past the end of its prompt. Tell the pool's operator."
            )
        # Where one token dominates, a higher temperature gives the next three a chance.
        temperature = max(1.0, torch.tensor(place.below_best[:4]).max().item() / 3)
        prompt_tokens = reference.prompt_tokens[: place.prompt_length]
        samplings.append(_one_token(prompt_tokens, _DRAWS, temperature, place.prompt_length))
    return samplings


def _mean_gap(reference: Reference, groups: Sequence[Sequence[Completion]]) -> float:
    places = zip(reference.logits or (), _draws(reference), groups, strict=True)
    gaps = torch.stack([_gaps(*place) for place in places])
    return (gaps.mean() if reference.earlier_states is None else gaps.mean(dim=1).min()).item()


def _gaps(place: TopLogits, sampling: Sampling, group: Sequence[Completion]) -> Tensor:
    below_best, listed = torch.tensor(place.below_best), torch.tensor(place.tokens)
    drawn = torch.tensor([completion.tokens[0] for completion in group])
    # A token that is not listed is given the highest logit that it could have.
    logits = (-below_best.max()).repeat(int(max(drawn.max(), listed.max())) + 1)
    logits[listed] = -below_best
    keys = row_keys(torch.tensor([completion_key(sampling.seed, index) for index in range(_DRAWS)]), 0)
    tokens = torch.cat([drawn[:, None], listed.expand(_DRAWS, -1)], dim=1)
    scores = gumbel_at(keys, tokens).add_(logits[tokens] / sampling.temperature)
    return (scores[:, 1:].amax(dim=1) - scores[:, 0]).clamp(min=0)


def _one_token(prompt_tokens: tuple[int, ...], draws: int, temperature: float, seed: int) -> Sampling:
    return Sampling(
        prompt_tokens=prompt_tokens,
        group_size=draws,
        temperature=temperature,
        max_tokens=1,
        stop_tokens=(),
        seed=f"0x{seed:064x}",
    )


def _compare_state(published: bytes, completion: Completion) -> str | None:
    """The fault, if the proof of the completion's one token is not that of the published state."""
    state = torch.from_numpy(np.frombuffer(published, "<i2").astype(np.int16)).view(torch.bfloat16)
    try:
        (result,) = verify_proofs_bytes([state], completion.proofs, PROOF_CHUNK_TOKENS, PROOF_TOPK, skip_prefill=True)
    except ProofError as error:
        return f"This engine's proof does not fit the pool's reference: {error}"
    if (
        result.exp_mismatches > _MAX_EXPONENT_MISMATCHES
        or result.mant_err_mean > _MAX_MANTISSA_ERROR_MEAN
        or result.mant_err_median > _MAX_MANTISSA_ERROR_MEDIAN
    ):
        return (
            f"This engine does not reproduce the pool's reference ({result.exp_mismatches} of {PROOF_TOPK} exponents "
            f"differ, mean mantissa error {result.mant_err_mean:.1f}), so its work would be refused. "
            "Check the GPU and its driver, or try another --engine."
        )
    return None
