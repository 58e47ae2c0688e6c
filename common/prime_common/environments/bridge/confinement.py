"""What a sidecar can see and reach."""

import os
from pathlib import Path
from typing import Literal

from prime_common.environments.bridge.settings import VerifiersSettings
from prime_common.environments.sandbox.meter import SCRATCH
from prime_common.environments.sandbox.process import VARIABLES, start_command

# To "set up" is to write to its home folder. To "fetch" is to do so with the machine's network.
Purpose = Literal["run", "set up", "fetch"]

# Never a whole prefix: a wallet may lie in /usr/src/app or /usr/local/etc, or at the top of a venv.
_INSTALLED = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_SYSTEM = ("/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs", "/etc/hosts")
_FOR_FETCHING = ("HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")


def confine(settings: VerifiersSettings, purpose: Purpose) -> list[str]:
    """bubblewrap's command, up to its filter and its program.

    The venv is never writable. This side reads it, and the next installation runs its files outside the sandbox.
    """
    command = [*start_command(), "--dev", "/dev", "--proc", "/proc"]
    for scratch in SCRATCH:
        command += ["--size", str(settings.memory_bytes), "--tmpfs", scratch]
    paths = [Path(prefix, part) for prefix in ("/usr", "/usr/local") for part in _INSTALLED] + [*map(Path, _SYSTEM)]
    # The venv's interpreter is a link into an installation, perhaps by way of other links.
    config = dict(line.partition(" = ")[::2] for line in (settings.venv / "pyvenv.cfg").read_text().splitlines())
    paths += [settings.python.resolve().parents[1] / part for part in ("bin", "lib", "lib64")]
    paths += [Path(config["home"]), Path(config["home"]).with_name("lib")]
    paths += [settings.venv / part for part in (*_INSTALLED, "pyvenv.cfg")]
    if purpose == "fetch":
        command.append("--share-net")
        paths += map(Path, ("/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/pki"))
    for place, path in enumerate(paths):
        if not any(map(path.is_relative_to, paths[:place])):
            command += ["--ro-bind-try", str(path), str(path)]
    command += ["--ro-bind" if purpose == "run" else "--bind", str(settings.home), str(settings.home)]
    command += ["--ro-bind", str(Path(__file__).with_name("inside")), "/sidecar/inside"]
    return [*command, "--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


def choose_variables(settings: VerifiersSettings, purpose: Purpose) -> dict[str, str]:
    variables = VARIABLES | {
        "PATH": f"/tmp/bin:{settings.python.parent}:/usr/bin:/bin",
        "HOME": "/tmp/home" if purpose == "run" else str(settings.home),
        "USER": "sandbox",
        "PYTHONPATH": "/sidecar",
    }
    if purpose == "fetch":
        return variables | {name: os.environ[name] for name in _FOR_FETCHING if name in os.environ}
    return variables | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
