import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from prime_common.runtime.interpreter import configure_interpreter

configure_interpreter()
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder with the GSM8K and HumanEval files, which are not part of the project."""
    folder = os.environ.get("PRIME_TEST_DATA")
    if not folder:
        pytest.skip("PRIME_TEST_DATA does not name the folder with the public test sets")
    return Path(folder) / "data" if (Path(folder) / "data").is_dir() else Path(folder)


def pytest_collection_modifyitems(items):
    """Files of short tests go last, so that processes which run side by side end together."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/common/"))


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all that the test files have imported, for half a second
