import io
import struct
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.payload import decode_payload, encode_payload, max_payload_bytes
from prime_common.protocol.reasons import InvalidSubmission, Reason
from prime_common.protocol.rules import ModelFacts
from prime_common.toploc import ProofError, check_proof

VOCABULARY = 1000
STOP = 2
MODEL = ModelFacts(
    name="", hash="0x" + "00" * 32, parameters=1, vocabulary_size=VOCABULARY, hidden_size=5120, stop_tokens=()
)
PROOF = struct.pack(">129H", 65_497, *range(128))
SAMPLING = Sampling(
    prompt_tokens=(5,), group_size=2, temperature=1, max_tokens=40, stop_tokens=(STOP,), seed="0x" + "00" * 32
)


def completion(*tokens, proofs=None):
    return Completion(tokens=tokens, proofs=(PROOF,) * -(-len(tokens) // 32) if proofs is None else proofs)


GOOD = (completion(7, 8, STOP), completion(*range(10, 50)))
PAYLOAD = encode_payload(GOOD)


def rewrite(table=None, version="1", **options):
    """The good payload, or another table, as pyarrow writes it with other options."""
    table = pyarrow.parquet.read_table(io.BytesIO(PAYLOAD)) if table is None else table
    plain = {"compression": "none", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    sink = io.BytesIO()
    options.setdefault("data_page_version", "1.0")
    rows = options.pop("row_group_size", None)
    with pyarrow.parquet.ParquetWriter(sink, table.schema, **plain | options) as writer:
        writer.write_table(table, row_group_size=rows)
        writer.add_key_value_metadata({"prime_swarm.payload_format": version})
    return sink.getvalue()


def with_column(name, values, nullable=False):
    table = pyarrow.parquet.read_table(io.BytesIO(PAYLOAD))
    column = pyarrow.array(values)
    return table.set_column(table.column_names.index(name), pyarrow.field(name, column.type, nullable), column)


def with_footer(footer):
    return b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1"


def refusal(data):
    with pytest.raises(InvalidSubmission) as caught:
        decode_payload(data, SAMPLING, MODEL)
    return caught.value.reason


def test_a_group_survives_the_round_trip_and_any_parquet_reader_opens_it():
    assert decode_payload(PAYLOAD, SAMPLING, MODEL) == GOOD
    row = pyarrow.parquet.read_table(io.BytesIO(PAYLOAD)).to_pylist()[0]
    assert row == {"tokens": struct.pack("<3I", 7, 8, STOP), "proofs": PROOF, "tool_spans": b""}


def test_a_page_for_each_row_is_read():
    assert decode_payload(rewrite(data_page_size=1, write_batch_size=1), SAMPLING, MODEL) == GOOD


@pytest.mark.parametrize(("group_size", "max_tokens"), [(1, 1), (256, 1), (64, 10_000)])
def test_the_longest_valid_payload_fits_the_limit(group_size, max_tokens):
    sampling = SAMPLING.model_copy(update={"group_size": group_size, "max_tokens": max_tokens})
    group = (completion(*[9] * max_tokens),) * group_size
    data = encode_payload(group)
    assert len(data) <= max_payload_bytes(sampling)
    assert decode_payload(data, sampling, MODEL) == group


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (completion(), Reason.COMPLETION_LENGTH),
        (completion(*[9] * 41), Reason.COMPLETION_LENGTH),
        (completion(VOCABULARY, STOP), Reason.TOKEN_RANGE),
        (completion(7, 8), Reason.END_OF_SEQUENCE),
        (completion(7, STOP, 8, STOP), Reason.END_OF_SEQUENCE),
        (completion(STOP, proofs=()), Reason.PROOF_COUNT),
        (completion(STOP, proofs=(PROOF, PROOF)), Reason.PROOF_COUNT),
        (completion(STOP, proofs=(PROOF[:-2],)), Reason.PROOF_LENGTH),
        (completion(STOP, proofs=(b"\0\0" + PROOF[2:],)), Reason.PROOF_MODULUS),
        (completion(STOP, proofs=(b"\xff\xff" + PROOF[2:],)), Reason.PROOF_MODULUS),
        (completion(STOP, proofs=(PROOF[:-2] + b"\xff\xff",)), Reason.PROOF_MODULUS),
    ],
)
def test_each_malformed_completion_has_its_reason(bad, reason):
    assert refusal(encode_payload([GOOD[0], bad])) == reason


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", Reason.BAD_PARQUET),
        (lambda: bytes(max_payload_bytes(SAMPLING) + 1), Reason.PAYLOAD_TOO_LARGE),
        (lambda: encode_payload(GOOD[:1]), Reason.GROUP_SIZE),
        (lambda: rewrite(version="2"), Reason.UNKNOWN_FORMAT),
        (lambda: rewrite(with_column("tokens", [1, 2])), Reason.BAD_SCHEMA),
        (lambda: rewrite(with_column("tokens", [b"", None], nullable=True)), Reason.BAD_SCHEMA),
        (lambda: rewrite(with_column("tokens", [b"\2\0\0\0\0"] * 2)), Reason.COMPLETION_LENGTH),
        (lambda: rewrite(with_column("tool_spans", [bytes(8)] * 2)), Reason.TOOL_SPANS),
        (lambda: rewrite(use_dictionary=True), Reason.BAD_PARQUET),
        (lambda: rewrite(column_encoding="DELTA_LENGTH_BYTE_ARRAY"), Reason.BAD_PARQUET),
        (lambda: rewrite(data_page_version="2.0"), Reason.BAD_PARQUET),
        (lambda: rewrite(row_group_size=1), Reason.BAD_PARQUET),
    ],
)
def test_each_malformed_file_has_its_reason(make, reason):
    assert refusal(make()) == reason


