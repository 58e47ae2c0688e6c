"""Tests and measures a GPU in under ten minutes, with no install and no network: python tests/gpu/report

Each part runs in a process of its own, with a time limit. The report keeps whatever a part found before it failed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
# Time that a part does not use goes to the next one.
SECONDS = {"machine": 70, "tests": 150, "torch": 70, "vllm": 130, "verification": 60, "training": 60}
_LOG_CHARACTERS = 3000


def run_part(command, findings, seconds):
    """`command` appends JSON objects to the file `findings`, one a line."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, _package_folders()), os.environ.get("PYTHONPATH")])),
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    began, log = time.monotonic(), findings.with_suffix(".log")
    findings.touch()
    with log.open("wb") as output:
        options = {"stdout": output, "stderr": output, "cwd": ROOT, "env": os.environ | variables}
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    try:
        status = "failed" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        status = "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any process of vLLM's that still holds the GPU
        with suppress(subprocess.TimeoutExpired):  # a hung driver can keep a process alive
            process.wait(5)
    part = {"status": status}
    for line in findings.read_text().split("\n")[:-1]:  # a last line that was cut short has no end
        part |= json.loads(line)
    if status != "ok":
        part["log"] = log.read_text(errors="replace")[-_LOG_CHARACTERS:]
    return part | {"seconds": round(time.monotonic() - began, 1)}


def _package_folders():
    return sorted({path.parent for path in ROOT.glob("*/prime_*")})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"), help="the JSON file to write")
    parser.add_argument("--cpu", action="store_true", help="try the report itself, with a tiny model on the CPU")
    options = parser.parse_args()
    report = {"format": 1, "mode": "cpu" if options.cpu else "cuda"}
    try:
        options.out.write_text(json.dumps(report))
    except OSError as error:
        sys.exit(f"error: Cannot write {options.out}: {error.strerror}. Name another file with --out.")
    deadline, failed = time.monotonic(), False
    with tempfile.TemporaryDirectory(prefix="gpu-report-") as scratch:
        for name, seconds in SECONDS.items():
            deadline += seconds
            command = [sys.executable, HERE / "start.py", name, report["mode"], scratch]
            part = report[name] = run_part(command, Path(scratch, f"{name}.jsonl"), deadline - time.monotonic())
            options.out.write_text(json.dumps(report, indent=1) + "\n")
            print(f"{name:<14}{part['status']:<11}{part['seconds']:>6} s  {part.get('error', '')}".rstrip(), flush=True)
            failed |= part["status"] not in ("ok", "skipped")
            if name == "machine" and failed:  # every other part needs its device, or its model
                break
    print(f"Wrote {options.out}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
