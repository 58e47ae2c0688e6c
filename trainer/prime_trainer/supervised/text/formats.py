"""What kind of file holds the text. A name that says nothing, such as `.txt`, leaves it to the content."""

import re
from pathlib import PurePath

from prime_common.errors import PrimeError
from prime_trainer.supervised.text.settings import TextFormat

_SUFFIXES: dict[TextFormat, tuple[str, ...]] = {
    "json": (".json", ".jsonl", ".ndjson"),
    "parquet": (".parquet",),
    "fasta": (".fasta", ".fa", ".fas", ".fna", ".faa", ".ffn"),
    "fastq": (".fastq", ".fq"),
}
_STARTS: dict[TextFormat, re.Pattern[str]] = {
    "json": re.compile(r'(?:\[\s*)?\{\s*"[^"\n]*"\s*:'),
    "fasta": re.compile(r"(?:;.*\n)*>.*\n\s*(?:[A-Z*-]{10,}|[ACGTUNacgtun]+)[ \t]*$", re.MULTILINE),
    "fastq": re.compile(r"@.*\n\s*[A-Za-z.\s]+(?:\n\+|\Z)"),
}


def choose_format(name: str, start: str) -> TextFormat:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        raise PrimeError(
            f'{name} is a table. Save it as JSON Lines or Parquet, or set format = "lines" to read it all.'
        )
    if suffix in (".sam", ".vcf", ".gb", ".gbk", ".embl"):
        raise PrimeError(f"{name} has more than sequences in it. Convert it to FASTA or FASTQ.")
    start = re.sub(r"\r\n?", "\n", start).lstrip("\ufeff \t\n")
    by_name = (kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes)
    return next(by_name, None) or next((kind for kind, pattern in _STARTS.items() if pattern.match(start)), "text")
