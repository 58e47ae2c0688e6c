"""Fresh virtual environments, away from the checkout. Installing them takes minutes and needs a package index."""

import json
import re
import shutil
import signal
import subprocess
import tomllib
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import psycopg
import pytest

from prime_common.runtime.wallets import load_wallet
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from tests.support.chain import anvil_url, new_key  # noqa: F401
from tests.support.compose import STACKS, contain, read_stack
from tests.support.guide import Shell, guide_lines
from tests.support.installing import ROOT, THIS_TORCH, build_wheel, make_venv, pip_install, run
from tests.support.postgres import new_postgres_url  # noqa: F401
from tests.support.shardcast import free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="module")
def full_venv(tmp_path_factory, wheel):
    venv = make_venv(tmp_path_factory.mktemp("full") / "venv")
    pip_install(venv, wheel, THIS_TORCH)
    return venv


@pytest.fixture(scope="module")
def server_venv(tmp_path_factory, wheel):
    venv = make_venv(tmp_path_factory.mktemp("server") / "venv")
    pip_install(venv, "--requirement", ROOT / "deploy/requirements-server.txt")
    pip_install(venv, "--no-deps", wheel)
    return venv


def run_devnet(venv, folder):
    """A short run must train and pay. Gives where pip says that the project came from."""
    code = "import prime_common, prime_devnet; print(prime_common.__file__); print(prime_devnet.__file__)"
    paths = run(venv / "bin/python", "-c", code, cwd=folder).splitlines()
    assert [Path(path).is_relative_to(venv) for path in paths] == [True, True]
    flags = ("--steps", "2", "--workers", "1")
    print(run("env", "HF_HUB_OFFLINE=1", venv / "bin/prime-devnet", "up", "--model", "tiny", *flags, cwd=folder))
    report = json.loads((folder / ".devnet/report.json").read_text())
    assert len(report["steps"]) == 2
    assert [int(node["claimed"]) > 0 for node in report["nodes"] if not node["cheat"]] == [True]
    (origin,) = venv.glob("lib/*/site-packages/prime_swarm-*.dist-info/direct_url.json")
    return json.loads(origin.read_text())


def test_the_wheel_runs_the_tiny_devnet(full_venv, wheel, tmp_path):
    assert run_devnet(full_venv, tmp_path)["url"] == wheel.as_uri()


