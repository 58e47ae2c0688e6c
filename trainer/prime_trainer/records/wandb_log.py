"""A run's metrics in Weights & Biases. The library's own variables, such as WANDB_ENTITY and WANDB_MODE, apply."""

import secrets
from collections.abc import Mapping

from prime_common.errors import FatalError, PrimeError
from prime_common.runtime.config import Settings
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_trainer.settings import TrainerSettings

_PRIVATE = {"dir", "deployment", "rpc_urls", "calibration"}  # an RPC URL may hold an API key


def open_wandb(run: RunSettings, settings: TrainerSettings, **sections: Settings) -> "WandbLog | None":
    return WandbLog(run, settings, sections) if settings.wandb_project else None


class WandbLog:
    def __init__(self, run: RunSettings, settings: TrainerSettings, sections: Mapping[str, Settings]) -> None:
        try:
            import wandb
        except ImportError:
            raise FatalError("[trainer] wandb_project needs an extra package: pip install '.[wandb]'") from None
        folder = run.dir / "wandb"
        folder.mkdir(parents=True, exist_ok=True)
        # A restarted trainer goes on in the same run.
        if not (id_path := folder / "run-id.txt").is_file():
            write_atomically(id_path, secrets.token_hex(8).encode())
        config = {
            "run": run.model_dump(mode="json", exclude=_PRIVATE),
            **{name: section.model_dump(mode="json") for name, section in sections.items()},
            "trainer": settings.model_dump(mode="json"),
        }
        try:
            self._run = wandb.init(
                project=settings.wandb_project,
                id=id_path.read_text(),
                resume="allow",
                dir=run.dir,
                config=config,
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise PrimeError(
                f"Weights & Biases did not start ({type(error).__name__}). "
                "Check [trainer] wandb_project, and run `wandb login` or set WANDB_MODE=offline."
            ) from None
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()
