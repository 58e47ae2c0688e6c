"""A group's completions as Parquet, and the structure checks that come before any model runs.

Format 1 has a row per completion and three binary columns: `tokens` (little-endian uint32), `proofs` (end to end) and
`tool_spans` (always empty: a tool's tokens are in the next turn's lease). Format 2 is a mixture's, and adds `routes`.
"""

import struct
from collections.abc import Sequence
from itertools import repeat

from prime_common.errors import PrimeError
from prime_common.protocol.experts import ExpertFacts, pack_routes, unpack_routes
from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK, Completion, Sampling
from prime_common.protocol.parquet import MAX_FOOTER_BYTES, MAX_PAGE_HEADER_BYTES, read_columns, read_footer
from prime_common.protocol.reasons import InvalidSubmission, Reason
from prime_common.protocol.rules import ModelFacts

PROOF_BYTES = 2 + 2 * PROOF_TOPK
_PRIME = 65_497
_MIN_MODULUS = 2**15 + 1
_FORMAT_KEY = b"prime_swarm.payload_format"
_DENSE, _MIXTURE = b"1", b"2"
_COLUMNS = {_DENSE: ("tokens", "proofs", "tool_spans"), _MIXTURE: ("tokens", "proofs", "tool_spans", "routes")}


def pack_logprobs(logprobs: Sequence[float]) -> bytes:
    """A group's log-probabilities, end to end, as they travel beside a verdict and in a batch."""
    return struct.pack(f"<{len(logprobs)}f", *logprobs)


def encode_payload(completions: Sequence[Completion], experts: ExpertFacts | None = None) -> bytes:
    # Only workers write payloads, and pyarrow is slow to import.
    import pyarrow
    import pyarrow.parquet

    if any((completion.routes is None) != (experts is None) for completion in completions):
        raise PrimeError("The engine and the run's rules disagree on whether the model is a mixture of experts.")
    form = _MIXTURE if experts else _DENSE
    schema = pyarrow.schema([pyarrow.field(name, pyarrow.binary(), nullable=False) for name in _COLUMNS[form]])
    columns = [
        [struct.pack(f"<{len(completion.tokens)}I", *completion.tokens) for completion in completions],
        [b"".join(completion.proofs) for completion in completions],
        [b""] * len(completions),
    ]
    if experts:
        columns.append([*pack_routes((completion.routes or b"" for completion in completions), experts)])
    sink = pyarrow.BufferOutputStream()
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    with pyarrow.parquet.ParquetWriter(sink, schema, data_page_version="1.0", **options) as writer:
        writer.write_table(pyarrow.table(columns, schema=schema))
        writer.add_key_value_metadata({_FORMAT_KEY: form})
    return bytes(sink.getvalue())


def max_payload_bytes(sampling: Sampling, experts: ExpertFacts | None = None) -> int:
    """No valid payload for this assignment is longer."""
    values = 4 * sampling.max_tokens + PROOF_BYTES * _proof_count(sampling.max_tokens)
    framing = len(_COLUMNS[_MIXTURE if experts else _DENSE]) * (4 + MAX_PAGE_HEADER_BYTES)
    longest = (sampling.positions(place, sampling.max_tokens) for place in range(sampling.group_size))
    routes = sum(map(experts.row_bytes, longest)) if experts else 0
    return sampling.group_size * (values + framing) + routes + MAX_FOOTER_BYTES + 12


