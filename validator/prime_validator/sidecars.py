"""The verifiers environments that a run's rules name, in the validator's state folder."""

import json
from collections.abc import Sequence
from pathlib import Path

from prime_common.environments.bridge.installation import NotSetUp, install, load_once, read_pin
from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.bridge.sidecar import Sidecar
from prime_common.errors import FatalError, PrimeError
from prime_common.protocol.rules import MAX_CALL_SECONDS, Rules, VerifiersPin

_SLACK = 2  # what was just in time on the operator's machine must not be too late on a slower one


def locate_venv(pin: VerifiersPin, state_dir: Path) -> Path:
    """A later run with the same package finds it there, whatever its arguments."""
    return state_dir / "sidecars" / f"{pin.package}-{pin.package_version}-verifiers-{pin.version}"


def find_sidecars(rules: Rules, state_dir: Path) -> list[VerifiersSettings]:
    """Raises FatalError unless each is installed as the rules say, and loads. It installs nothing."""
    found = [_compare(pin, state_dir) for pin in _list_pins(rules)]
    for settings in found:
        Sidecar(settings).close()
    return found


def set_up_sidecars(
    rules: Rules, state_dir: Path, packages: Sequence[str], name: str | None, fetch: bool
) -> tuple[VerifiersPin, ...]:
    """Installs only `packages`, as the owner typed them. Gives the environments that they hold."""
    if not (pins := _list_pins(rules)):
        raise PrimeError("A validator of this run needs no verifiers environment, so there is nothing to set up.")
    venvs = {locate_venv(pin, state_dir) for pin in pins if name in (None, pin.name)}
    if len(venvs) != 1 or not packages:
        choice = "" if len(venvs) == 1 else ", and one environment as --name"
        raise PrimeError(
            "\n".join(["The run's rules name:", *(f"  {describe_pin(pin)}, args {pin.args[:300]}" for pin in pins)])
            + f"\nAsk the operator where the package is from. Then give it as pip takes it{choice}. "
            "Installing runs the package's code as you, outside the sandbox."
        )
    pins = tuple(pin for pin in pins if locate_venv(pin, state_dir) in venvs)
    install(_choose_settings(pins[0], state_dir).model_copy(update={"packages": tuple(packages)}), Path.cwd())
    for pin in pins:
        with load_once(_compare(pin, state_dir), fetch):
            pass
    return pins


def describe_pin(pin: VerifiersPin) -> str:
    return f"{pin.name}: package {pin.package} {pin.package_version}, code {pin.code[:12]}, verifiers {pin.version}"


def _list_pins(rules: Rules) -> tuple[VerifiersPin, ...]:
    replayed = rules.episodes and rules.episodes.replayed
    return (rules.grading and rules.grading.verifiers) or () if replayed else ()


def _choose_settings(pin: VerifiersPin, state_dir: Path) -> VerifiersSettings:
    return VerifiersSettings(
        name=pin.name,
        version=pin.version,
        venv=locate_venv(pin, state_dir).resolve(),
        args=json.loads(pin.args),
        timeout_seconds=min(_SLACK * pin.timeout_seconds, MAX_CALL_SECONDS),
    )


def _compare(pin: VerifiersPin, state_dir: Path) -> VerifiersSettings:
    settings = _choose_settings(pin, state_dir)
    try:
        own = read_pin(settings)
        if (own.package, own.package_version, own.code) == (pin.package, pin.package_version, pin.code):
            return settings
        found = f"This machine has {describe_pin(own)}, which may give other rewards"
    except NotSetUp:
        found = f"It is not set up in {state_dir}"
    raise FatalError(
        f"The run needs the environment {describe_pin(pin)}. {found}. "
        "If you trust that package, install the operator's copy with: prime-validator env setup"
    )
