"""The files and the Hub datasets that pre-training reads."""

import gzip
import io
import json
import random
import threading

import pyarrow
import pyarrow.parquet
import pytest
from structlog.testing import capture_logs

from prime_common.errors import Cancelled, PrimeError
from prime_common.runtime.retrying import Backoff
from prime_trainer.supervised.text import documents
from prime_trainer.supervised.text.documents import FileDocuments
from prime_trainer.supervised.text.files import find_paths, open_paths
from prime_trainer.supervised.text.settings import TextSource
from tests.support.hub import COMMIT, serve_dataset
from tests.support.text import json_lines, open_run, read_documents, read_steps

TEXTS = [f"Café {number} is open.\nIt costs {number} €." for number in range(12)]
READS = ["".join(random.Random(number).choices("ACGT", k=24)) for number in range(12)]
ROWS = [{"id": 1, "Text": text} for text in TEXTS]
FASTA = "".join(f">read {number}\n{read[:12]}\n{read[12:].lower()}\n" for number, read in enumerate(READS))
# Qualities may look like a name, a separator or bases.
FASTQ = "".join(f"@r{number}\n{read}\n+\n{'@+A'[number % 3]}{'A' * 23}\n" for number, read in enumerate(READS))
WRAPPED_FASTQ = "".join(f"@r\n{read[:12]}\n{read[12:]}\n+r\n{'+' * 12}\n{'@' * 12}\n\n" for read in READS)
KINDS = {
    "rows.jsonl": ("\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS), {}, TEXTS),
    "rows.txt": (json_lines([*TEXTS, None, " "]).decode(), {}, TEXTS),
    "array.json": (json.dumps(ROWS, indent=0), {}, TEXTS),
    "pretty.json": ("\n".join(json.dumps(row, indent=2) for row in ROWS), {}, TEXTS),
    "lines.txt": ("\n".join(TEXTS), {"format": "lines"}, "\n".join(TEXTS).split("\n")),
    "paragraphs.txt": ("\n \n\n".join(TEXTS) + "\n", {"format": "paragraphs"}, [f"{text}\n" for text in TEXTS]),
    "reads.fa": (FASTA, {}, READS),
    "fasta.txt": (FASTA, {}, READS),
    "reads.fastq": (FASTQ, {}, READS),
    "fastq.txt": (WRAPPED_FASTQ, {}, READS),
}
SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()),
}


def read(path, content, passage_characters=1000, **settings):
    path.write_bytes(content)
    found = FileDocuments(open_paths([path]).files[0], TextSource(path=str(path), **settings), passage_characters)
    return [text for block in range(found.blocks) for text in found.read(block)]


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO(), row_group_size=500, compression="none")
    return buffer.getvalue()


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", KINDS)
def test_a_file_gives_the_same_documents_however_it_is_saved_and_cut_into_blocks(tmp_path, monkeypatch, name, saving):
    content, settings, wanted = KINDS[name]
    for block_bytes in (7, 64, 101, 150, 2**20):
        monkeypatch.setattr(documents, "BLOCK_BYTES", block_bytes)
        assert read(tmp_path / name, SAVINGS[saving](content), **settings) == wanted


def test_a_long_text_and_a_genome_are_cut_into_passages_and_lose_nothing(tmp_path):
    text = "\n".join([*TEXTS, "x" * 250, "> quoted", "@name"])
    for name, content, whole in ("a.txt", text, text), ("a.fna", ">one\n" + "\n".join(READS), "".join(READS)):
        passages = read(tmp_path / name, content.encode(), 100)
        assert "".join(passages) == whole and 50 < max(map(len, passages)) <= 100


