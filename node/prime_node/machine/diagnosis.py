"""One line of `prime-worker check`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    name: str
    ok: bool
    detail: str
    fix: str = ""  # empty when it passes

    def describe(self) -> str:
        return f"{self.name}: {self.detail}. {self.fix}"


def diagnose(name: str, ok: bool, detail: str, fix: str) -> Diagnosis:
    return Diagnosis(name, ok, detail, "" if ok else fix)
