"""Time and peak memory of prime-shardcast on 200 MB and 2 GB, against curl, cp and PyPI's shardcast.

Ours are whole commands, the start of Python included. Every download comes from one nginx on loopback.
Needs nginx, curl, wget and 14 GB of disk.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from prime_common.shardcast.publishing.store import FULL_EVERY
from tests.support.shardcast import PUBLISHER, file_hash, find_nginx, nginx, nudge_checkpoint, write_checkpoint
from tests.support.timing import report_ratio

OURS = """
import atexit, re, sys
from prime_common.shardcast.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
main()
"""
# Only the package's client runs, because its server listens on every interface. Its wget installer calls apt and sudo.
THEIRS = """
import sys
import shardcast.client
shardcast.client._ensure_wget_installed = lambda: None
assert shardcast.ClientNode([sys.argv[1]], sys.argv[2]).download_version("v1")
"""
THEIR_SHARD_BYTES = 50_000_000


class Timings(dict):
    def __setitem__(self, name, seconds):
        print(f"  {name}: {seconds:.2f} s", flush=True)
        super().__setitem__(name, seconds)


def seconds_of(job):
    os.sync()  # or each job would pay for writing out what the one before it left
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def install_theirs(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--only-binary", ":all:", "shardcast==0.3.2"], check=True)
    return folder / "bin/python"


def lay_out_theirs(weights, folder):
    (folder / "v1").mkdir(parents=True)
    count = 0
    with weights.open("rb") as file:
        while shard := file.read(THEIR_SHARD_BYTES):
            count += 1
            (folder / f"v1/shard_{count:05d}.bin").write_bytes(shard)
    (folder / "distribution.txt").write_text(f"v1: {file_hash(weights)}|{count}\n")
    (folder / "data1.bin").write_bytes(bytes(10**6))


class Bench:
    def __init__(self, folder, size, url):
        self.folder, self.url = folder, url
        self.weights = write_checkpoint(folder / "model", size)
        self.peak_bytes = 0
        self.reply = None
        (folder / ".wallet").write_text(PUBLISHER.secret.hex())

    def prime(self, *arguments):
        command = [sys.executable, "-c", OURS, *arguments, "--json"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        self.peak_bytes = max(self.peak_bytes, 1024 * int(result.stderr.split()[-1]))
        self.reply = json.loads(result.stdout)

    def publish(self):
        self.prime(
            "publish", self.weights.parent, "--store", self.folder / "origin", "--wallet", self.folder / ".wallet"
        )

    def fetch(self, into):
        self.prime("fetch", "--from", f"{self.url}/origin", "--into", into, "--publisher", PUBLISHER.address)

    def check_fetched(self):
        assert file_hash(Path(self.reply["path"]) / self.weights.name) == file_hash(self.weights)

    def curl_and_hash(self, into):
        url = f"{self.url}/model/{self.weights.name}"
        subprocess.run(["curl", "-sSf", "--noproxy", "*", "-o", into / "copy", url], check=True)
        file_hash(into / "copy")

    def copy_and_hash(self, into):
        subprocess.run(["cp", "--reflink=never", self.weights, into / "copy"], check=True)
        file_hash(into / "copy")

    def best(self, job, before=lambda into: None, rounds=2):
        times = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=self.folder) as into:
                before(Path(into))
                times.append(seconds_of(lambda: job(Path(into))))
        return min(times)

    def step(self, version):
        nudge_checkpoint(self.weights, version)
        return seconds_of(self.publish)


def measure(folder, size, their_python):
    """Without their_python, it runs only as far as the peak memory needs."""
    with nginx(folder, folder / ".nginx") as server:
        bench = Bench(folder, size, server.url)
        print(f"{size / 1e6:.0f} MB")
        seconds = Timings()
        seconds["publish in full"] = seconds_of(bench.publish)
        if their_python:
            lay_out_theirs(bench.weights, folder / "theirs")

            def theirs(into):
                command = [their_python, "-c", THEIRS, f"{server.url}/theirs", into]
                subprocess.run(command, check=True, capture_output=True, cwd=into, env=os.environ | {"no_proxy": "*"})

            seconds["PyPI shardcast"] = bench.best(theirs)
            shutil.rmtree(folder / "theirs")
            seconds["curl + hash"] = bench.best(bench.curl_and_hash)
            seconds["copy + hash"] = bench.best(bench.copy_and_hash)
            seconds["full fetch"] = bench.best(bench.fetch)
        bench.fetch(folder / "cache")
        bench.check_fetched()
        seconds["publish the first delta"] = bench.step(1)

        def apply(into):
            bench.fetch(into)
            assert bench.reply["bytes_downloaded"] < size / 100

        def link_cache(into):
            shutil.copytree(folder / "cache", into, copy_function=os.link, dirs_exist_ok=True)

        seconds["apply a delta"] = bench.best(apply, link_cache)
        if their_python:
            # The publisher checks every delta since the last full version, so the whole cycle is timed.
            later = [bench.step(version) for version in range(2, FULL_EVERY)]
            deltas = [seconds["publish the first delta"], *later]
            print("  each delta of a cycle:", " ".join(f"{each:.2f}" for each in deltas))
            seconds["publish the median delta"] = statistics.median(deltas)
            seconds["publish the last delta"] = deltas[-1]
        seconds["catch up"] = seconds_of(lambda: bench.fetch(folder / "cache"))
        bench.check_fetched()
    print(f"  peak memory: {bench.peak_bytes / 2**20:.0f} MiB")
    return seconds, bench.peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    size = parser.parse_args().megabytes * 10**6
    if not (find_nginx() and shutil.which("curl") and shutil.which("wget")):
        sys.exit("Install nginx, curl and wget first.")
    with ExitStack() as stack:
        tools, small, large = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(3))
        _, small_peak = measure(small, size // 10, None)
        seconds, peak = measure(large, size, install_theirs(tools))

    def ratio(ours, theirs, at_most):
        return report_ratio(f"{ours} / {theirs}", seconds[ours] / seconds[theirs], at_most=at_most)

    return [
        ratio("full fetch", "curl + hash", 1.5),
        ratio("full fetch", "PyPI shardcast", 1),
        ratio("publish the first delta", "copy + hash", 3),
        ratio("publish the median delta", "copy + hash", 3),
        ratio("publish the last delta", "copy + hash", 3),
        ratio("apply a delta", "copy + hash", 3),
        report_ratio("peak memory / 1 GiB", peak / 2**30, at_most=1),
        report_ratio("peak memory / that at a tenth of the size", peak / small_peak, at_most=1.5),
    ]


if __name__ == "__main__":
    sys.exit(not all(main()))
