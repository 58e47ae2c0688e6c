"""Stands in for uv, with which verifiers 0.4 installs each script's packages. Here they must be in the venv already."""

import re
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path


def _fold(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def main(words: list[str]) -> str | None:
    if "--help" in words:
        print("--script")
    elif words[:3] == ["python", "find", "--script"]:
        print(sys.executable)
    elif words[:2] == ["sync", "--script"]:
        block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", Path(words[2]).read_text())
        wanted = tomllib.loads(re.sub(r"(?m)^#", "", block[1]) if block else "").get("dependencies", [])
        installed = {_fold(each.name) for each in distributions()}
        if missing := [each for each in wanted if ";" not in each and _fold(each) not in installed]:
            return f"A script needs {', '.join(missing)}. Add that to the source's `packages`, and set it up again."
    else:
        return f"The sidecar has no network, so it cannot run: uv {' '.join(words)}"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
