"""Builds the Dockerfile's two images with buildah, and runs them as their own user on a network of loopback alone.

PRIME_TEST_BUILD_FLAGS adds flags to `buildah build`. The images stay in buildah's store, as the next run's cache.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from prime_common.runtime.wallets import load_wallet
from tests.support.installing import ROOT, run
from tests.support.namespaces import Host, NotPermitted

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

BASE = re.search(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
USER = 10001


class Container:
    """A container of one of the Dockerfile's targets. Its commands get `data` as their /data."""

    def __init__(self, target, data, exits):
        self._data, self._exits = data, exits
        image = f"localhost/prime-swarm-test:{target}"
        flags = shlex.split(os.environ.get("PRIME_TEST_BUILD_FLAGS", ""))
        self._buildah("build", "--pull=never", "--layers", *flags, "--target", target, "--tag", image, ROOT)
        self._name = self._buildah("from", "--pull=never", image).strip()
        exits.callback(self._buildah, "rm", self._name)

    def _buildah(self, *words):
        return run("buildah", *words, cwd=self._data.parent)

    def _words(self, line, volume=True):
        mounts = ["--volume", f"{self._data}:/data"] if volume else []
        limits = ["--cap-drop", "ALL", "--network", "host"]
        return ["run", *limits, *mounts, self._name, "--", "sh", "-ec", line]

    def run(self, line, volume=True):
        return self._buildah(*self._words(line, volume))

    def start(self, line):
        service = self._exits.enter_context(subprocess.Popen(["buildah", *self._words(f"exec {line}")]))
        self._exits.callback(service.terminate)


@pytest.fixture
def host():
    if not shutil.which("buildah"):
        pytest.skip("buildah is not installed")
    if subprocess.run(["buildah", "inspect", "--type", "image", BASE], capture_output=True).returncode:
        pytest.skip(f"the base image is not in buildah's store: run `buildah pull {BASE}`")
    with ExitStack() as exits:
        try:
            made = exits.enter_context(Host())
        except NotPermitted as refusal:
            pytest.skip(str(refusal))
        yield made


def test_the_full_image_runs_the_tiny_devnet_and_the_server_image_serves_its_pool(host, tmp_path):
    (data := tmp_path / "data").mkdir()
    os.chown(data, USER, USER)
    with ExitStack() as exits:
        server, full = Container("server", data, exits), Container("full", data, exits)
        exits.enter_context(host.inside())
        for container in (server, full):
            assert container.run("touch written; id -u; pwd", volume=False).split() == [str(USER), "/data"]
        assert "torch" not in server.run("pip freeze")

        print(full.run("prime-devnet up --model tiny --steps 2 --workers 1 --dir /data/net"))
        report = json.loads((data / "net/report.json").read_text())
        assert len(report["steps"]) == 2
        assert [int(node["claimed"]) > 0 for node in report["nodes"] if not node["cheat"]] == [True]

        ports = json.loads((data / "net/plan.json").read_text())["ports"]
        url = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        publisher = f"--publisher {load_wallet(data / 'net/wallets/trainer.key').address}"
        wait_for = "curl --silent --show-error --retry 120 --retry-delay 1 --retry-all-errors"
        full.start(f"python -m prime_devnet.chain --port {ports['chain']} --dir net/chain")
        server.run(f"{wait_for} {url['chain']}")
        server.run(f"prime-contracts verify --deployment net/deployment.json --rpc-url {url['chain']}")
        orchestrator = "prime-orchestrator start --config net/run.toml --wallet net/wallets/orchestrator.key"
        server.start(f"env PRIME_RUN_RPC_URLS='[\"{url['chain']}\"]' {orchestrator}")
        assert server.run(f"{wait_for} --fail {url['api']}/readyz") == "ok"
        relay = f"--upstream {url['origin']} --store relay --port {ports['relay']}"
        server.start(f"prime-shardcast relay {relay} {publisher}")
        print(server.run(f"prime-shardcast fetch --from {url['relay']} --into weights {publisher} --wait-seconds 120"))
        assert list((data / "weights").rglob("*.safetensors"))
