"""Pre-training on real processes, while islands and the lighthouse are killed."""

import random
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from prime_common.shardcast import content_hash
from tests.support.islands import NESTEROV, free_place
from tests.support.sites import Site, write_run

TIMEOUT_SECONDS, INNER_STEPS, BATCH_SIZE, SEQUENCE_TOKENS = 5, 10, 12, 32


@pytest.fixture
def start(tmp_path):
    """The text is long enough that no sequence comes twice."""
    words = random.Random(0).choices(
        ["".join(random.Random(n).choices("abcdefgh", k=5)) for n in range(500)], k=400_000
    )
    (tmp_path / "text.txt").write_text(" ".join(words))
    islands = {"lighthouse": free_place(), "interface": "lo", "start_with": 2, "timeout_seconds": TIMEOUT_SECONDS}
    config = write_run(
        tmp_path,
        32,
        1,
        run={"steps": 4000},
        pretrain={"sources": ["text.txt"], "batch_size": BATCH_SIZE, "sequence_tokens": SEQUENCE_TOKENS},
        trainer={"checkpoint_every": 20, "warmup_steps": 10, "learning_rate_decay": "none"},
        islands=islands | NESTEROV | {"inner_steps": INNER_STEPS},
    )
    with ExitStack() as stack:

        def start(name, **options):
            own = {"command": name} if name == "lighthouse" else {"module": "tests.support.witnessed_trainer"}
            return stack.enter_context(Site(config, name, **own | options))

        yield start


def rounds(site, islands, after=0):
    lines = (line for line in site.metrics("witness.jsonl") if "agreed" in line and line["time"] > after)
    return [line for line in lines if line["agreed"]["islands"] == islands]


def trained_samples(site):
    """A round whose end the site never recorded is taken to have counted, if it may have."""
    lines = site.metrics("witness.jsonl")
    ends = [line.get("agreed") for line in [*lines[1:], {}]]
    pairs = zip(lines, ends, strict=True)
    return [name for line, end in pairs if not end or end["island_share"] for name in line.get("offered", ())]


def test_two_islands_of_unlike_sizes_end_with_the_same_weights(start):
    start("lighthouse")
    sites = [start("a", PRIME_RUN_STEPS="35"), start("b", ranks=2, PRIME_RUN_STEPS="35")]
    first, second = (site.finish() for site in sites)
    assert content_hash(sites[0].folder / "final-model") == content_hash(sites[1].folder / "final-model")
    assert [line["step"] for line in first] == [0, 10, 20, 30, 35]
    assert first[-1]["eval/loss"] < 0.6 * first[0]["eval/loss"]
    assert (first[1]["island_share"], second[1]["island_share"]) == pytest.approx((1 / 3, 2 / 3))
    samples = [name for site in sites for name in trained_samples(site)]
    assert len(samples) == len(set(samples)) == 35 * BATCH_SIZE


@pytest.mark.slow
def test_a_killed_island_comes_back_with_more_ranks_and_no_sample_is_trained_on_twice(start):
    steps = {"PRIME_RUN_STEPS": "900"}
    lighthouse = start("lighthouse")
    a, b, c = (start(name, **steps) for name in "abc")
    a.wait_for(lambda: len(rounds(a, 3)) >= 4)
    time.sleep(0.2)
    b.kill()
    killed = time.time()
    for site in (a, c):
        pause = site.wait_for(lambda site=site: rounds(site, 2, killed))[0]["time"] - killed
        print(f"The next outer step came {pause:.1f} s after the kill, with a timeout of {TIMEOUT_SECONDS} s.")
        assert pause < TIMEOUT_SECONDS + 10
    b = start("b", ranks=2, **steps)
    b.wait_for(lambda: len(rounds(b, 3, killed)) >= 3)
    assert "resumed from a checkpoint" in b.output and "took the state of a peer" in b.output

    c.process.send_signal(signal.SIGSTOP)
    frozen = time.time()
    a.wait_for(lambda: rounds(a, 2, frozen))
    c.process.send_signal(signal.SIGCONT)
    thawed = time.time()
    c.wait_for(lambda: len(rounds(c, 3, thawed)) >= 2)

    lighthouse.kill()
    dark = time.time()
    start("lighthouse")
    a.wait_for(lambda: len(rounds(a, 3, dark)) >= 4)
    assert not rounds(a, 2, dark) and not rounds(a, 1, dark)

    assert {site.finish()[-1]["step"] for site in (a, b, c)} == {900}
    assert len({content_hash(site.folder / "final-model") for site in (a, b, c)}) == 1
    samples = Counter(name for site in (a, b, c) for name in trained_samples(site))
    print(f"{len(samples)} of {900 * BATCH_SIZE} samples were trained on.")
    assert set(samples.values()) == {1}
    assert len(samples) >= (900 - 4 * INNER_STEPS) * BATCH_SIZE


@pytest.mark.slow
def test_islands_that_were_all_stopped_go_on_from_the_newest_checkpoint(start):
    lighthouse, a, b = start("lighthouse"), start("a"), start("b")
    b.wait_for(lambda: len(rounds(b, 2)) >= 3)
    b.process.terminate()
    a.wait_for(lambda: len(rounds(a, 1)) >= 5)
    lighthouse.kill()
    time.sleep(3)  # so that it is stopped while it waits at a meeting
    a.process.terminate()
    for site in (a, b):
        assert site.process.wait(30) == 130 and "Traceback" not in site.output
    start("lighthouse")
    last = a.metrics()[-1]["step"] + 400
    a, b = (start(name, PRIME_RUN_STEPS=str(last)) for name in "ab")
    assert a.finish()[-1]["step"] == b.finish()[-1]["step"] == last
    assert content_hash(a.folder / "final-model") == content_hash(b.folder / "final-model")
