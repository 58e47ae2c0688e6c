"""What the commands share: their common options, and how they answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key
from prime_common.runtime.cli import Command, JsonFlag, PasswordFile, print_result, with_options
from prime_contracts.deployment import load_deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.options import (
    DeploymentOption,
    NetworkOption,
    PoolOption,
    RpcUrlsOption,
    SenderOption,
    UnsignedFlag,
)
from prime_contracts.records import Pool, TransactionReceipt
from prime_contracts.unsigned import ANYONE, Unsigned, load_signer, printing_unsent
from prime_contracts.values import to_json

if TYPE_CHECKING:
    from prime_contracts.client import Chain

WalletOption = Annotated[
    Path | None, typer.Option("--wallet", envvar="PRIME_WALLET", metavar="FILE", help="The key that signs and pays.")
]


@dataclass
class Session:
    pool_id: PoolOption = None
    wallet: WalletOption = None
    password_file: PasswordFile = None
    unsigned: UnsignedFlag = False
    sender: SenderOption = None
    deployment: DeploymentOption = None
    network: NetworkOption = None
    rpc_urls: RpcUrlsOption = None
    json: JsonFlag = False

    @cached_property
    def chain(self) -> "Chain":
        deployment = load_deployment(self.deployment, self.network)
        from prime_contracts.client import Chain

        return Chain(deployment, self.rpc_urls)

    @cached_property
    def key(self) -> Key:
        return load_signer(self.wallet, self.password_file, self.unsigned, self.sender)

    @cached_property
    def pool(self) -> Pool:
        return self.chain.choose_pool(self.pool_id)

    def show(self, value: Any, text: str) -> None:
        print_result(self.json, to_json(value), [text])

    def sent(self, receipt: TransactionReceipt, text: str, **facts: Any) -> None:
        note = "An interrupted run had already sent this, so nothing new was sent.\n" if receipt.recovered else ""
        value = {name: getattr(receipt, name) for name in ("tx_hash", "gas_used", "fee", "recovered")} | facts
        self.show(value, f"{note}{text}\nTransaction {receipt.tx_hash}")

    @contextmanager
    def after_paying(self, done: str) -> Iterator[None]:
        """For the reads that follow a payment: their usual advice, to try again, would pay twice."""
        try:
            yield
        except ChainUnavailable:
            raise PrimeError(f"{done}, and then the chain stopped answering. Do not repeat the command.") from None

    def transact(self, text: str, contract: str, function: str, *arguments: Any) -> None:
        """For the arbiter's and the admin's calls, which --unsigned prints for whoever will sign, unless --from says.

        A wallet is ignored, as in release 0.1.0: PRIME_WALLET often names another key than the multisig.
        """
        key = Unsigned(ANYONE) if self.unsigned and not self.sender else self.key
        self.sent(self.chain.transact(key, contract, function, *arguments), text)


def command(
    app: typer.Typer, name: str | None = None, *, signs: bool = True, in_pool: bool = False, needs_key: bool = False
) -> Callable[[Command], Command]:
    """Registers a function whose first parameter is a Session, and adds the options that make one."""
    left_out = ([] if in_pool else ["pool_id"]) + ([] if signs else ["wallet", "password_file"])
    left_out += [] if signs and not needs_key else ["unsigned", "sender"]

    def register(function: Command) -> Command:
        @wraps(function)
        def run(session: Session, **values: Any) -> None:
            with printing_unsent(session.json):
                function(session, **values)

        return app.command(name)(with_options(Session, *left_out)(run))

    return register
