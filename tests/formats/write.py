"""Freezes what this release stores and offers: python -m tests.formats.write [FOLDER]

Run it once for each release, before tagging. Unless FOLDER is elsewhere, it also records the contracts' build.
The folder and the build of a release that is out are never changed.
"""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import chdir, closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

from torch.distributed.checkpoint import state_dict_saver

from prime_common.runtime.interpreter import configure_interpreter
from prime_common.runtime.logs import configure_logs
from prime_common.runtime.wallets import create_key_file
from prime_common.shardcast import Store
from prime_contracts.build.compiler import record_release
from prime_contracts.transactions.journal import journal_root
from prime_devnet.plan import Plan, save_plan
from tests.formats.inputs import write_dense_inputs, write_episode_inputs
from tests.formats.miniature import NEXT_TOKEN_RUNS, PASSWORD, key, open_pool, read_checkpoint, run_trainer, run_worker
from tests.formats.playing import CheatedPlayers
from tests.formats.playing_episodes import EpisodePlayers
from tests.formats.surface import ROOT, read_surface
from tests.support.chain import embedded_chain

RELEASES = Path(__file__).parent / "releases"
_ROUTES = (
    *("status", "pool", "steps", "curve", "nodes", "reasons", "cases", "epochs", "payments?epoch=1", "submissions"),
    *("runs", "validators", "epochs/1"),
)
_PLAN = {"model": "tiny", "steps": 3, "seed": 1, "workers": 1, "cheaters": ("resample",), "ports": {"api": 20_000}}
# Locks, scratch copies, and outputs that nothing reads again.
_LEFT_OUT = ("__pycache__", "*.lock", ".latest", "staging", "tensorboard", "*.svg")


def write_release(target):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), relative_checkpoints():
        write_dense_pool()
        write_runs_without_a_pool()
        Path("episodes").mkdir()
        with chdir("episodes"):
            write_episode_pool()
        write_json("surface.json", read_surface())
        for database in Path().rglob("*.sqlite"):
            shrink(database)
        left_out = shutil.ignore_patterns(*_LEFT_OUT)
        shutil.copytree(scratch, target, symlinks=True, ignore=left_out, copy_function=shutil.copyfile)
    for path in sorted(target.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()  # as git would
        elif path.is_file() and any(place.encode() in path.read_bytes() for place in (scratch, str(ROOT))):
            sys.exit(f"{path} holds a path of this machine. Mend this script, delete {target} and run it again.")


def write_dense_pool():
    write_dense_inputs()
    save_plan(Path(), Plan(**_PLAN))
    expected = {"keystore": create_key_file(Path("keystore.json"), PASSWORD).address}
    with own_chain() as dev:
        players = CheatedPlayers(dev.chain)
        players.join(dev)
        with players.serving():
            players.play()
        expected |= observe(dev, players)
        (journal,) = journal_root().glob(f"*/{key('operator').address}.json")
        shutil.copytree(journal.parent, Path("transactions", journal.parent.name), ignore=_other_keys)
        shutil.copytree(journal_root() / "proofs", "transactions/proofs")
    write_json("expected.json", expected)
    write_json("frames.json", players.pool.frames)


def write_episode_pool():
    write_episode_inputs()
    with own_chain() as dev:
        players = EpisodePlayers(dev.chain)
        players.join(dev, "first.toml")
        players.play()
        write_json("expected.json", observe(dev, players))
    write_json("frames.json", players.pool.frames)


def write_runs_without_a_pool():
    """Each stops after two steps. The losses are those of step 4 of a run that never stopped."""
    run_trainer("local", steps=2)
    losses = {}
    for name in NEXT_TOKEN_RUNS:
        losses[name] = run_trainer(name, steps=4)[-1]["loss"]
        shutil.rmtree(name)
        run_trainer(name, steps=2)
    write_json("fourth-losses.json", losses)


def relative_checkpoints():
    """torch writes a checkpoint's path into it."""
    save = state_dict_saver.save

    def save_here(tensors, checkpoint_id, **options):
        return save(tensors, checkpoint_id=checkpoint_id.relative_to(Path.cwd()), **options)

    return patch.object(state_dict_saver, "save", save_here)


@contextmanager
def own_chain():
    with embedded_chain(Path()) as dev:
        # Whoever forgets to name the test's own chain reaches no other.
        dev.chain.deployment = dev.deployment.model_copy(update={"rpc_urls": ("https://rpc.invalid",)})
        dev.chain.deployment.write(dev.deployment_path)
        yield dev


def write_json(name, content):
    Path(name).write_text(json.dumps(content, indent=1) + "\n")


def observe(dev, players):
    """What the release makes of its own files after a restart."""
    now, origin = time.time(), Store(players.job.run.store_path)
    with open_pool(Path(), dev.chain, lambda: now) as pool:
        answers = pool.get(f"/v1/{route}" for route in _ROUTES)
    status = run_worker(Path(), dev.url, "status")
    del status["warnings"]  # their wording may change
    return {
        "time": now,
        "versions": [origin.manifest(number).content_hash for number in origin.versions()],
        "checkpoint": read_checkpoint(players.job),
        "api": answers,
        "worker_status": status,
    }


def _other_keys(_, names):
    return [name for name in names if name.startswith("0x") and key("operator").address not in name]


def shrink(database):
    """Most tables hold a few rows, so smaller pages save two thirds of the file."""
    with closing(sqlite3.connect(database)) as db:
        db.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 512; VACUUM; PRAGMA journal_mode = WAL;")


def main():
    target = Path(sys.argv[1]).resolve() if sys.argv[1:] else RELEASES.resolve() / version("prime-swarm")
    if target.exists():
        sys.exit(f"{target} exists. Raise the version or, if that release is not out yet, delete the folder.")
    os.environ.setdefault("PRIME_LOG_LEVEL", "error")
    configure_interpreter()
    configure_logs()
    write_release(target)
    print(f"Wrote {target}")
    if target.parent == RELEASES.resolve():
        print(f"Wrote {record_release(target.name)}")


if __name__ == "__main__":
    main()
