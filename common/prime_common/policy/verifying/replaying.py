"""One prefill over a group, or over all its turns: how far the tokens and proofs are from what this policy computes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from prime_common.policy.hardware.devices import reporting_memory
from prime_common.policy.hardware.sizes import LOGIT_VALUES
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import RouteLog
from prime_common.policy.noise import add_noise, completion_key, row_keys
from prime_common.policy.packing import Tokens
from prime_common.policy.prefill import sampled_states
from prime_common.policy.verifying.route_gaps import RouterScores, measure_route_gaps
from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK, Completion, Sampling
from prime_common.protocol.limits import RouteGaps
from prime_common.toploc.activations import chunk_tops
from prime_common.toploc.proofs import ProofError, ProofResult, Top, check_proof, compare_proofs, encode_proofs

_CPU_SCORE_VALUES = 2**18  # scored together, while they are in cache
MEMORY_FIX = "Free some memory, or spread the model over more GPUs."

T = TypeVar("T")
# A sampling, and those of its completions that are replayed, by their place in the group.
TurnWork = tuple[Sampling, Mapping[int, Completion]]


class Span(NamedTuple):
    """One completion of one turn."""

    sampling: Sampling
    place: int
    completion: Completion


@dataclass(frozen=True, slots=True)
class CompletionReplay:
    """One completion's replay."""

    gaps: tuple[float, ...]  # per token: the best noisy score minus this token's, so 0 where the replay agrees
    logprobs: tuple[float, ...]  # per token, of softmax(logits / T)
    proofs: tuple[ProofResult, ...]


@dataclass(frozen=True, slots=True)
class GroupReplay:
    sampling: Sampling
    completions: Mapping[int, Completion]  # those that were replayed, by their place in the group
    replays: list[CompletionReplay]
    states: list[Tensor]  # if they were kept: each completion's final hidden states, in the host's memory
    route_gaps: RouteGaps | None = None  # these two are of a mixture
    router_scores: RouterScores | None = None

    def part(self, places: Sequence[int]) -> "GroupReplay":
        """Takes places in `replays`. It leaves out the figures of routes."""
        completions = list(self.completions.items())
        replays, states = [self.replays[place] for place in places], [self.states[place] for place in places]
        return GroupReplay(self.sampling, dict(completions[place] for place in places), replays, states)


def replay(policy: Policy, sampling: Sampling, completions: Sequence[Completion]) -> list[CompletionReplay]:
    return replay_group(policy, sampling, dict(enumerate(completions))).replays


def replay_group(
    policy: Policy, sampling: Sampling, completions: Mapping[int, Completion], keep_states: bool = False
) -> GroupReplay:
    """Completion i is judged against the noise of the group's completion i. Raises ProofError for a malformed proof."""
    return replay_turns(policy, [(sampling, completions)], keep_states)[0]


@torch.inference_mode()
def replay_turns(policy: Policy, turns: Sequence[TurnWork], keep_states: bool = False) -> list[GroupReplay]:
    """What `replay_group` gives for each. Tokens that they share are computed once."""
    spans = list_spans(turns)
    for span in spans:
        check_proofs(span.completion, policy.hidden_size)
    tops: dict[int, list[Top]] = {}
    figures: dict[int, Tensor] = {}
    kept: dict[int, Tensor] = {}
    log = RouteLog(attrgetter("scores")) if span_routes(spans) else None
    with reporting_memory("replaying a group", MEMORY_FIX):
        for states in span_states(policy, spans, log):
            tops |= {index: proof_tops([rows]) for index, rows in states.items()}
            kept |= {index: rows.cpu() for index, rows in states.items() if keep_states}
            targets = torch.tensor([token for index in states for token in spans[index].completion.tokens])
            columns = torch.cat([*states.values()]), targets, *noise_columns([spans[index] for index in states])
            table = torch.cat([_score(policy, *chunk).cpu() for chunk in logit_chunks(policy, *columns)])
            figures.update(zip(states, table.split([len(rows) for rows in states.values()]), strict=True))
    ordered, proofs = range(len(spans)), [span.completion.proofs for span in spans]
    results = compare_proofs([top for index in ordered for top in tops[index]], [*chain(*proofs)])
    replays = (
        CompletionReplay(tuple(figures[index][:, 0].tolist()), tuple(figures[index][:, 1].tolist()), own)
        for index, own in enumerate(cut(results, map(len, proofs)))
    )
    sizes = [len(completions) for _, completions in turns]
    parts = zip(turns, cut(replays, sizes), cut((kept[index] for index in sorted(kept)), sizes), strict=True)
    groups = [GroupReplay(*turn, [*own], [*rows]) for turn, own, rows in parts]
    if log and policy.mixture:
        for number, places in enumerate(cut(ordered, sizes)):
            scores = RouterScores.of(policy.mixture, log, places)
            gaps = measure_route_gaps(scores, span_routes([spans[place] for place in places]))
            groups[number] = replace(groups[number], route_gaps=gaps, router_scores=scores if keep_states else None)
    return groups


