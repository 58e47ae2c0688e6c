"""One part's process: start.py PART cpu|cuda FOLDER"""

import json
import sys
from pathlib import Path
from types import ModuleType


def main(name, device_class, folder):
    # Our `tests` has no __init__.py, so any installed package of that name would hide it.
    sys.modules["tests"] = ModuleType("tests")
    sys.modules["tests"].__path__ = [str(Path(__file__).resolve().parents[2])]

    def record(**findings):
        with Path(folder, f"{name}.jsonl").open("a") as file:
            print(json.dumps(findings), file=file)

    try:
        from tests.gpu.report.stand_ins import import_documents

        stood_in = import_documents()
        from tests.gpu.report.parts import PARTS, Setting

        if name == "machine":
            record(stand_ins=stood_in)
        PARTS[name](Setting(device_class, Path(folder)), record)
    except Exception as error:
        record(error=f"{type(error).__name__}: {error!s:.500}")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
