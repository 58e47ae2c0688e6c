"""Faults for a running devnet. The seed fixes their order and their delays, but not what each process is doing then."""

import random
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from prime_common.shardcast import Store
from tests.support.devnet import program
from tests.support.invariants import Harm, Restore, postgres_url, trained_groups


@dataclass(frozen=True)
class Fault:
    """`play` is given the Chaos. Faults that hold the same name never share a round."""

    play: Callable
    holds: frozenset
    count: int = 1

    @classmethod
    def of(cls, play, *arguments, holds, count=1):
        return cls(lambda chaos: play(chaos, *arguments), frozenset(holds), count)


@dataclass(frozen=True)
class Clue:
    """A warning that one of these logs will have, after its offset, if a role meets the fault and notices it."""

    place: str
    offsets: dict
    words: tuple

    def is_found(self):
        lines = (line for log, offset in self.offsets.items() for line in log.read_bytes()[offset:].splitlines())
        return any(b'"info"' not in line and all(word.encode() in line for word in self.words) for line in lines)


def deal(faults, rounds, size, chance):
    """Adds the faults to `rounds`, each to one with room where it is in nobody's way. Adds rounds where it must."""
    for fault in chance.sample(faults, len(faults)):
        free = [each for each in rounds if len(each) < size and not any(fault.holds & it.holds for it in each)]
        if free:
            chance.choice(free).append(fault)
        else:
            rounds.append([fault])
    return rounds


def kill(name):
    return Fault.of(Chaos.kill, name, holds={name})


def freeze(name, seconds, watchers=(), complaint=None):
    """No other fault of its round strikes `watchers`. It lasts until one of them has logged the complaint, if any."""
    return Fault.of(Chaos.freeze, name, seconds, watchers, complaint, holds={name, *watchers})


def _is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Chaos:
    """A fault is counted in `done`, by its kind and its victim, once it is seen to have struck."""

    def __init__(self, net, seed, disk=None, postgres=None):
        self.net, self.disk, self.postgres = net, disk, postgres
        self.random = random.Random(seed)
        self.origin = Store(net.folder / "run" / "origin")
        self.harm, self.clues, self._done, self._backups = Harm(), [], [], []
        self._started = time.monotonic()

    @property
    def done(self):
        return Counter(self._done)

    @property
    def published(self):
        return max(self.origin.versions())

    def note(self, text):
        print(f"{time.monotonic() - self._started:6.1f} s  {time.strftime('%X', time.gmtime())}  {text}", flush=True)

    def count(self, kind, victim, detail=""):
        self._done.append((kind, victim))
        self.note(f"{kind}: {victim} {detail}")

    def log_sizes(self, roles):
        return {log: log.stat().st_size for role in roles for log in self.net.folder.glob(f"logs/{role}.log")}

    def process(self, name):
        """Waits until the role has a living process. Only one of this devnet's, or its PostgreSQL, is ever given."""

        def find(name):
            if name == "postgres":
                return psutil.Process(self.postgres.process.pid)
            if name == "api":
                children = parent.children() if (parent := find("orchestrator")) else ()
                return next((each for each in children if "prime_orchestrator.api" in each.cmdline()), None)
            (pid,) = (each["pid"] for each in self.net.directory()["processes"] if each["name"] == name)
            return (found := psutil.Process(pid)).ppid() == self.net.process.pid and found

        def living():
            with suppress(psutil.NoSuchProcess):
                return (found := find(name)) and not _is_gone(found) and found

        return self.net.wait_for(living)

    @contextmanager
    def frozen(self, process, with_children=False):
        stopped = [process]
        process.suspend()
        try:
            for child in process.children() if with_children else ():
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
                    stopped.append(child)
            self.net.wait_for(lambda: _is_gone(process) or process.status() == psutil.STATUS_STOPPED)
            yield stopped
        finally:
            for each in stopped:
                with suppress(psutil.NoSuchProcess):
                    each.resume()

    def _end(self, victims):
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        self.net.wait_for(lambda: all(map(_is_gone, victims)))

    def kill(self, name):
        process = self.process(name)
        age = f"({time.time() - process.create_time():.0f} s old)"
        if name == "postgres":
            with self.frozen(process, with_children=True) as server:
                self._end(server)
            self.postgres.process.wait()
            self.postgres.start()
        else:
            self._end([process])
        self.count("kill", name, age)

    def terminate(self, name):
        (process := self.process(name)).terminate()
        self.net.wait_for(lambda: _is_gone(process))
        self.count("SIGTERM", name)

    def freeze(self, name, seconds, watchers, complaint):
        """Worse than a kill: requests hang, and are carried out after their senders have given up."""
        with self.frozen(self.process(name), with_children=name == "postgres"):
            self.count("freeze", name, f"for {seconds} s")
            clue = complaint and Clue(name, self.log_sizes(watchers), (complaint,))
            time.sleep(seconds)
            if clue:
                self.net.wait_for(clue.is_found, seconds=120)

    def fill_disk(self, seconds):
        with self.disk.full():
            self.count("full disk", "every role", f"for {seconds} s")
            time.sleep(seconds)

    def back_up(self):
        path = self.net.folder.with_name(f"backup-{len(self._backups) + 1}")
        began, published = time.time(), self.published
        command = [program("prime-orchestrator"), "backup", "--config", self.net.folder / "run.toml", path]
        # It fails, and says so, if it meets a kill of PostgreSQL.
        self.net.wait_for(lambda: subprocess.run(command, capture_output=True).returncode == 0, seconds=120)
        self._backups.append((path, began, published))
        self.note(f"made {path.name}")

    def restore(self, *others):
        """The last backup, as hosting.md says. The supervisor is held meanwhile, and then starts the dead again."""
        backup, backed_up_at, published = self._backups[-1]
        victims = [self.process(name) for name in ("orchestrator", *others)]
        with self.frozen(psutil.Process(self.net.process.pid)):
            self._end([*victims, *victims[0].children()])
            steps = range(published, self.published + 3)  # the trainer may be publishing one, and learning the next
            lost = Restore(backed_up_at, time.time(), steps, self.origin.versions(), trained_groups(self.net))
            self.harm.restores.append(lost)
            if url := postgres_url(self.net):
                flags = ["--clean", "--if-exists", "--single-transaction", "--dbname", url]
                subprocess.run(["pg_restore", *flags, backup], check=True)
            else:
                store = self.net.folder / "run" / "orchestrator" / "store.sqlite"
                for path in store.parent.glob("store.sqlite*"):
                    path.unlink()
                shutil.copyfile(backup, store)
        self.count("restore", "database", f"from {backup.name}, {time.time() - backed_up_at:.0f} s old, {steps}")

    def play(self, rounds, steps_between=1):
        """A round's faults overlap. The run must then move on, so the next also meets a run that is making progress."""

        def strike(fault, delay_seconds):
            time.sleep(delay_seconds)
            fault.play(self)

        for faults in rounds:
            with ThreadPoolExecutor(len(faults)) as threads:
                list(threads.map(strike, faults, [self.random.uniform(0, 2) for _ in faults]))
            self.wait_for_steps(steps_between)

    def wait_for_steps(self, count):
        began, first = time.monotonic(), self.net.wait_for(lambda: self.net.api("status"))
        goal = min(self.published + count, first["steps"])
        try:
            self.net.wait_for(lambda: ((self.net.api("status") or {}).get("policy_version") or 0) >= goal)
        except AssertionError as error:
            raise AssertionError(f"Step {goal} never came. The pool says: {self.net.api('health')}") from error
        self.note(f"step {goal} after {time.monotonic() - began:.1f} s")
