"""Faults for a running devnet. The seed fixes their order and their delays, but not what each process is doing then."""

import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from tests.support.devnet import program


class Chaos:
    def __init__(self, net, seed, disk=None):
        self.net, self.disk = net, disk
        self.random = random.Random(seed)
        self.kills = Counter()
        self._started = time.monotonic()

    def note(self, text):
        print(f"{time.monotonic() - self._started:6.1f} s  {text}", flush=True)

    def process(self, name):
        """Waits until the role has a living process. Only a child of this devnet is ever given."""

        def find():
            (pid,) = (each["pid"] for each in self.net.directory()["processes"] if each["name"] == name)
            with suppress(psutil.NoSuchProcess):
                found = psutil.Process(pid)
                return found.ppid() == self.net.process.pid and found.status() != psutil.STATUS_ZOMBIE and found

        return self.net.wait_for(find)

    def kill(self, *names):
        for name in names:
            time.sleep(self.random.uniform(0, 0.3))
            process = self.process(name)
            process.kill()
            self.kills[name] += 1
            self.note(f"killed {name}, {time.time() - process.create_time():.0f} s old")

    @contextmanager
    def frozen(self, process):
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)

    def cut_rpc(self, seconds):
        """Worse than a refusal: requests hang, and the chain carries them out after their senders have given up."""
        self.note(f"the RPC is silent for {seconds} s")
        with self.frozen(self.process("chain")):
            time.sleep(seconds)

    def fill_disk(self, seconds):
        self.note(f"the disk is full for {seconds} s")
        with self.disk.full():
            time.sleep(seconds)

    def back_up(self, name):
        path = self.net.folder.with_name(name)
        command = [program("prime-orchestrator"), "backup", "--config", self.net.folder / "run.toml", path]
        subprocess.run(command, check=True)
        return path

    def restore(self, backup, *others):
        """As hosting.md says. The supervisor is held meanwhile, and then starts the orchestrator and `others` again."""
        store = self.net.folder / "run" / "orchestrator" / "store.sqlite"
        victims = [self.process(name) for name in ("orchestrator", *others)]
        with self.frozen(self.net.process):
            for victim in victims:
                victim.kill()
            self.net.wait_for(lambda: all(victim.status() == psutil.STATUS_ZOMBIE for victim in victims))
            for path in store.parent.glob("store.sqlite*"):
                path.unlink()
            shutil.copyfile(backup, store)
        self.note(f"restored {backup.name}, {time.time() - backup.stat().st_mtime:.0f} s old")

    def rounds_of_kills(self, victims, sizes):
        """A few different victims at a time, in a random order. `victims` is names, or a count for each name."""
        left, rounds = Counter(victims), []
        while left:
            order = self.random.sample(list(left.elements()), left.total())
            names = list(dict.fromkeys(order))[: self.random.choice(sizes)]
            rounds.append(partial(self.kill, *names))
            left -= Counter(names)
        return rounds

    def play(self, faults, steps_between=1):
        """The run must move on after each fault, so the next one also meets a run that is making progress."""
        for fault in faults:
            time.sleep(self.random.uniform(0, 1))
            fault()
            self.wait_for_steps(steps_between)

    def wait_for_steps(self, count):
        began, first = time.monotonic(), self.net.wait_for(lambda: self.net.api("status"))
        goal = min((first["policy_version"] or 0) + count, first["steps"])
        self.net.wait_for(lambda: ((self.net.api("status") or {}).get("policy_version") or 0) >= goal)
        self.note(f"step {goal} after {time.monotonic() - began:.1f} s")
