"""What needs no venv."""

import sys

import pytest
from pydantic import ValidationError

from prime_common.environments import DataSettings, Source, read_problems
from prime_common.environments.bridge.inside import uv
from prime_common.environments.bridge.installation import set_up
from prime_common.errors import PrimeError

TABLE = {"name": "game", "version": "0.3", "venv": "sidecar"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"sources": [{"verifiers": TABLE}, "problems.csv"]}, "all must be"),
        ({"sources": [{"verifiers": TABLE}] * 2}, "its own name"),
        ({"sources": [{"verifiers": TABLE, "split": "test"}]}, "no other setting"),
        ({"sources": [{"verifiers": TABLE}], "system_prompt": "Be brief."}, "remove `system_prompt`"),
        ({"sources": [{"verifiers": TABLE}], "tools": ["calculator"]}, "remove `tools`"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(data, cause):
    with pytest.raises(ValidationError, match=cause):
        DataSettings.model_validate(data)


def test_a_run_before_the_setup_names_the_command(tmp_path):
    with pytest.raises(PrimeError, match=r"game is not set up\. Run: prime-trainer env setup"):
        read_problems(Source(verifiers=TABLE | {"venv": tmp_path}))


def test_setup_installs_only_into_a_venv_of_its_own(tmp_path):
    (tmp_path / "notes.txt").touch()
    for venv, cause in ((sys.prefix, "own venv"), (tmp_path, "is not a venv")):
        with pytest.raises(PrimeError, match=cause):
            set_up(Source(verifiers=TABLE | {"venv": venv}).verifiers, tmp_path, fetch=False)


def test_a_script_names_the_packages_that_the_venv_lacks(tmp_path):
    script = tmp_path / "verify.py"
    script.write_text('# /// script\n# dependencies = [\n#   "Pytest_Timeout>=1",\n#   "absent[all]",\n# ]\n# ///\n')
    assert uv.main(["sync", "--script", str(script), "-q"]).startswith("A script needs absent[all]. Add")
