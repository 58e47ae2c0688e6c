"""`init`: a pool's keys, and the settings of its first run."""

import ipaddress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import tomlkit

from prime_common.environments import Dataset, DataSettings
from prime_common.environments.data.problems import as_source
from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.runtime.files import write_atomically
from prime_common.runtime.wallets import create_key_file, load_wallet, new_password
from prime_contracts.values import check_endpoints

Sections = dict[str, dict[str, Any]]

# The devnet's default run, which is known to learn.
_ON_CPUS: Sections = {
    "run": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "steps": 16,
        "groups_per_step": 4,
        "group_size": 8,
        "temperature": 1.0,
        "max_prompt_tokens": 256,
        "max_tokens": 12,
        "engines": ["torch"],
        "device_classes": ["cpu"],
    },
    "data": {"held_out": 64},
    "trainer": {
        "learning_rate": 3e-6,
        "warmup_steps": 0,
        "optimizer_steps": 1,
        "kl_coefficient": 0,
        "row_tokens": 640,
        "gradient_checkpointing": False,
        "eval_max_tokens": 48,
    },
}
_WORKED_ANSWERS: Sections = {
    "run": {"max_prompt_tokens": 512, "max_tokens": 256},
    "data": {"held_out": 16},
    "trainer": {"row_tokens": 1024, "gradient_checkpointing": True, "eval_max_tokens": 256},
}
_ON_GPUS: Sections = {
    "run": {
        "model": "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
        "steps": 200,
        "groups_per_step": 64,
        "group_size": 8,
        "temperature": 0.6,
        "max_prompt_tokens": 1024,
        "max_tokens": 4096,
        "engines": ["torch", "vllm"],
        "device_classes": ["cuda"],
    },
    "data": {"held_out": 128},
    "trainer": {"device": "cuda", "learning_rate": 1e-6, "optimizer_steps": 4, "row_tokens": 16384},
}


@dataclass(frozen=True)
class NewFolder:
    path: Path
    host: str
    port: int
    origin_port: int
    model: str | None
    dataset: str | None
    device: Literal["cpu", "cuda"]
    validators: int
    password_file: Path | None

    @property
    def config(self) -> Path:
        return self.path / "run.toml"

    def fill(self) -> dict[str, Address]:
        """Gives each key's address. The settings come last, so the same call finishes an interrupted one."""
        if self.config.exists():
            raise PrimeError(f"{self.config} exists, and is never overwritten. Edit it, or choose another folder.")
        layers = [self._network(), *self._training()]
        validators = [f"validator-{number}" for number in range(1, self.validators + 1)]
        addresses = self._make_keys(["operator", "orchestrator", "trainer", *validators])
        wallets = {"trainer_wallet": "trainer.json", "validator_wallets": [f"{name}.json" for name in validators]}
        layers.append({"pool": {"orchestrator": addresses["orchestrator"]} | wallets})

        document: Any = tomlkit.parse((files(__package__) / "template.toml").read_text())
        for layer in layers:
            for name, section in layer.items():
                document[name].update(section)
        (self.path / "run").mkdir(exist_ok=True)
        write_atomically(self.config, tomlkit.dumps(document).encode(), overwrite=False)
        return addresses

    def _network(self) -> Sections:
        try:
            address = ipaddress.ip_address(self.host)
            protocol, local = f"ip{address.version}", address.is_loopback
        except ValueError:
            protocol, local = "dns4", self.host == "localhost"
        check_endpoints(endpoints := [f"/{protocol}/{self.host}/tcp/{self.port}"])
        if protocol == "ip6":
            family, bound, name = "ip6", "::1" if local else "::", f"[{self.host}]"
        else:
            family, bound, name = "ip4", "127.0.0.1" if local else "0.0.0.0", self.host
        listening = {"listen": f"/{family}/{bound}/tcp/{self.port}", "origin_host": bound}
        return {
            "orchestrator": listening | {"origin_port": self.origin_port},
            "pool": {"endpoints": endpoints, "relays": [f"http://{name}:{self.origin_port}"]},
        }

    def _training(self) -> list[Sections]:
        """Reads the problems, so that a fault in them shows now, and so that the replies have room for their kind."""
        if self.dataset is None and self.device == "cuda":
            raise PrimeError("The sample problems are too easy for a GPU's model. Name your own: --dataset FILE")
        source = as_source(self.dataset or self._write_samples())
        brief = Dataset(DataSettings(sources=(source,), held_out=0), 0).task_types == {"brief_arithmetic"}
        named = self._from_folder(source.path) if source.path else _inline({"dataset": source.dataset})
        own: Sections = {"data": {"sources": [named]}}
        if self.model:
            # Unlike the other paths, a model's counts from the working folder.
            own["run"] = {"model": str(Path(self.model).resolve()) if Path(self.model).is_dir() else self.model}
        return [_ON_GPUS, own] if self.device == "cuda" else [_ON_CPUS, {} if brief else _WORKED_ANSWERS, own]

    def _write_samples(self) -> Path:
        if not (path := self.path / "problems.jsonl").exists():
            write_atomically(path, (files("prime_devnet") / "tasks/arithmetic.jsonl").read_bytes())
        return path

    def _from_folder(self, path: Path) -> str:
        """Relative if it is inside, so that the folder can move to a server."""
        folder, path = self.path.resolve(), path.resolve()
        return str(path.relative_to(folder) if path.is_relative_to(folder) else path)

    def _make_keys(self, names: list[str]) -> dict[str, Address]:
        paths = {name: self.path / f"{name}.json" for name in names}
        kept = {name: load_wallet(path, self.password_file) for name, path in paths.items() if path.exists()}
        password = new_password(self.password_file) if len(kept) < len(paths) else None
        return {name: (kept.get(name) or create_key_file(path, password)).address for name, path in paths.items()}


def _inline(values: dict[str, Any]) -> Any:
    table = tomlkit.inline_table()
    table.update(values)
    return table