def decode_payload(data: bytes, sampling: Sampling, model: ModelFacts) -> tuple[Completion, ...]:
    """Raises InvalidSubmission, and nothing else, for any bytes that are not a well-formed group for `sampling`."""
    if len(data) > (limit := max_payload_bytes(sampling, model.experts)):
        raise InvalidSubmission(Reason.PAYLOAD_TOO_LARGE, f"the payload has {len(data)} bytes; the limit is {limit}")
    footer, form = read_footer(data), _MIXTURE if model.experts else _DENSE
    if footer.metadata.get(_FORMAT_KEY) != form:
        raise InvalidSubmission(Reason.UNKNOWN_FORMAT, f"{_FORMAT_KEY.decode()} must be {form.decode()}")
    if footer.rows != sampling.group_size:
        raise InvalidSubmission(Reason.GROUP_SIZE, f"{footer.rows} completions, not {sampling.group_size}")
    completions, columns = [], read_columns(data, footer, _COLUMNS[form])
    # A row's routes are read only once its tokens have passed, so the lease bounds their size.
    positions = (sampling.positions(place, len(tokens) // 4) for place, tokens in enumerate(columns[0]))
    routes = unpack_routes(columns[3], positions, model.experts) if model.experts else repeat(None)
    for index, (tokens, proofs, spans) in enumerate(zip(*columns[:3], strict=True)):
        try:
            if spans:
                raise InvalidSubmission(Reason.TOOL_SPANS, "a payload holds only sampled tokens, and no tool spans")
            ids = _decode_tokens(tokens, sampling, model.vocabulary_size)
            own = _decode_proofs(proofs, len(ids), model.hidden_size)
            completions.append(Completion(tokens=ids, proofs=own, routes=next(routes)))
        except InvalidSubmission as error:
            raise InvalidSubmission(error.reason, f"completion {index}: {error.detail}") from None
    return tuple(completions)


def read_packed_tokens(payload: bytes) -> tuple[bytes, ...]:
    """Each completion's tokens as they are stored, from a payload that has passed `decode_payload`."""
    return tuple(_read_stored(payload)[0])


def read_packed_routes(payload: bytes) -> tuple[bytes, ...]:
    """The same for a mixture's routes."""
    return tuple(_read_stored(payload)[3])


def _read_stored(payload: bytes) -> list[list[bytes]]:
    footer = read_footer(payload)
    return read_columns(payload, footer, _COLUMNS[footer.metadata[_FORMAT_KEY]])


def unpack_tokens(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // 4}I", packed)


def _proof_count(tokens: int) -> int:
    return -(-tokens // PROOF_CHUNK_TOKENS)


def _decode_tokens(data: bytes, sampling: Sampling, vocabulary_size: int) -> tuple[int, ...]:
    count, rest = divmod(len(data), 4)
    if rest or not 1 <= count <= sampling.max_tokens:
        raise InvalidSubmission(Reason.COMPLETION_LENGTH, f"it must have 1 to {sampling.max_tokens} whole tokens")
    tokens = unpack_tokens(data)
    if max(tokens) >= vocabulary_size:
        raise InvalidSubmission(Reason.TOKEN_RANGE, f"token {max(tokens)} in a vocabulary of {vocabulary_size}")
    stops = set(sampling.stop_tokens)
    if not stops.isdisjoint(tokens[:-1]):
        raise InvalidSubmission(Reason.END_OF_SEQUENCE, "it goes on after a stop token")
    if count < sampling.max_tokens and tokens[-1] not in stops:
        raise InvalidSubmission(Reason.END_OF_SEQUENCE, "it ends before the token limit without a stop token")
    return tokens


def _decode_proofs(data: bytes, tokens: int, hidden_size: int) -> tuple[bytes, ...]:
    count, rest = divmod(len(data), PROOF_BYTES)
    if rest:
        raise InvalidSubmission(Reason.PROOF_LENGTH, f"each proof must have {PROOF_BYTES} bytes")
    if count != _proof_count(tokens):
        raise InvalidSubmission(Reason.PROOF_COUNT, f"{count} proofs, but {tokens} tokens need {_proof_count(tokens)}")
    for index, words in enumerate(struct.iter_unpack(f">{1 + PROOF_TOPK}H", data)):
        # The replay's own rule. If junk could pass here and fail there, it could choose a reject over fraud.
        values = min(PROOF_CHUNK_TOKENS, tokens - index * PROOF_CHUNK_TOKENS) * hidden_size
        lowest = _PRIME if values <= _PRIME else _MIN_MODULUS
        if not lowest <= words[0] <= _PRIME or max(words[1:]) >= _PRIME:
            detail = f"a modulus must be {lowest} to {_PRIME}, and coefficients below {_PRIME}"
            raise InvalidSubmission(Reason.PROOF_MODULUS, detail)
    return tuple(data[start : start + PROOF_BYTES] for start in range(0, len(data), PROOF_BYTES))
