from importlib.resources import files
from pathlib import Path

import pytest

from prime_common.environments import Prompter, read_problems
from prime_validator.calibration.fitting import fit
from prime_validator.calibration.measuring import collect_samples
from tests.support.tiny import cached_tiny_model

TINY_TASK = Path(str(files("prime_devnet") / "tasks" / "tiny.jsonl"))


@pytest.fixture(scope="session")
def tiny_calibration():
    prompts = list(map(Prompter(cached_tiny_model()).encode, read_problems(TINY_TASK)))
    return fit([collect_samples(cached_tiny_model(), prompts, temperature=1.0, group_size=8, max_tokens=12)])
