"""What needs no venv."""

import sys

import pytest
from pydantic import ValidationError

from prime_common.environments import DataSettings, Source, read_problems
from prime_common.environments.bridge.inside import uv
from prime_common.environments.bridge.installation import read_pin, set_up
from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.errors import PrimeError
from prime_common.protocol.rules import VerifiersPin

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


def lay_out(venv, installer, words="cat"):
    """What an installer leaves, of which only some is the package's own."""
    packages = venv / "lib/python3.11/site-packages"
    files = {
        "game/__init__.py": "",
        "helper/words.txt": words,
        "game/__pycache__/__init__.pyc": installer,
        "../../../bin/game": installer,
        "games-2.dist-info/INSTALLER": installer,
        "games-2.dist-info/METADATA": "Name: games\nVersion: 2\n",
    }
    files |= {"games-2.dist-info/RECORD": "".join(f"{name},,\n" for name in files)}
    for name, text in (files | {"verifiers-0.3.1.dist-info/RECORD": "", "../../../home/cache": ""}).items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    return read_pin(VerifiersSettings(**TABLE | {"venv": venv, "args": {"z": 1, "a": 2}}))


def test_a_pin_covers_the_whole_package_and_nothing_of_its_installer(tmp_path):
    pin = lay_out(tmp_path / "a", "pip")
    assert (pin.package, pin.package_version, pin.args) == ("games", "2", '{"z": 1, "a": 2}')
    assert pin == lay_out(tmp_path / "b", "uv") == VerifiersPin.decode(pin.encode())
    assert pin.code != lay_out(tmp_path / "c", "pip", words="dog").code


@pytest.mark.parametrize(
    "change", [{"package": "../wallets"}, {"package_version": "1/.."}, {"args": "[]"}, {"args": '{"\x1b": 1}'}]
)
def test_rules_cannot_name_a_folder_or_write_to_a_terminal(tmp_path, change):
    with pytest.raises(ValidationError):
        VerifiersPin(**lay_out(tmp_path, "pip").model_dump() | change)


def test_a_script_names_the_packages_that_the_venv_lacks(tmp_path):
    script = tmp_path / "verify.py"
    script.write_text('# /// script\n# dependencies = [\n#   "Pytest_Timeout>=1",\n#   "absent[all]",\n# ]\n# ///\n')
    assert uv.main(["sync", "--script", str(script), "-q"]).startswith("A script needs absent[all]. Add")
