"""The options of prime-worker's commands. Importing them is cheap."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from prime_common.protocol.signing import Key
from prime_common.runtime.cli import JsonFlag, PasswordFile
from prime_common.runtime.config import load_section
from prime_contracts.options import (
    DeploymentOption,
    NetworkOption,
    RpcUrlsOption,
    SenderOption,
    UnsignedFlag,
)
from prime_contracts.unsigned import load_signer
from prime_node.settings import WorkerSettings, parse_pool

_WALLET = typer.Option(envvar="PRIME_WALLET", metavar="FILE", help="The owner's keystore, hex key or mnemonic file.")

Wallet = Annotated[Path, _WALLET]
OptionalWallet = Annotated[Path | None, _WALLET]
Config = Annotated[Path | None, typer.Option(envvar="PRIME_CONFIG", help="A TOML file with a `worker` section.")]
StateDir = Annotated[
    Path | None,
    typer.Option(
        envvar="PRIME_STATE_DIR", help="One node's key and caches.", show_default="~/.local/state/prime-swarm/worker"
    ),
]
PoolChoice = Annotated[
    str | None, typer.Option("--pool", envvar="PRIME_POOL", metavar="ID|auto", help="Optional if one pool is open.")
]
EngineName = Annotated[
    str | None, typer.Option("--engine", envvar="PRIME_ENGINE", metavar="auto|vllm|torch", show_default="auto")
]
Gpus = Annotated[
    str | None,
    typer.Option(envvar="PRIME_GPUS", metavar="0,1", help="The GPUs that share the model.", show_default="0"),
]
MaxDiskGib = Annotated[
    float | None,
    typer.Option(envvar="PRIME_MAX_DISK_GIB", help="Caps the state folder.", show_default="4 x the model + 4"),
]
BatchGroups = Annotated[
    int | None,
    typer.Option(envvar="PRIME_BATCH_GROUPS", help="Groups generated at once.", show_default="the engine's choice"),
]
AutoAppeal = Annotated[
    bool | None,
    typer.Option(
        "--auto-appeal/--no-auto-appeal",
        envvar="PRIME_AUTO_APPEAL",
        help="Appeal every case against this node at once.",
        show_default="on",
    ),
]
AutoClaim = Annotated[
    bool | None,
    typer.Option(
        "--auto-claim/--no-auto-claim",
        envvar="PRIME_AUTO_CLAIM",
        help="Claim settled pay to the owner's address, with the node key's gas.",
        show_default="on",
    ),
]
Gas = Annotated[
    str | None,
    typer.Option(
        envvar="PRIME_GAS",
        metavar="ETH",
        help="Fill the node key up to this from the wallet, for appeals and claims. 0 sends none.",
        show_default="0.001 with a new stake",
    ),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", envvar="PRIME_YES", help="Stake, and send the gas, without asking.")]
Wait = Annotated[
    bool | None,
    typer.Option("--wait", envvar="PRIME_WAIT", help="Accept a pool in which a new node could not earn yet."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", envvar="PRIME_DRY_RUN", help="Show the terms, and send nothing.")]
Nodes = Annotated[
    list[str] | None, typer.Option("--node", metavar="ADDRESS", help="Only this node. It may be repeated.")
]


@dataclass
class Given:
    """The options that the commands share."""

    password_file: PasswordFile = None
    unsigned: UnsignedFlag = False
    sender: SenderOption = None
    network: NetworkOption = None
    deployment: DeploymentOption = None
    rpc_urls: RpcUrlsOption = None
    pool: PoolChoice = None
    state_dir: StateDir = None
    config: Config = None
    as_json: JsonFlag = False

    def signer(self, wallet: Path | None) -> Key:
        return load_signer(wallet, self.password_file, self.unsigned, self.sender)

    def settings(self, **flags: Any) -> WorkerSettings:
        folder = self.state_dir.expanduser().absolute() if self.state_dir else None
        flags |= {"deployment": self.deployment, "rpc_urls": self.rpc_urls or None, "pool": parse_pool(self.pool)}
        return load_section(self.config, "worker", WorkerSettings, state_dir=folder, **flags)
