"""A proof's bytes: a modulus, then the polynomial from `index mod modulus` to bf16 bits, in big-endian 16-bit words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prime_common.errors import PrimeError
from prime_common.toploc.field import PRIME, evaluate, interpolate

# A small modulus would let one guess stand for many indices.
MIN_MODULUS = 2**15 + 1
# One more than any real mantissa error: reported when no exponent matches.
NO_MATCH_ERROR = 128.0
_BATCH_PROOFS = 256  # keeps the field arithmetic in cache

# One chunk's top values, each as `index << 16 | bf16 bits`.
Top = NDArray[np.int64]


class ProofError(PrimeError, ValueError):
    """The proofs or the arguments are malformed."""


@dataclass(frozen=True, slots=True)
class ProofResult:
    """A wrong sign counts as an exponent mismatch. Mantissa errors are over the values that match."""

    exp_mismatches: int
    mant_err_mean: float
    mant_err_median: float


def proof_bytes(topk: int) -> int:
    """Every proof has this length. A chunk with fewer than `topk` values is padded with zero coefficients."""
    return 2 + 2 * topk


def check_proof(proof: bytes, topk: int, values: int) -> None:
    """Refuses what no honest prover could have written for a chunk of `values` activations."""
    if len(proof) != proof_bytes(topk):
        raise ProofError(f"A proof has {len(proof)} bytes, but topk={topk} needs {proof_bytes(topk)}.")
    words = np.frombuffer(proof, ">u2")
    lowest = PRIME if values <= PRIME else MIN_MODULUS
    if not lowest <= words[0] <= PRIME:
        raise ProofError(f"A proof has the modulus {words[0]}, outside {lowest} to {PRIME}.")
    if words[1:].max() >= PRIME:
        raise ProofError(f"A proof has a coefficient that is not below {PRIME}.")


def encode_proofs(tops: Sequence[Top], topk: int) -> list[bytes]:
    words = np.zeros((len(tops), 1 + topk), ">u2")
    for rows, batch in _batches(tops):
        indices = batch >> 16
        moduli = _injective_moduli(indices)
        points = (indices % moduli).astype(np.uint32)
        words[rows, 0] = moduli
        words[rows, 1 : 1 + len(batch)] = interpolate(points, (batch & 0xFFFF).astype(np.uint32)).T
    return [proof.tobytes() for proof in words]


def compare_proofs(tops: Sequence[Top], proofs: Sequence[bytes]) -> list[ProofResult]:
    """Evaluates each proof, which must have passed `check_proof`, at the verifier's own top indices."""
    results: dict[int, ProofResult] = {}
    for rows, batch in _batches(tops):
        claimed, own = _evaluate([proofs[row] for row in rows], batch), batch & 0xFFFF
        matches = claimed >> 7 == own >> 7
        counts = matches.sum(axis=0)
        errors = np.where(matches, np.abs(claimed - own), int(NO_MATCH_ERROR))
        means = np.where(counts > 0, (errors * matches).sum(axis=0) / np.maximum(counts, 1), NO_MATCH_ERROR)
        medians = np.sort(errors, axis=0)[counts // 2, np.arange(len(rows))].astype(float)
        found = map(ProofResult, (len(batch) - counts).tolist(), means.tolist(), medians.tolist())
        results.update(zip(rows, found, strict=True))
    return [results[row] for row in range(len(tops))]


def claimed_values(tops: Sequence[Top], proofs: Sequence[bytes]) -> list[NDArray[np.int64]]:
    """The bf16 bits that each proof gives at the verifier's own top indices."""
    values: dict[int, NDArray[np.int64]] = {}
    for rows, batch in _batches(tops):
        values.update(zip(rows, _evaluate([proofs[row] for row in rows], batch).T, strict=True))
    return [values[row] for row in range(len(tops))]


def _evaluate(proofs: Sequence[bytes], batch: Top) -> NDArray[np.int64]:
    words = np.frombuffer(b"".join(proofs), ">u2").reshape(len(proofs), -1)
    polynomials = np.ascontiguousarray(words.T, np.uint32)
    points = ((batch >> 16) % polynomials[0]).astype(np.uint32)
    return evaluate(polynomials[1:], points).astype(np.int64)


def _batches(tops: Sequence[Top]) -> Iterator[tuple[list[int], Top]]:
    """Chunks with the same number of top values: their places in `tops`, and their values as columns."""
    by_length = defaultdict(list)
    for row, top in enumerate(tops):
        by_length[len(top)].append(row)
    for rows in by_length.values():
        for start in range(0, len(rows), _BATCH_PROOFS):
            batch = rows[start : start + _BATCH_PROOFS]
            yield batch, np.stack([tops[row] for row in batch], axis=1)


def _injective_moduli(indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each column, the largest modulus that keeps its indices distinct."""
    moduli = np.full(indices.shape[1], PRIME)
    pending = np.flatnonzero(indices.max(axis=0) >= PRIME)
    for modulus in range(PRIME, MIN_MODULUS - 1, -1):
        moduli[pending] = modulus
        residues = np.sort(indices[:, pending] % modulus, axis=0)
        pending = pending[(residues[1:] == residues[:-1]).any(axis=0)]
        if not len(pending):
            return moduli
    raise ProofError("No modulus keeps a chunk's top indices distinct. Use a smaller topk.")