@pytest.mark.parametrize(
    "make",
    [
        lambda: rewrite(with_column("tokens", [bytes(20_000_000)] * 2), compression="zstd"),
        lambda: with_footer(b"\x19\xfc\xff\xff\xff\xff\x07" + bytes(3000)),  # a list of 2**31 structs
        lambda: with_footer(b"\x18\xff\xff\xff\xff\x07"),  # a string of 2 GiB
        lambda: with_footer(b"\x1c" * 4000),  # structs in structs
        lambda: with_footer(b"\x15" + b"\xff" * 4000),  # an endless number
    ],
)
def test_a_bomb_is_refused_in_little_memory(make):
    bomb = make()
    assert len(bomb) <= max_payload_bytes(SAMPLING)
    tracemalloc.start()
    try:
        assert refusal(bomb) == Reason.BAD_PARQUET
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def assert_refused_or_well_formed(data):
    try:
        group = decode_payload(data, SAMPLING, MODEL)
    except InvalidSubmission as error:
        assert len(error.detail) < 200
    else:
        assert decode_payload(encode_payload(group), SAMPLING, MODEL) == group


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(PAYLOAD)), st.integers(0, 3), st.binary(max_size=6)), min_size=1))
def test_no_splice_raises_anything_but_a_named_reason(splices):
    data = bytearray(PAYLOAD)
    for offset, removed, inserted in splices:
        data[offset : offset + removed] = inserted
    assert_refused_or_well_formed(bytes(data))


def test_no_changed_footer_byte_raises_anything_but_a_named_reason():
    footer_bytes = int.from_bytes(PAYLOAD[-8:-4], "little") + 8
    for offset in range(len(PAYLOAD) - footer_bytes, len(PAYLOAD)):
        for mask in (0x01, 0x04, 0x10, 0x80):
            assert_refused_or_well_formed(PAYLOAD[:offset] + bytes([PAYLOAD[offset] ^ mask]) + PAYLOAD[offset + 1 :])


@pytest.mark.parametrize("modulus", [2**15, 2**15 + 1, 40_000, 65_496, 65_497, 65_498])
@pytest.mark.parametrize("last_chunk", [1, 12, 13, 32])
def test_intake_and_the_replay_call_the_same_proofs_malformed(modulus, last_chunk):
    proof = struct.pack(">H", modulus) + bytes(256)
    sampling = SAMPLING.model_copy(update={"group_size": 1, "max_tokens": 32 + last_chunk})
    data = encode_payload([completion(*[9] * sampling.max_tokens, proofs=(PROOF, proof))])
    try:
        check_proof(proof, 128, last_chunk * MODEL.hidden_size)
    except ProofError:
        with pytest.raises(InvalidSubmission, match="proof-modulus"):
            decode_payload(data, sampling, MODEL)
    else:
        assert decode_payload(data, sampling, MODEL)[0].proofs[1] == proof
