"""Coverage-guided fuzzing of the trainer's reader of batch pages. Needs `pip install atheris`.

python -m tests.bench.fuzz_pages -max_total_time=60 -seed=1 -timeout=5
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from prime_common.errors import PrimeError
from prime_common.p2p.frames import unpack_reply
from prime_trainer.learning.shares import read_samples
from prime_trainer.supply.pool import read_pages
from tests.support.batches import make_groups
from tests.support.pages import packed, read_frames, routed, write_frames


def read(data):
    with suppress(PrimeError):
        read_frames(data.split(b"\0"))


if __name__ == "__main__":
    for function in (unpack_reply, read_pages, read_samples):
        atheris.instrument_func(function)
    whole, first, second = make_groups(3)
    groups = (whole, routed(packed(first, sample=(0, 2)), 2, 2), packed(second, mask=b"\1" * sum(second.lengths)))
    with tempfile.TemporaryDirectory() as corpus:
        for size in (1, 3):
            (Path(corpus) / str(size)).write_bytes(b"\0".join(write_frames(groups, size)))
        atheris.Setup([*sys.argv, corpus], read)
        atheris.Fuzz()
