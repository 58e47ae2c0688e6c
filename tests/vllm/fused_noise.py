"""Runs in vLLM's own environment, which has Triton: the fused noise, as far as it can be tried without a GPU."""

import hashlib
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from prime_common.policy import noise, noise_kernel
from tests.support.noise import DIGEST, keys


def interpret():
    own = keys([*range(8)] * 4, [position for position in (0, 1, 31, 40_000) for _ in range(8)])
    fused = noise.add_fused_noise(torch.full((32, 151_936), -0.0), own)  # adding to it keeps even a zero's sign
    assert hashlib.sha256(fused.numpy().astype("<f4").tobytes()).hexdigest() == DIGEST
    assert noise.fuses_exactly(96, torch.device("cpu"))
    padded = torch.randn(32, 2100)
    expected = torch.cat([padded[:, :2051] + noise.gumbel(own, 2051), padded[:, 2051:]], dim=1)
    noise.add_fused_noise(padded[:, :2051], own)
    assert torch.equal(padded, expected)


def compile_for_gpus():
    """Exactness rests on two float operations: a conversion that rounds to the nearest, and a plain addition."""
    constants = {
        "vocabulary_size": 151_936,
        "mixer": noise._FINAL_MIXER,
        "cell_shift": noise._CELL_SHIFT,
        "block": 2048,
    }
    types = {"scores": "*fp32", "row_stride": "i32", "keys": "*i64", "token_keys": "*i32", "table": "*fp32"}
    source = triton.compiler.ASTSource(
        noise_kernel._add_noise, types | dict.fromkeys(constants, "constexpr"), constants
    )
    for capability in (80, 90):
        assembly = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"]
        floats = {word for line in assembly.splitlines() for word in line.split()[:1] if ".f32" in word}
        assert floats <= {"cvt.rn.f32.s32", "cvt.rn.f32.u32", "add.f32", "add.rn.f32"} and len(floats) == 2, floats


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
