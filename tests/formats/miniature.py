"""A pool's folder, opened with the product's own parts in one process. Its keys are public: never fund them."""

import json
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
from blake3 import blake3
from typer.testing import CliRunner

from prime_common import shardcast
from prime_common.environments import Prompter
from prime_common.p2p import frames as wire
from prime_common.protocol.messages import GetAdminState, GiveOrder
from prime_common.protocol.signing import Key, hash_bytes, unhex
from prime_common.runtime.config import load_section
from prime_node.cli import app as worker_app
from prime_orchestrator.admin.orders import Admin
from prime_orchestrator.api.feed import Feed
from prime_orchestrator.api.process import serve_api
from prime_orchestrator.context import group_files
from prime_orchestrator.daemon import open_context, read_run
from prime_orchestrator.duties import Duties
from prime_orchestrator.episodes.conductor import Conductor
from prime_orchestrator.leasing.prompts import Prompts
from prime_orchestrator.peers.router import Router
from prime_orchestrator.runs import publish_run
from prime_orchestrator.settings import OrchestratorSettings
from prime_orchestrator.store.database import Database
from prime_trainer.cli import app as trainer_app
from prime_trainer.cli import options
from prime_trainer.evaluating.playing import open_environment
from prime_trainer.learning.checkpoints import Checkpoints
from prime_trainer.learning.learner import Learner
from prime_trainer.preparing import read_prepared_rules
from tests.support.islands import Archipelago
from tests.support.training import ALONE

VALIDATORS = ("validator-1", "validator-2")
PASSWORD = "fixture"
NEXT_TOKEN_RUNS = ("sft", "pretrain", "island")


def key(name):
    return Key(unhex(hash_bytes(f"prime-swarm fixture {name}".encode())))


def read_job(folder, config="run.toml"):
    job = options.read_job(folder / config)
    read_prepared_rules(job, key("trainer"))
    return job


def documents_path(folder):
    """The store with the pool's documents. Without a charter, it is that of the weights."""
    return folder / ("run/orchestrator/origin" if (folder / "run/charter.json").exists() else "run/origin")


def weights_path(folder):
    """The worker's cache."""
    (path,) = folder.glob("worker/weights*")
    return path


def read_checkpoint(job):
    """What a learner holds once it has resumed."""
    learner = Learner(job.run.base_model_path, job.settings, job.rules.temperature, job.run.seed, ALONE)
    Checkpoints(job.run.dir / "trainer/checkpoints", job.rules.hash(), ALONE).restore(learner)
    tensors = b"".join(name.encode() + tensor.numpy().tobytes() for name, tensor in sorted(learner.tensors().items()))
    return {"step": learner.step, "updates": learner.updates, "tensors": blake3(tensors).hexdigest()}


def run_worker(folder, rpc_url, *arguments):
    """The JSON that a `prime-worker` command prints."""
    place = ["--state-dir", str(folder / "worker"), "--rpc-url", rpc_url, "--json"]
    result = CliRunner().invoke(worker_app, [*arguments, *place], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_trainer(name, steps):
    """Runs the config of that name in the current folder, and gives its metrics. `island` pre-trains."""
    arguments = [name.replace("island", "pretrain"), "--config", f"{name}.toml", "--steps", str(steps)]
    with Archipelago() if name == "island" else nullcontext() as sea:
        variables = sea and {"PRIME_ISLANDS_LIGHTHOUSE": sea.place}
        result = CliRunner().invoke(trainer_app, arguments, env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return read_lines(Path(name, "metrics.jsonl"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Pool:
    """An orchestrator whose peers are played by the caller. `frames` keeps the longest exchange of each kind."""

    def __init__(self, config, chain, store, clock, environment=None):
        job = read_job(config.parent, config.name)
        settings = load_section(config, "orchestrator", OrchestratorSettings)
        run = replace(read_run(chain, key("operator"), job.run, settings), started_at=clock())
        prompter, origin = Prompter.for_data(job.run.base_model_path, job.data), shardcast.Store(run.origin_path)
        prompts = Prompts(job.dataset, prompter, job.data.budgets, job.rules.max_prompt_tokens)
        self.context = open_context(store, run, chain, job.dataset.digest, clock)
        assert self.context.run is run
        publish_run(origin, run)
        self.router = Router(self.context, prompts)
        self.duties = Duties(self.context, origin)
        self.conductor = environment and Conductor(self.context, prompts, self.router.policy, environment)
        self.frames = {}

    def conduct(self):
        """Begins groups of episodes, and answers the turns that have come in."""
        while self.conductor:
            self.conductor.conduct_episodes()
            if not self.conductor.wait(60):
                return

    def follow_cases(self):
        self.duties.watcher.read_cases()
        self.duties.watcher.follow_cases()

    def announce_cases(self):
        self.duties.watcher.read_cases()
        self.duties.announcer.announce_cases()

    def call(self, name, request):
        asked = wire.pack(request)
        server = (
            Admin(self.context, self.duties.monitor) if isinstance(request, GetAdminState | GiveOrder) else self.router
        )
        answered = wire.pack(server.handle(key(name).address, wire.unpack_request(asked)))
        kind, exchange = type(request).__name__, [asked.decode(), answered.decode()]
        self.frames[kind] = max(exchange, self.frames.get(kind, []), key=lambda frames: sum(map(len, frames)))
        return wire.unpack_reply(request, answered)

    def link(self, name):
        return _Link(partial(self.call, name))

    def get(self, paths):
        self.duties.watcher.read_cases()
        with (
            serve_api(Feed(self.context, self.duties.watcher, self.duties.monitor), "127.0.0.1", 0) as port,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as api,
        ):
            return {path: api.get(path).raise_for_status().json() for path in paths}


class _Link:
    def __init__(self, call):
        self.call = call

    def call_until(self, request, stop):
        return self.call(request)


@contextmanager
def open_pool(folder, chain, clock=time.time, config="run.toml"):
    job = read_job(folder, config)
    (job.run.pool_path / "orchestrator").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        url = f"sqlite:///{job.run.pool_path}/orchestrator/store.sqlite"
        store = stack.enter_context(closing(Database(url, group_files(job.run))))
        environment = job.rules.episodes and stack.enter_context(open_environment(job, job.run.base_model_path))
        yield Pool(folder / config, chain, store, clock, environment)
