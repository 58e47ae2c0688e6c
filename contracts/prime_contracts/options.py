"""The command-line options by which every role finds the chain, and says who signs."""

from typing import Annotated

import typer

DeploymentOption = Annotated[
    str | None,
    typer.Option("--deployment", envvar="PRIME_DEPLOYMENT", metavar="FILE|URL", help="The deployment file."),
]
NetworkOption = Annotated[
    str | None, typer.Option("--network", envvar="PRIME_NETWORK", metavar="NAME", help="base-sepolia or dev.")
]
RpcUrlsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--rpc-url",
        envvar="PRIME_RPC_URL",
        metavar="URL",
        help="Replaces the deployment's RPC URLs. Repeat it to add fallbacks.",
    ),
]
UnsignedFlag = Annotated[
    bool, typer.Option("--unsigned", help="Send nothing: print the transactions, for a hardware wallet or a Safe.")
]
SenderOption = Annotated[
    str | None, typer.Option("--from", metavar="ADDRESS", help="With --unsigned: who will sign, in place of --wallet.")
]
PoolOption = Annotated[
    int | None,
    typer.Option(
        "--pool", envvar="PRIME_POOL", min=0, max=2**63 - 1, metavar="ID", help="Optional if one pool is open."
    ),
]
