"""Which kind of run a `[run] dir` holds. Another kind would take its base model and checkpoints for its own."""

from enum import StrEnum

from prime_common.errors import PrimeError
from prime_common.runtime.run import RunSettings

LOCAL_STATE = "trainer/local.json"
SUPERVISED_MARK = "trainer/run-hash.txt"  # empty until the run's data has been read
ELSEWHERE = "Choose another folder, with [run] dir or PRIME_RUN_DIR."


class RunKind(StrEnum):
    POOL = "a pool's run"
    LOCAL = "a run of `prime-trainer local`"
    SUPERVISED = "a run of `prime-trainer sft` or `pretrain`"


def refuse_other_kinds(run: RunSettings, *allowed: RunKind) -> None:
    marks = {
        RunKind.POOL: run.rules_path,
        RunKind.LOCAL: run.dir / LOCAL_STATE,
        RunKind.SUPERVISED: run.dir / SUPERVISED_MARK,
    }
    for kind, mark in marks.items():
        if kind not in allowed and mark.exists():
            raise PrimeError(f"{run.dir} holds {kind}. {ELSEWHERE}")
