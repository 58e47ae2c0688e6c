"""One prefill over a finished group: how far its tokens and proofs are from what this policy computes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from prime_common.policy.devices import reporting_memory
from prime_common.policy.model import Policy
from prime_common.policy.noise import add_noise, completion_key, row_keys
from prime_common.policy.prefill import completion_states
from prime_common.policy.sizes import LOGIT_VALUES
from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK, Completion, Sampling
from prime_common.toploc.activations import chunk_tops
from prime_common.toploc.proofs import ProofError, ProofResult, Top, check_proof, compare_proofs, encode_proofs

_CPU_SCORE_VALUES = 2**18  # scored together, while they are in cache
MEMORY_FIX = "Free some memory, or spread the model over more GPUs."

T = TypeVar("T")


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

    def part(self, places: Sequence[int]) -> "GroupReplay":
        """Takes places in `replays`."""
        completions = list(self.completions.items())
        replays, states = [self.replays[place] for place in places], [self.states[place] for place in places]
        return GroupReplay(self.sampling, dict(completions[place] for place in places), replays, states)


def replay(policy: Policy, sampling: Sampling, completions: Sequence[Completion]) -> list[CompletionReplay]:
    return replay_group(policy, sampling, dict(enumerate(completions))).replays


@torch.inference_mode()
def replay_group(
    policy: Policy, sampling: Sampling, completions: Mapping[int, Completion], keep_states: bool = False
) -> GroupReplay:
    """Completion i is judged against the noise of the group's completion i. Raises ProofError for a malformed proof."""
    for completion in completions.values():
        _check_proofs(completion, policy.hidden_size)
    tokens, places = [completion.tokens for completion in completions.values()], iter(completions)
    tops: list[Top] = []
    gaps: list[float] = []
    logprobs: list[float] = []
    kept: list[Tensor] = []
    with reporting_memory("replaying a group", MEMORY_FIX):
        for states in completion_states(policy, sampling.prompt_tokens, tokens):
            indices = list(islice(places, len(states)))
            tops += proof_tops(states)
            kept += [rows.cpu() for rows in states if keep_states]
            keys = token_keys(sampling.seed, {index: len(completions[index].tokens) for index in indices})
            targets = torch.tensor([token for index in indices for token in completions[index].tokens])
            for chunk in logit_chunks(policy, torch.cat(states), keys, targets):
                chunk_gaps, chunk_logprobs = _score(policy, sampling.temperature, *chunk)
                gaps += chunk_gaps.tolist()
                logprobs += chunk_logprobs.tolist()
    results = compare_proofs(tops, [proof for completion in completions.values() for proof in completion.proofs])
    lengths = [len(sequence) for sequence in tokens]
    counts = [len(completion.proofs) for completion in completions.values()]
    replays = map(CompletionReplay, _cut(gaps, lengths), _cut(logprobs, lengths), _cut(results, counts))
    return GroupReplay(sampling, completions, list(replays), kept)


@torch.inference_mode()
def prove(policy: Policy, prompt_tokens: Sequence[int], completions: Sequence[Sequence[int]]) -> list[Completion]:
    """The proofs that this policy gives for these tokens, whoever sampled them."""
    with reporting_memory("proving a group", MEMORY_FIX):
        tops = [top for states in completion_states(policy, prompt_tokens, completions) for top in proof_tops(states)]
    proofs = _cut(encode_proofs(tops, PROOF_TOPK), [-(-len(tokens) // PROOF_CHUNK_TOKENS) for tokens in completions])
    return [Completion(tokens=tuple(tokens), proofs=own) for tokens, own in zip(completions, proofs, strict=True)]


def _score(policy: Policy, temperature: float, hidden: Tensor, keys: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    gaps, logprobs = [], []
    for scores, own_keys, chosen in score_tiles(policy.logits(hidden), keys, targets[:, None]):
        logprobs.append(scores.div_(temperature).log_softmax(dim=1).gather(1, chosen))
        add_noise(scores, own_keys)
        gaps.append(scores.amax(dim=1, keepdim=True) - scores.gather(1, chosen))
    return torch.cat(gaps)[:, 0], torch.cat(logprobs)[:, 0]


def logit_chunks(policy: Policy, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors that have a row for each token into pieces whose logits fit, on the policy's device."""
    pieces = -(-len(columns[0]) // max(1, LOGIT_VALUES[policy.device_class] // policy.vocabulary_size))
    return zip(*(column.to(policy.device).tensor_split(pieces) for column in columns), strict=True)


def score_tiles(logits: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts them further, into pieces that stay in a CPU's cache."""
    rows = max(1, _CPU_SCORE_VALUES // logits.shape[1]) if logits.is_cpu else len(logits)
    return zip(*(part.split(rows) for part in (logits, *columns)), strict=True)


def token_keys(seed: str, lengths: Mapping[int, int]) -> Tensor:
    """The noise keys of completions that have these places in the group and these lengths, end to end."""
    keys = (row_keys(torch.full((n,), completion_key(seed, index)), torch.arange(n)) for index, n in lengths.items())
    return torch.cat(list(keys))


def proof_tops(states: Iterable[Tensor]) -> list[Top]:
    return [top for rows in states for top in chunk_tops(rows, PROOF_CHUNK_TOKENS, PROOF_TOPK)]


def _check_proofs(completion: Completion, hidden_size: int) -> None:
    starts = range(0, len(completion.tokens), PROOF_CHUNK_TOKENS)
    if len(completion.proofs) != len(starts):
        raise ProofError(f"{len(completion.tokens)} tokens need {len(starts)} proofs, not {len(completion.proofs)}.")
    for start, proof in zip(starts, completion.proofs, strict=True):
        check_proof(proof, PROOF_TOPK, min(PROOF_CHUNK_TOKENS, len(completion.tokens) - start) * hidden_size)


def _cut(items: Iterable[T], lengths: Iterable[int]) -> Iterator[tuple[T, ...]]:
    remaining = iter(items)
    return (tuple(islice(remaining, length)) for length in lengths)
