import random

import numpy as np
import pytest
import torch

from prime_common.policy.generation.recorder import ProofRecorder, RecordingError
from prime_common.toploc import build_proofs_bytes
from prime_common.toploc.proofs import encode_proofs

WIDTH = 16


def record(recorder, states, pairs):
    completions, positions = np.array(pairs).T
    recorder.record(completions, positions, states[completions, positions])


@pytest.mark.parametrize("overrun", [0, 1, 2])
def test_pauses_repeats_and_steps_past_the_stop_shift_no_proof(overrun):
    rng, lengths = random.Random(overrun), [1, 30, 31, 32, 33, 63, 64, 97] * 5
    states = torch.randn(len(lengths), 100, WIDTH)
    recorder, done, proofs = ProofRecorder(), [0] * len(lengths), {}
    while running := [index for index, length in enumerate(lengths) if done[index] < length + overrun]:
        step = [(index, done[index]) for index in rng.sample(running[:12], rng.randint(1, min(8, len(running))))]
        if rng.random() < 0.2:  # a step whose tokens the scheduler throws away
            record(recorder, states + 1, step)
        record(recorder, states, step)
        for index, _ in step:
            done[index] += 1
            if done[index] == lengths[index] + overrun:  # a later completion takes its slot
                proofs[index] = encode_proofs(recorder.tops(index, lengths[index]), 128)
                recorder.forget([index])
    expected = [build_proofs_bytes(rows[:length], 32, 128, True) for rows, length in zip(states, lengths, strict=True)]
    assert proofs == dict(enumerate(expected))


@pytest.mark.parametrize(
    ("positions", "length", "value", "message"),
    [([0, 2], 3, 1, "line up"), ([0, 1], 3, 1, "line up"), (range(70), 3, 1, "line up"), ([0], 1, torch.nan, "finite")],
)
def test_no_proof_is_made_from_missing_overwritten_or_broken_states(positions, length, value, message):
    recorder = ProofRecorder()
    for position in positions:
        record(recorder, torch.full((1, 70, WIDTH), float(value)), [(0, position)])
    with pytest.raises(RecordingError, match=message):
        recorder.tops(0, length)
