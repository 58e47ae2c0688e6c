"""Coverage-guided fuzzing of the payload reader. Needs `pip install atheris`.

python -m tests.bench.fuzz_payload -max_total_time=60 -seed=1 -rss_limit_mb=512 -timeout=1
"""

import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["prime_common.protocol.parquet", "prime_common.protocol.payload"]):
    from prime_common.protocol.group import Completion, Sampling
    from prime_common.protocol.payload import decode_payload, encode_payload, max_payload_bytes
    from prime_common.protocol.reasons import InvalidSubmission
    from prime_common.protocol.rules import ModelFacts

MODEL = ModelFacts(name="", hash="0x" + "00" * 32, parameters=1, vocabulary_size=1000, hidden_size=5120, stop_tokens=())
SAMPLING = Sampling(
    prompt_tokens=(5,), group_size=2, temperature=1, max_tokens=4, stop_tokens=(2,), seed="0x" + "00" * 32
)


def decode(data):
    with suppress(InvalidSubmission):
        group = decode_payload(data, SAMPLING, MODEL)
        assert len(group) == 2 and all(max(each.tokens) < 1000 and len(each.proofs) == 1 for each in group)


if __name__ == "__main__":
    proofs = (struct.pack(">129H", 65_497, *range(128)),)
    with tempfile.TemporaryDirectory() as corpus:
        valid = [Completion(tokens=tokens, proofs=proofs) for tokens in ((7, 2), (7, 8, 9, 10))]
        (Path(corpus) / "valid").write_bytes(encode_payload(valid))
        atheris.Setup([*sys.argv, f"-max_len={max_payload_bytes(SAMPLING) + 1}", corpus], decode)
        atheris.Fuzz()
