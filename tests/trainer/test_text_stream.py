"""The order of pre-training's text: shares, passes, cursors, and what is held out."""

import gzip
import random
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from structlog.testing import capture_logs

from prime_common.errors import PrimeError
from prime_trainer.supervised.text import corpus, documents, files, stream
from tests.support.text import END, json_lines, open_run, read_documents, read_steps, spell, tokens_of


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_BYTES", 300)
    monkeypatch.setattr(corpus, "_WINDOW_DOCUMENTS", 7)


def texts(name, count):
    return [f"{name}{number} " + "é" * random.Random(number).randrange(20) + "." for number in range(count)]


@pytest.fixture
def written(tmp_path):
    """The documents of a folder with three kinds of file."""
    (data := tmp_path / "data").mkdir()
    (data / "a.jsonl").write_bytes(json_lines(texts("a", 50)))
    (data / "b.jsonl.gz").write_bytes(gzip.compress(json_lines(texts("b", 30))))
    pyarrow.parquet.write_table(pyarrow.table({"text": texts("c", 40)}), data / "c.parquet", row_group_size=9)
    (data / "empty.txt").touch()
    return texts("a", 50) + texts("b", 30) + texts("c", 40)


def test_weights_are_shares_of_tokens_in_every_batch_whatever_the_documents_length(tmp_path):
    for letter, length in {"a": 3, "b": 500, "c": 40}.items():
        (tmp_path / f"{letter}.jsonl").write_bytes(json_lines([letter * length] * (2000 // length)))
    weights = {"a": 55, "b": 35, "c": 10}
    sources = [{"path": f"{letter}.jsonl", "weight": weight} for letter, weight in weights.items()]
    for sequences, _ in read_steps(open_run(tmp_path, sources, batch_size=20), 5):
        assert {len(sequence) for sequence in sequences} == {32}
        letters = [spell(tmp_path, [[min(sequence), END]])[0] for sequence in sequences]
        assert {letter: 5 * letters.count(letter) for letter in weights} == weights


def test_each_pass_has_every_document_once_in_a_new_order_and_its_end_is_logged(tmp_path, written):
    with capture_logs() as logs:
        read = read_documents(tmp_path, open_run(tmp_path), 30)
    first, second = read[: len(written)], read[len(written) : 2 * len(written)]
    assert sorted(first) == sorted(second) == sorted(written)
    assert written != first != second
    assert [entry["passes_done"] for entry in logs if "run out" in entry["event"]][:2] == [1, 2]


def test_a_fresh_reader_goes_on_exactly_from_every_cursor_and_an_old_one_in_any_order(tmp_path, written):
    (tmp_path / "long.txt").write_text("\n".join(texts("line", 60)))
    settings = {"sources": ["data", {"path": "long.txt", "weight": 0.6}], "held_out_sequences": 2, "batch_size": 5}
    steps = read_steps(old := open_run(tmp_path, **settings), 40)
    assert all(int(part.split(".")[1]) >= 1 for part in steps[-1][1].split("/")[1:]), "a pass must end"
    for step in random.Random(0).sample(range(1, 40), 39):
        for batches in (open_run(tmp_path, **settings), old):
            samples, cursor = batches.batch(step + 1, steps[step - 1][1])
            assert (tokens_of(samples), cursor) == steps[step]
    assert len(steps[-1][1]) < 60


def test_going_on_reads_only_near_the_cursor_and_the_next_step_reads_nothing_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_BYTES", 2**13)
    monkeypatch.setattr(stream, "_ENCODED_CHARACTERS", 2**10)
    (tmp_path / "data").write_bytes(content := json_lines(texts("a", 12_000)))
    settings = {"sequence_tokens": 2048, "batch_size": 8}
    cursor = read_steps(open_run(tmp_path, **settings), 8)[-1][1]
    sizes, read_range = [], files._read_range
    monkeypatch.setattr(files, "_read_range", lambda *given: sizes.append(given[3] - given[2]) or read_range(*given))
    batches = open_run(tmp_path, **settings)
    sizes.clear()
    _, cursor = batches.batch(9, cursor)
    assert 0 < sum(sizes) < len(content) / 2
    sizes.clear()
    batches.batch(10, cursor)
    assert sizes and max(sizes) < 2**16, "the file's head was read again"


def test_the_digest_is_the_same_elsewhere_and_changes_with_what_fixes_the_order(tmp_path, written):
    here = open_run(tmp_path)
    shutil.copytree(tmp_path / "data", (other := tmp_path / "other") / "data")
    there = open_run(other, str(other / "data/*"))
    assert (there.digest, read_steps(there, 3)) == (here.digest, read_steps(here, 3))
    changes = [{"seed": 1}, {"batch_size": 4}, {"sequence_tokens": 16}, {"held_out_sequences": 1}]
    changed = [open_run(tmp_path, **change) for change in changes]
    (other / "data/a.jsonl").write_bytes(json_lines(texts("z", 50)))
    changed.append(open_run(other))
    assert len({here.digest, *(each.digest for each in changed)}) == 6
    assert read_steps(changed[0], 1)[0][0] != read_steps(here, 1)[0][0]
    for cursor in (read_steps(changed[0], 1)[0][1], None, "x"):
        with pytest.raises(PrimeError, match="does not fit these sources"):
            here.batch(2, cursor)


@pytest.mark.parametrize("held_out", [None, "data/c.parquet"])
def test_held_out_text_is_in_no_pass_and_neither_is_its_copy(tmp_path, written, held_out):
    (tmp_path / "data/copies.jsonl").write_bytes(json_lines(texts("c", 40) if held_out else written))
    batches = open_run(tmp_path, held_out=held_out, held_out_sequences=64)
    held, trained = set(spell(tmp_path, tokens_of(batches.held_out()))), read_documents(tmp_path, batches, 70)
    assert held == set(texts("c", 40)) if held_out else 10 <= len(held) <= 12
    assert set(trained) == set(written) - held
    assert min(map(trained.count, trained)) >= 3


def test_all_of_a_held_out_file_stays_out_though_little_of_it_is_measured(tmp_path, written):
    batches = open_run(tmp_path, held_out="data/c.parquet", held_out_sequences=1)
    assert len(batches.held_out()) == 1
    assert set(read_documents(tmp_path, batches, 20)) == set(written) - set(texts("c", 40))


def test_a_source_with_nothing_left_to_train_on_is_refused(tmp_path, written):
    with pytest.raises(PrimeError, match="no text to train on"):
        open_run(tmp_path, held_out="data").batch(1, None)


def test_the_end_of_text_in_a_document_stays_text(tmp_path):
    (tmp_path / "data").write_bytes(json_lines(["a<|endoftext|>b"]))
    assert set(read_documents(tmp_path, open_run(tmp_path), 1)) == {"a<|endoftext|>b"}


def test_a_file_that_changes_under_the_run_stops_it(tmp_path):
    (tmp_path / "data").write_bytes(json_lines(texts("a", 50)))
    batches = open_run(tmp_path, {"path": "data", "skip_damaged": True})
    (tmp_path / "data").write_bytes(json_lines(texts("b", 51)))
    with pytest.raises(PrimeError, match="changed while the run"):
        batches.batch(1, None)
