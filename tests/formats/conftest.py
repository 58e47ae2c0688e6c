import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_devnet.chain.server import serve_chain

RELEASES = Path(__file__).parent / "releases"
FROZEN = sorted(path.name for path in RELEASES.iterdir() if path.is_dir())
assert FROZEN
_UNRELEASED = pytest.param("unreleased", marks=pytest.mark.slow)
# For what release 0.1.0 could not store.
after_the_first = pytest.mark.parametrize("release", [*FROZEN[1:], _UNRELEASED], indirect=True)


@pytest.fixture(scope="session", params=[*FROZEN, _UNRELEASED])
def release(request):
    """What a release wrote. Do not write to it. `unreleased` is written now, so that the script cannot rot."""
    return RELEASES / request.param if request.param in FROZEN else request.getfixturevalue("unreleased")


@pytest.fixture(scope="session")
def unreleased(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats") / "unreleased"
    subprocess.run([sys.executable, "-m", "tests.formats.write", folder], cwd=RELEASES.parents[2], check=True)
    return folder


@pytest.fixture(scope="session")
def expected(release):
    return json.loads((release / "expected.json").read_bytes())


@pytest.fixture
def folder(release, tmp_path):
    return Path(shutil.copytree(release, tmp_path / "copy", symlinks=True))


@pytest.fixture(scope="module")
def old_chain(release, tmp_path_factory):
    """The release's contracts, replayed from its journal, with its URL. The tests of a module share it."""
    with replay_chain(release, tmp_path_factory) as chain_and_url:
        yield chain_and_url


@contextmanager
def replay_chain(stored, tmp_path_factory):
    folder = Path(shutil.copytree(stored, tmp_path_factory.mktemp("chain") / "copy", symlinks=True))
    with (
        pytest.MonkeyPatch.context() as patch,
        serve_chain(folder / "chain") as url,
        Chain(load_deployment(folder / "deployment.json"), [url]) as chain,
    ):
        patch.setenv("PRIME_TRANSACTIONS_DIR", str(folder / "transactions"))
        yield chain, url