def test_a_command_that_needs_torch_says_so_on_a_server(server_venv, tmp_path):
    command = ["env", "-i", server_venv / "bin/prime-validator", "calibrate", "--out", "limits.json", "--gpus", "0"]
    command += ["--model", "m", "--dataset", ROOT / "deploy/prime_devnet/tasks/tiny.jsonl"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert re.fullmatch(r"error: This command needs \w+\. Install the project with its dependencies.*\n", done.stderr)


def test_the_compose_stacks_run_a_pool_whose_servers_have_no_torch(
    full_venv,
    server_venv,
    anvil_url,  # noqa: F811
    new_postgres_url,  # noqa: F811
    tmp_path,
):
    """docs/deployment.md up to `open`, and then the three stacks. Grafana and the images are left out."""
    assert "torch" not in run(server_venv / "bin/pip", "freeze", cwd=tmp_path)
    guide, volumes, deploy = tmp_path / "guide", tmp_path / "volumes", tmp_path / "deploy"
    guide.mkdir()
    shutil.copytree(ROOT / "deploy", deploy, ignore=shutil.ignore_patterns("prime_devnet", "secrets", "pool", ".env"))
    with ExitStack() as exits:
        shell = Shell(guide, anvil_url, exits)
        for line in takewhile(lambda line: " start " not in line, guide_lines(shell, new_key().address)):
            shell.run(line)
        shell.run("export PRIME_DEPLOYMENT=deployment.json; cp operator.json owner.json")
        relay_port = free_port()
        shell.run(f"prime-contracts pool set-endpoints --wallet operator.json --relay http://127.0.0.1:{relay_port}")
        stacks = fill_stacks(deploy / "compose", guide, anvil_url, relay_port)
        for role in ("validator", "worker"):
            (volumes / role).mkdir(parents=True)
            shutil.copy(guide / "deployment.json", volumes / role)
        (volumes / "postgres-socket").symlink_to(make_database(new_postgres_url()))

        def inside(stack, name, command):
            is_server = stacks[stack]["services"][name].get("build", {}).get("target") == "server"
            return contain(stacks[stack], name, command, server_venv if is_server else full_venv, volumes)

        def is_healthy(stack, name):
            kind, *words = stacks[stack]["services"][name]["healthcheck"]["test"]
            check = inside(stack, name, ["sh", "-c", *words] if kind == "CMD-SHELL" else words)
            return subprocess.run(check, capture_output=True).returncode == 0

        chain = exits.enter_context(Chain(load_deployment(guide / "deployment.json"), [anvil_url]))
        started = [("operator", name) for name in ("orchestrator", "relay", "trainer")] + [("validator", "validator")]
        for stack, name in started:
            assert not is_healthy(stack, name)
            shell.start(inside(stack, name, stacks[stack]["services"][name]["command"]))
        flags = stacks["operator"]["services"]["prometheus"]["command"]
        shell.start(inside("operator", "prometheus", ["prometheus", *flags]))
        staking = shell.start(inside("worker", "owner", ["prime-worker", "start", "--yes", "--wait"]))
        shell.wait_for(lambda: chain.nodes(1))
        stop_inside(staking)
        shell.start(inside("worker", "worker", stacks["worker"]["services"]["worker"]["command"]))
        for stack, name in [*started, ("worker", "worker")]:
            shell.wait_for(lambda: is_healthy(stack, name))  # noqa: B023

        def count(query):
            reply = httpx.get("http://127.0.0.1:9090/api/v1/query", params={"query": query}, trust_env=False)
            return len(reply.json()["data"]["result"])

        # The relay has a trained version, so every role has done its part.
        shell.wait_for(lambda: count('prime_shardcast_newest_version{job="relay"} >= 2') and chain.latest_epoch(1))
        assert count("up == 1") == 3
        subprocess.run(inside("worker", "owner", ["prime-worker", "claim"]), check=True)
        assert chain.claimed(1, load_wallet(guide / "owner.json").address) > 0
        assert not list((deploy / "compose/operator/pool").rglob("*.sqlite"))


def fill_stacks(compose, guide, rpc_url, relay_port):
    """Puts the guide's files where docs/hosting.md says."""
    member = f"PRIME_RPC_URL={rpc_url}\nPRIME_DEPLOYMENT=/data/deployment.json\n"
    pool = f"PRIME_RUN_RPC_URLS='[\"{rpc_url}\"]'\nPRIME_ORCHESTRATOR_EPOCH_SECONDS=5\n"
    pool += f"PRIME_ORCHESTRATOR_ADMIN_LISTEN=/ip4/127.0.0.1/tcp/{free_port()}\n"
    wallets = {"operator": ("orchestrator", "trainer"), "validator": ("validator",), "worker": ("owner",)}
    for stack, names in wallets.items():
        (secrets := compose / stack / "secrets").mkdir()
        for name in names:
            shutil.copy(guide / f"{name.replace('validator', 'validator-1')}.json", secrets / f"{name}.json")
            (secrets / f"{name}.password").touch()
        (secrets / "settings.env").write_text(f"OMP_NUM_THREADS=1\n{pool if stack == 'operator' else member}")
    shutil.copytree(guide / "run", compose / "operator/pool/run")
    for name in ("run.toml", "deployment.json", "problems.jsonl"):
        shutil.copy(guide / name, compose / "operator/pool")
    ports = tomllib.loads((guide / "run.toml").read_text())["orchestrator"]
    variables = {
        "API_URL": f"http://127.0.0.1:{ports['api_port']}",
        "ORIGIN_URL": f"http://127.0.0.1:{ports['origin_port']}",
        "RELAY_HOST": "127.0.0.1",
        "RELAY_PORT": str(relay_port),
    }
    stacks = {stack: read_stack(compose / stack, **variables) for stack in STACKS}
    # No service may fall back on the public URL.
    for services in (stack["services"] for stack in stacks.values()):
        for name in {"orchestrator", "trainer", "validator", "worker", "owner"} & set(services):
            assert rpc_url in str(services[name]["environment"])
    return stacks


def make_database(url):
    """The user and the database that the PostgreSQL image would make. Gives the socket's folder."""
    folder = urlsplit(url).query.removeprefix("host=")
    Path(folder).chmod(0o755)
    with psycopg.connect(host=folder, user="test", dbname="postgres", autocommit=True) as connection:
        connection.execute("CREATE USER prime")
        connection.execute("CREATE DATABASE prime OWNER prime")
    return folder


def stop_inside(bubblewrap):
    """Ctrl-C, which bubblewrap does not pass on."""
    (inner,) = psutil.Process(bubblewrap.pid).children()
    inner.send_signal(signal.SIGINT)
    assert bubblewrap.wait(120) == 0


def test_a_git_url_runs_the_tiny_devnet(full_venv, tmp_path):
    """Installs the last commit. It comes last, because it takes the wheel's place among the same dependencies."""
    run(full_venv / "bin/pip", "uninstall", "--yes", "prime-swarm", cwd=tmp_path)
    pip_install(full_venv, f"git+{ROOT.as_uri()}", THIS_TORCH)
    commit = run("git", "-C", ROOT, "rev-parse", "HEAD", cwd=tmp_path).strip()
    assert run_devnet(full_venv, tmp_path)["vcs_info"]["commit_id"] == commit