def test_columns_are_joined_and_a_code_page_is_read_once_it_is_named(tmp_path):
    content = parquet(Question=["a", "b"], answer=["c", None], other=[1, 2])
    assert read(tmp_path / "a", content, column=["question", "answer"]) == ["a\nc", "b"]
    assert read(tmp_path / "a", TEXTS[0].encode("cp1252"), encoding="cp1252") == TEXTS[:1]
    assert read(tmp_path / "a", rb'{"text": "a\ud83d"}') == ["a?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"body": "a"}', "line 1: there is no column 'text', only 'body'"),
        ("a.parquet", parquet(body=["a"]), "no column 'text', only 'body'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": [1]}', r"line 2: the column 'text' holds \[1\]"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "cut short"),
        ("a.parquet", parquet(text=["a"])[:-9], "damaged Parquet"),
        ("a.txt.gz", gzip.compress(FASTA.encode())[:-9], "damaged gzip"),
        ("a.txt", TEXTS[0].encode("cp1252"), "not utf-8 text.*`encoding`"),
        ("a.bin", bytes(range(256)) * 3, "not text"),
        ("a.zst", b"\x28\xb5\x2f\xfd", "zstd"),
        ("a.csv", b"id,text\n1,a", "is a table"),
        ("a.sam", b"@HD\tVN:1.6", "Convert it to FASTA"),
        ("a.fq", FASTQ.encode()[:-5], "line 45: this read lacks one quality"),
        ("a.fq", FASTA.encode(), "must begin with '@'"),
        ("a.fa", FASTQ.encode(), "line 1: '@r0' is not a sequence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(PrimeError, match=message):
        read(tmp_path / name, content)


def test_a_run_that_damage_has_stopped_can_go_on_past_it_from_its_cursor(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_BYTES", 300)
    texts = [f"{number:>1000}" for number in range(400)]
    (tmp_path / "data").write_bytes(json_lines(texts[:200]) + b'{"text": oops}\n' + json_lines(texts[200:]))
    settings = {"sequence_tokens": 1001, "batch_size": 10}
    strict, steps = open_run(tmp_path, **settings), []
    with pytest.raises(PrimeError, match=r"after byte .* not valid JSON .* skip_damaged = true\.$"):
        for step in range(1, 42):
            steps.append(strict.batch(step, steps[-1][1] if steps else None))
    lenient = open_run(tmp_path, {"path": "data", "skip_damaged": True}, **settings)
    with capture_logs() as logs:
        assert len(set(read_documents(tmp_path, lenient, 40))) >= 399
    assert any("damaged" in entry["event"] for entry in logs)
    assert steps and [cursor for _, cursor in read_steps(lenient, len(steps))] == [cursor for _, cursor in steps]


def test_a_folder_and_a_glob_give_each_file_once_without_what_is_not_data(tmp_path):
    for name in ("d[1]/b.txt", "d[1]/deep/a.txt", "d[1]/.git/config", "d[1]/README.md", "d[1]/a.fa.fai"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for pattern in ("d[1]", "d*", "**/*.txt"):
        assert find_paths(pattern, tmp_path) == [tmp_path / "d[1]/b.txt", tmp_path / "d[1]/deep/a.txt"]
    with pytest.raises(PrimeError, match=r"no file at .*org/name.*dataset ="):
        find_paths("org/name", tmp_path)


WEB = {"dataset": "org/web"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(Backoff, "delay", lambda _: 0)
    shards = {f"data/train-{n}.parquet": parquet(text=[f"{n} {row:<999}" for row in range(9000)]) for n in range(2)}
    files = shards | {"data/test-0.txt": b"held out"}
    with serve_dataset("org/web", files, tmp_path / "cache", monkeypatch) as server:
        yield server


def test_a_hub_dataset_reads_like_its_files_and_only_a_part_is_fetched(tmp_path, hub):
    for name, content in hub.commits[COMMIT].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    batches = open_run(tmp_path, WEB, held_out=WEB | {"split": "test"}, held_out_sequences=1)
    assert len(batches.held_out()[0].completion) == len("held out")
    local = open_run(tmp_path, "data/train*")
    assert [step[0] for step in read_steps(batches, 9)] == [step[0] for step in read_steps(local, 9)]
    assert hub.sent_bytes < 3e6 and not (tmp_path / "cache").exists()


def test_a_run_keeps_its_commit_and_an_island_with_a_later_one_has_another_digest(tmp_path, hub):
    steps = read_steps(first := open_run(tmp_path, WEB), 2)
    hub.commits["b" * 40] = {name: parquet(text=["new"]) for name in hub.commits[COMMIT]}
    assert read_steps(open_run(tmp_path, WEB), 2) == steps
    assert open_run(tmp_path / "late", WEB).digest != first.digest
    assert open_run(tmp_path / "late", WEB | {"revision": COMMIT}).digest == first.digest


def test_a_run_waits_out_the_hubs_faults_until_it_is_stopped(tmp_path, hub):
    steps = read_steps(open_run(tmp_path, WEB), 2)
    hub.faults = [503, None, 500, None, "cut", 429, None, 502, "cut"]
    assert read_steps(open_run(tmp_path, WEB), 2) == steps and not hub.faults
    batches = open_run(tmp_path, WEB | {"skip_damaged": True}, stop := threading.Event())
    hub.status = 503
    threading.Timer(0.1, stop.set).start()
    with pytest.raises(Cancelled):
        batches.batch(1, None)


def test_a_hub_that_refuses_is_not_waited_for(tmp_path, hub):
    with pytest.raises(PrimeError, match=r"org/other .*HTTP 404"):
        open_run(tmp_path, {"dataset": "org/other"})
    batches = open_run(tmp_path, WEB | {"skip_damaged": True})
    hub.faults = [None, None, 403]
    with pytest.raises(PrimeError, match="HTTP 403"):
        batches.batch(1, None)
    hub.ranges = False
    with pytest.raises(PrimeError, match="not served in parts"):
        batches.batch(1, None)
