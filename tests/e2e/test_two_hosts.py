"""The trainer and the orchestrator in folders that have nothing in common, set up as docs/hosting.md says.

The trainer leaves its evaluations to `prime-trainer examine`.
"""

import json
import shutil
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import httpx
import pytest

from prime_common.shardcast import Store, content_hash
from prime_contracts.client import Chain
from prime_devnet.layout import Layout
from prime_devnet.network import Network
from prime_devnet.plan import Plan, choose_ports
from prime_devnet.supervisor import Supervisor
from prime_devnet.view import View
from prime_devnet.watching import Watch

STEPS = 22  # two full checkpoints after the first
SETTINGS = "[run]\ngroups_per_step = 2\n[trainer]\nlearning_rate = 1e-5\n[orchestrator]\nepoch_seconds = 5\n"


class TwoHosts(Layout):
    """The orchestrator keeps the devnet's folder, with only what the operator copies there."""

    @property
    def trainer_host(self):
        return self.folder.with_name("trainer-host")

    @property
    def port_names(self):
        return [*super().port_names, "trainer", "examiner.metrics"]

    def roles(self, pool_id):
        self.trainer_host.mkdir()
        run = (self.folder / "run").rename(self.trainer_host / "run")
        for path in (self.config, self.deployment):
            shutil.copy(path, self.trainer_host)
        shutil.copytree(
            run / "base-model", self.folder / "run/base-model", ignore=shutil.ignore_patterns("*.safetensors")
        )
        for name in ("rules.json", "charter.json"):
            shutil.copy(run / name, self.folder / "run")
        orchestrator, trainer, *others = super().roles(pool_id)
        trainer.command = [
            part.replace(str(self.config), str(self.trainer_host / "run.toml")) for part in trainer.command
        ]
        trainer.environment["PRIME_TRAINER_ORIGIN_PORT"] = str(self.plan.ports["trainer"])
        trainer.environment |= {"PRIME_TRAINER_EVAL_APART": "true", "PRIME_TRAINER_EVAL_EVERY": "5"}
        command = ["examine" if part == "start" else part for part in trainer.command]
        examiner = replace(trainer, name="examiner", command=command, metrics_port=self.plan.ports["examiner.metrics"])
        return [orchestrator, trainer, examiner, *others]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_run_finishes_through_a_missing_setting_and_a_kill_of_each_side(tmp_path):
    (tmp_path / "run.toml").write_text(SETTINGS)
    plan = Plan(config=str(tmp_path / "run.toml"), model="tiny", steps=STEPS, workers=1, cheaters=())
    layout = TwoHosts(tmp_path / "net", plan, None)
    layout = replace(layout, plan=plan.model_copy(update={"ports": choose_ports({}, layout.port_names)}))
    with ExitStack() as stack:
        supervisor = stack.enter_context(Supervisor(layout.folder / "logs", layout.environment()))
        network = Network(layout, supervisor, stack.enter_context(View(layout)), threading.Event())
        chain = stack.enter_context(Chain(network.start(), [layout.rpc_url]))
        api = stack.enter_context(httpx.Client(base_url=layout.url("api"), trust_env=False))
        orchestrator, trainer, examiner = supervisor.children[1:4]

        def wait_for(holds):
            deadline = time.monotonic() + 600
            while time.monotonic() < deadline:
                network.restart_dead()
                try:
                    if holds(api.get("/v1/health").raise_for_status().json()):
                        return
                except httpx.HTTPError:
                    pass  # it is starting
                time.sleep(0.25)
            pytest.fail(f"timed out: see {layout.folder / 'logs'}")

        wait_for(lambda health: any("trainer_url is not set" in cause["text"] for cause in health["causes"]))
        orchestrator.environment["PRIME_ORCHESTRATOR_TRAINER_URL"] = layout.url("trainer")
        for child, version in ((orchestrator, 4), (trainer, 9), (orchestrator, 10), (examiner, 11)):
            child.process.kill()
            wait_for(lambda health, goal=version: (health["policy_version"] or 0) >= goal)
        wait_for(lambda health: health["state"] == "finished")
        assert examiner.process.wait(60) == trainer.process.wait(60) == 0
        network.finish(Watch(api, chain))
        scores = json.loads((layout.folder / "report.json").read_text())["eval"]
        assert scores["before"] > 0 and scores["after"] > 0
        assert not any(child.failed_at for child in supervisor.children)

    ours, theirs = Store(layout.folder / "run/origin"), Store(layout.trainer_host / "run/origin")
    assert content_hash(layout.trainer_host / "run/final-model") == ours.manifest(STEPS).content_hash
    assert theirs.versions() == [20, 21, 22]
    assert len(list(layout.trainer_host.glob("run/trainer/evaluations/*.json"))) > 2
    assert 0 not in ours.versions()
    assert not (layout.folder / "run/trainer").exists() and not (layout.trainer_host / "run/orchestrator").exists()
