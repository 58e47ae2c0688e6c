"""Islands beside synchronous training: `python -m tests.bench.islands loss|link|pool`.

`loss` and `link` pre-train on GSM8K from PRIME_TEST_DATA. Each island has a network namespace, so they need root.
"""

import argparse
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

from prime_common.policy.loading.folder import read_weights
from prime_common.shardcast import content_hash
from prime_trainer.records.plot import draw_lines
from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work
from tests.support.namespaces import Host
from tests.support.sites import Site, write_run
from tests.support.slow_link import ADDRESSES, INTERFACE, bytes_sent, join_hosts

ISLANDS = {"lighthouse": f"{ADDRESSES[0]}:29510", "interface": INTERFACE, "start_with": 2}


def write_text(folder):
    """The last 40 problems are held out. None of them is among those with models' solutions."""
    data = Path(os.environ["PRIME_TEST_DATA"], "data")
    problems, solved = (
        [json.loads(line) for line in (data / name).read_text().splitlines()]
        for name in ("gsm8k_test_300.jsonl", "gsm8k_solutions_100.jsonl")
    )
    assert {row["question"] for row in solved}.isdisjoint(row["question"] for row in problems[-40:])
    texts = [f"{row['question']}\n{row['answer']}" for row in problems]
    solutions = [value["solution"] for row in solved for value in row.values() if isinstance(value, dict)]
    for name, part in (("train", texts[:-40] + solutions), ("held-out", texts[-40:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return {
        "sources": [str(folder / "train.jsonl")],
        "held_out": [str(folder / "held-out.jsonl")],
        "held_out_sequences": 128,
        "sequence_tokens": 128,
    }


@contextmanager
def two_hosts(megabits, round_trip_seconds):
    with Host() as first, Host() as second:
        join_hosts((first, second), megabits, round_trip_seconds)
        yield first, second


def run_islands(config, hosts):
    """Each one's metrics."""
    with ExitStack() as stack:
        stack.enter_context(Site(config, "lighthouse", "lighthouse", host=hosts[0]))
        sites = [stack.enter_context(Site(config, name, host=host)) for name, host in zip("ab", hosts, strict=True)]
        metrics = [site.finish() for site in sites]
    assert len({content_hash(site.folder / "final-model") for site in sites}) == 1
    return metrics


def count_weights(folder):
    return sum(weight.numel() for _, weight in read_weights(folder / "final-model"))


def compare_loss(folder, options):
    steps = options.steps or 1500
    sections = {
        "run": {"steps": steps, "seed": options.seeds[0]},
        "pretrain": write_text(folder) | {"batch_size": 16},
        "trainer": {"warmup_steps": 50, "decay_steps": steps // 5, "eval_every": 100},
    }
    with Site(write_run(folder / "one", 128, 2, **sections), "one") as site:
        runs = {"synchronous": site.finish()}
    every_step = 4 * (weights := count_weights(site.folder)) * steps
    print(f"{weights:,} weights. Synchronous: held-out loss {(best := runs['synchronous'][-1]['eval/loss']):.4f}")
    for rate, momentum in options.outer or [(1, 0), (0.7, 0.9)]:
        name, outer = f"2 islands, {rate:g} and {momentum:g}", {"outer_learning_rate": rate, "outer_momentum": momentum}
        with two_hosts(1000, 0) as hosts:
            runs[name], _ = run_islands(write_run(folder / name, 128, 2, **sections, islands=ISLANDS | outer), hosts)
            on_the_wire = max(map(bytes_sent, hosts))
        loss, payload = runs[name][-1]["eval/loss"], sum(line.get("island_bytes_sent", 0) for line in runs[name])
        assert len({sum(line.get("tokens", 0) for line in run) for run in runs.values()}) == 1
        print(f"{name}: {loss:.4f} ({loss / best - 1:+.1%})", end="; ")
        print(f"{every_step / payload:.0f}x fewer bytes, and {every_step / on_the_wire:.0f}x by the kernel's count")
    if options.plot:
        curves = {
            name: [(line["step"], line["eval/loss"]) for line in run if line["step"] and "eval/loss" in line]
            for name, run in runs.items()
        }
        options.plot.write_text(draw_lines("Held-out loss", "step", curves))


def compare_link(folder, _):
    def configure(name, steps, **islands):
        sections = {"islands": ISLANDS | islands} if islands else {}
        return write_run(folder / name, 192, 3, run={"steps": steps}, pretrain=text, **sections)

    def computing(name, runs):
        seconds = {kind: sum(line.get(kind, 0) for run in runs for line in run) / 2 for kind in kinds}
        print(f"{name}: computing {seconds['learn_seconds'] / sum(seconds.values()):.1%} of the time", end=". ")
        print(f"A step computes for {seconds['learn_seconds'] / runs[0][-1]['step']:.2f} s", end=", ")
        print(f"and a meeting takes {seconds['meeting_seconds'] / (len(runs[0]) - 1):.2f} s.")

    text, kinds = write_text(folder) | {"batch_size": 32}, ("learn_seconds", "meeting_seconds")
    with two_hosts(100, 0.1) as hosts:
        computing("Islands, H = 100", run_islands(configure("islands", 400, inner_steps=100), hosts))
        print(f"{count_weights(folder / 'islands' / 'a'):,} weights")
        computing("An int8 exchange at every step", run_islands(configure("lockstep", 20, inner_steps=1), hosts))
        config = configure("fsdp", 6)
        world = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        with ExitStack() as stack:
            ranks = [
                stack.enter_context(
                    Site(config, "one", host=host, RANK=str(rank), GLOO_SOCKET_IFNAME=INTERFACE, **world)
                )
                for rank, host in enumerate(hosts)
            ]
            steps = [line["learn_seconds"] for line in ranks[0].finish()[2:]]
        print(f"One FSDP2 world across the link: {fmean(steps):.2f} s a step")


def compare_pool(folder, options):
    """The preset's 20 steps end while the reward still climbs fast, so each run goes on."""
    (config := folder / "own.toml").write_text(f"[run]\nsteps = {options.steps or 40}\n[trainer]\neval_every = 20\n")
    for seed in options.seeds:
        for flags in ((), ("--islands", 2)):
            common = ("--model", "tiny", "--seed", seed, "--config", config, "--stay")
            with Devnet(folder / f"{seed}-{len(flags)}", *common, *flags) as net:
                report = net.report(seconds=1200)
                assert_books_balance(net, report)
                assert_trained_on_verified_work(net, report)
            lines = map(json.loads, (net.folder / "run" / "metrics.jsonl").read_text().splitlines())
            scores = [
                f"{line['eval/accuracy']:.3f} at step {line['step']}" for line in lines if "eval/accuracy" in line
            ]
            if reason := report["stop_reason"]:
                scores.append(f"{report['eval']['after']:.3f} at an early end: {reason}")
            print(f"seed {seed}, {report['islands']}: {report['eval']['before']:.3f}, {', '.join(scores)}", flush=True)


def main():
    parts = {"loss": compare_loss, "link": compare_link, "pool": compare_pool}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2), help="`loss` takes the first")
    parser.add_argument("--steps", type=int, help="by default 1,500 for `loss`, and 40 for `pool`")
    parser.add_argument("--outer", type=float, nargs=2, action="append", metavar=("RATE", "MOMENTUM"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](Path(folder), options)


if __name__ == "__main__":
    main()
