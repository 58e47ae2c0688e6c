import pytest

from prime_common.environments import read_problems, write_problems
from tests.support.tiny import tiny_model  # noqa: F401
from tests.support.training import DEVNET, Swarm, prepare_job, train, write_config

SHORT = {"run": {"steps": 5, "groups_per_step": 4}, "data": {"held_out": 8}}
RECIPE = {"optimizer_steps": 2, "warmup_steps": 4, "checkpoint_every": 2, "row_tokens": 100}


@pytest.fixture(scope="session")
def short_config(tiny_model):  # noqa: F811
    """Writes the settings of a five-step run that uses the whole recipe."""

    def write(folder, **changes):
        sections = SHORT | {"trainer": RECIPE}
        return write_config(folder, tiny_model, **{name: own | changes.get(name, {}) for name, own in sections.items()})

    return write


@pytest.fixture(scope="session")
def recorded(short_config, tmp_path_factory):
    """The network's side of one unbroken short run. Do not write to its folder."""
    swarm = Swarm(prepare_job(short_config(tmp_path_factory.mktemp("recorded"))), lag=1)
    assert train(swarm.job, swarm)
    return swarm


@pytest.fixture
def finished(recorded):
    return recorded.job.run.dir.parent / "run.toml"


@pytest.fixture
def problems(tmp_path):
    write_problems(tmp_path / "some.jsonl", read_problems(DEVNET / "tasks/tiny.jsonl")[::10])
    return tmp_path / "some.jsonl"
