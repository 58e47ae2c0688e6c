"""A batch in packed pages, and the trainer's whole reading of them."""

import struct
from types import SimpleNamespace

from prime_common.p2p.frames import pack, unpack_reply
from prime_common.protocol.experts import ExpertFacts, pack_routes
from prime_common.protocol.messages import Batch, ExpertRoutes, TrainingGroup
from prime_common.protocol.payload import unpack_tokens
from prime_trainer.learning.shares import read_samples
from prime_trainer.supply.pool import read_pages

VOCABULARY_SIZE = 24


def packed(group, **changes):
    tokens = tuple(struct.pack(f"<{len(each)}I", *each) for each in group.completions)
    return TrainingGroup.decode(group.model_copy(update={"completions": (), "packed": tokens} | changes).encode())


def made_up_routes(tokens, layers, chosen):
    """At each position but the last, consecutive experts from the token plus the layer."""
    return bytes(token + layer + rank for token in tokens[:-1] for layer in range(layers) for rank in range(chosen))


def routed(group, layers, chosen):
    experts = ExpertFacts(layers=layers, count=64, chosen=chosen)
    routes = [made_up_routes((*group.prompt_tokens, *unpack_tokens(each)), layers, chosen) for each in group.packed]
    return group.model_copy(update={"routes": ExpertRoutes(experts=experts, rows=(*pack_routes(routes, experts),))})


def write_frames(groups, size):
    """A frame for each `size` groups."""
    places = range(0, len(groups), size)
    return [
        pack(Batch(groups=groups[place : place + size], task_reward=0.5, next_offset=following))
        for place, following in zip(places, [*places[1:], None], strict=True)
    ]


def read_frames(frames):
    """Each group's samples, which are fit to train on. None if the frames run out. Raises only PrimeError."""
    left = iter(frames)

    def call_until(request, _stop):
        return None if (frame := next(left, None)) is None else unpack_reply(request, frame)

    if (batch := read_pages(SimpleNamespace(call_until=call_until), 1, None)) is None:
        return None
    assert len({group.submission_hash for group in batch.groups}) == len(batch.groups)
    groups = [read_samples(group, "grpo", VOCABULARY_SIZE) for group in batch.groups]
    for samples in groups:
        assert any(sample.replayed for sample in samples)
        for sample in samples:
            assert sample.prompt and all(0 <= token < VOCABULARY_SIZE for token in (*sample.prompt, *sample.completion))
            assert 0 < sample.trained_tokens <= len(sample.completion) == len(sample.sampler_logprobs)
            assert sample.mask is None or len(sample.mask) == len(sample.completion)
            if sample.routes is not None:
                assert len(sample.routes) % (len(sample.prompt) + len(sample.completion) - 1) == 0
            assert abs(sample.advantage) < len(samples)
    return groups
