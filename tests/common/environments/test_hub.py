import huggingface_hub.constants
import pytest

from prime_common.environments import Source, read_problems
from prime_common.environments.data.hub import choose_files
from prime_common.errors import PrimeError
from tests.support.hub import COMMIT, serve_dataset

FILES = {
    "data/train-0.jsonl": b'{"question": "a", "answer": 1}\n',
    "data/train-1.jsonl": b'{"question": "b", "answer": 2}\n',
    "data/test-0.jsonl": b'{"question": "c", "answer": null}\n',
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_dataset("org/sums", FILES, tmp_path, monkeypatch) as server:
        yield server


def test_a_hub_name_reads_the_shards_of_one_split(hub):
    assert [(problem.id, problem.messages[0].content) for problem in read_problems("org/sums")] == [
        ("0", "a"),
        ("1", "b"),
    ]
    with pytest.raises(PrimeError, match=r"org/sums/data/test-0\.jsonl, line 1"):
        read_problems(Source(dataset="org/sums", split="test"))
    with pytest.raises(PrimeError, match=r"org/other .*HTTP 404"):
        read_problems("org/other")


@pytest.mark.parametrize("outage", ["refused", "503", "offline"])
def test_a_cached_split_loads_with_the_hub_down_but_only_whole(hub, tmp_path, monkeypatch, outage):
    problems = list(read_problems("org/sums"))
    if outage == "refused":
        hub.shutdown()
        hub.server_close()
    hub.status = 503 if outage == "503" else 404
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    assert (
        list(read_problems("org/sums")) == list(read_problems(Source(dataset="org/sums", revision=COMMIT))) == problems
    )
    for other in ({"split": "test"}, {"revision": "b" * 40}):
        with pytest.raises(PrimeError, match="Cannot fetch"):
            read_problems(Source(dataset="org/sums", **other))
    next(tmp_path.rglob("train-1.jsonl")).unlink()
    with pytest.raises(PrimeError, match="Cannot fetch"):
        read_problems("org/sums")


def test_a_dataset_that_the_hub_refuses_is_not_read_from_the_cache(hub):
    read_problems("org/sums")
    hub.status = 403
    with pytest.raises(PrimeError, match="HTTP 403"):
        read_problems("org/sums")


def test_the_card_decides_which_files_make_a_subset():
    names = [f"{subset}/{split}-0.parquet" for subset in ("main", "socratic") for split in ("train", "test")]
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": f"{name}/test-*"}]}
        for name in ("main", "socratic")
    ]
    assert choose_files(names, configs, Source(dataset="o/n", subset="main", split="test")) == ["main/test-0.parquet"]
    with pytest.raises(PrimeError, match="Set `subset`"):
        choose_files(names, configs, Source(dataset="o/n"))
    with pytest.raises(PrimeError, match="no data files for the split 'train'"):
        choose_files(names, configs, Source(dataset="o/n", subset="main"))


def test_without_a_card_one_format_is_read_and_test_files_are_left_out():
    names = ["README.md", "dataset_infos.json", "all.csv", "all.parquet", "test.parquet", "load.py"]
    assert choose_files(names, [], Source(dataset="o/n")) == ["all.parquet"]