@torch.inference_mode()
def prove(
    policy: Policy, prompt_tokens: Tokens, completions: Sequence[Tokens], prefixes: Sequence[Tokens] | None = None
) -> list[Completion]:
    """The proofs and routes that this policy gives for these tokens, whoever sampled them."""
    contexts = [(*prompt_tokens, *prefix) for prefix in prefixes or [()] * len(completions)]
    log = RouteLog() if policy.mixture else None
    with reporting_memory("proving a group", MEMORY_FIX):
        found = sampled_states(policy, [*zip(contexts, completions, strict=True)], log=log)
        by_place = {place: proof_tops([rows]) for states in found for place, rows in states.items()}
    tops = [by_place[place] for place in range(len(completions))]
    proofs = cut(encode_proofs([*chain(*tops)], PROOF_TOPK), map(len, tops))
    return [
        Completion(tokens=tuple(tokens), proofs=own, routes=log.of(place).numpy().tobytes() if log else None)
        for place, (tokens, own) in enumerate(zip(completions, proofs, strict=True))
    ]


def list_spans(turns: Iterable[TurnWork]) -> list[Span]:
    return [Span(sampling, *item) for sampling, completions in turns for item in completions.items()]


def span_routes(spans: Sequence[Span]) -> list[bytes]:
    return [span.completion.routes for span in spans if span.completion.routes]


def span_states(policy: Policy, spans: Sequence[Span], log: RouteLog | None = None) -> Iterator[dict[int, Tensor]]:
    """A mixture uses the worker's experts, since a flip of a near tie moves the output far more than rounding."""
    inputs = [(span.sampling.context(span.place), span.completion.tokens) for span in spans]
    return sampled_states(policy, inputs, span_routes(spans) or None, log)


def _score(policy: Policy, hidden: Tensor, targets: Tensor, *noise: Tensor) -> Tensor:
    """[tokens, 2]: the gap and the log-probability."""
    gaps, logprobs = [], []
    for scores, chosen, keys, temperatures in score_tiles(policy.logits(hidden), targets[:, None], *noise):
        logprobs.append(scores.div_(temperatures).log_softmax(dim=1).gather(1, chosen))
        add_noise(scores, keys)
        gaps.append(scores.amax(dim=1, keepdim=True) - scores.gather(1, chosen))
    return torch.cat([torch.cat(gaps), torch.cat(logprobs)], dim=1)


def logit_chunks(policy: Policy, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors that have a row for each token into pieces whose logits fit, on the policy's device."""
    pieces = -(-len(columns[0]) // max(1, LOGIT_VALUES[policy.device_class] // policy.vocabulary_size))
    return zip(*(column.to(policy.device).tensor_split(pieces) for column in columns), strict=True)


def score_tiles(logits: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts them further, into pieces that stay in a CPU's cache."""
    rows = max(1, _CPU_SCORE_VALUES // logits.shape[1]) if logits.is_cpu else len(logits)
    return zip(*(part.split(rows) for part in (logits, *columns)), strict=True)


def noise_columns(spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
    """Each token's noise key, and its temperature as [tokens, 1], end to end."""
    lengths = [len(span.completion.tokens) for span in spans]
    owners = torch.repeat_interleave(torch.tensor(lengths))
    keys = torch.tensor([completion_key(span.sampling.seed, span.place) for span in spans])
    temperatures = torch.tensor([[span.sampling.temperature] for span in spans], dtype=torch.float32)
    return row_keys(keys[owners], torch.cat([torch.arange(length) for length in lengths])), temperatures[owners]


def proof_tops(states: Iterable[Tensor]) -> list[Top]:
    return [top for rows in states for top in chunk_tops(rows, PROOF_CHUNK_TOKENS, PROOF_TOPK)]


def check_proofs(completion: Completion, hidden_size: int) -> None:
    starts = range(0, len(completion.tokens), PROOF_CHUNK_TOKENS)
    if len(completion.proofs) != len(starts):
        raise ProofError(f"{len(completion.tokens)} tokens need {len(starts)} proofs, not {len(completion.proofs)}.")
    for start, proof in zip(starts, completion.proofs, strict=True):
        check_proof(proof, PROOF_TOPK, min(PROOF_CHUNK_TOKENS, len(completion.tokens) - start) * hidden_size)


def cut(items: Iterable[T], lengths: Iterable[int]) -> Iterator[tuple[T, ...]]:
    remaining = iter(items)
    return (tuple(islice(remaining, length)) for length in lengths)
