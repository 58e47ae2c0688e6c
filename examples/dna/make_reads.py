"""Writes reads.fastq.gz: made-up reads from four random genomes, with a sequencer's errors. They are no organism's."""

import gzip
import random
from pathlib import Path

GENOMES, GENOME_BASES = 4, 1500
READS, READ_BASES = 30_000, 100
ERROR_RATE = 0.005

draw = random.Random(0)
genomes = ["".join(draw.choices("ACGT", k=GENOME_BASES)) for _ in range(GENOMES)]
records = []
for number in range(READS):
    start = draw.randrange(GENOME_BASES - READ_BASES + 1)
    true_bases = draw.choice(genomes)[start : start + READ_BASES]
    read = "".join(draw.choice("ACGT") if draw.random() < ERROR_RATE else base for base in true_bases)
    records.append(f"@synthetic.{number}\n{read}\n+\n{'I' * READ_BASES}\n")
path = Path(__file__).with_name("reads.fastq.gz")
path.write_bytes(gzip.compress("".join(records).encode(), mtime=0))
print(f"Wrote {READS:,} synthetic reads to {path}")
