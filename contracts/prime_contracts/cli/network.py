"""compile, deploy, add-steward, verify and faucet."""

from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.cli import JsonFlag
from prime_contracts.build.artifacts import COMPILED, CONTRACTS, find_release
from prime_contracts.cli.session import Session, command
from prime_contracts.deployment import Deployment, find_network
from prime_contracts.errors import OutOfGasFunds, WrongChain
from prime_contracts.records import Parameters
from prime_contracts.units import format_tokens
from prime_contracts.values import parse_address, parse_amount, table, tokens

app = typer.Typer()

_IN_TOKENS = ("stake_floor", "faucet_amount")


@app.command("compile")
def compile_sources(json: JsonFlag = False) -> None:
    """Rebuild the artifacts from the Solidity sources of a checkout."""
    from prime_contracts.build.compiler import compile_contracts

    paths = [str(path) for path in compile_contracts()]
    Session(json=json).show(paths, "\n".join(paths))


def _change(parameters: Parameters, assignments: list[str]) -> Parameters:
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if name not in asdict(parameters) or not (name in _IN_TOKENS or (text.isdecimal() and len(text) < 10)):
            raise PrimeError(f"Write --set NAME=NUMBER, where NAME is one of: {', '.join(asdict(parameters))}.")
        parameters = replace(parameters, **{name: parse_amount(text) if name in _IN_TOKENS else int(text)})
    return parameters


def _describe(parameters: Parameters, arbiter: str, admin: str) -> str:
    rows = [
        (name, tokens(value) if name in _IN_TOKENS else value if name.endswith("_bps") else f"{value} s")
        for name, value in asdict(parameters).items()
    ]
    return table([("arbiter", arbiter), ("admin", admin), *rows])


def _addresses(deployment: Deployment) -> str:
    return table((name, deployment.address(name)) for name in (COMPILED if deployment.steward else CONTRACTS))


@command(app, needs_key=True)
def deploy(
    session: Session,
    arbiter: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Rules on appeals, for good. Default: the wallet.")
    ] = None,
    admin: Annotated[str | None, typer.Option(metavar="ADDRESS", help="May pause. Default: the wallet.")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=NUMBER", help="Change a parameter that --dry-run lists.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the parameters and the cost. Send nothing.")
    ] = False,
) -> None:
    """Deploy the contracts and write the --deployment file (default: deployment.json). Run it again to resume."""
    from prime_contracts.deploy import Deployer, default_parameters
    from prime_contracts.rpc.failover import Rpc, quantity

    if session.network is None:
        raise PrimeError("Say where to deploy: --network base-sepolia, or --network dev for a local chain.")
    network, key = find_network(session.network), session.key
    if "://" in (session.deployment or ""):
        raise PrimeError("deploy writes the deployment file, so --deployment must be a path, not a URL.")
    path, urls = Path(session.deployment or "deployment.json").expanduser(), session.rpc_urls or [network.rpc_url]
    arbiter, admin = parse_address(arbiter or key.address, "arbiter"), parse_address(admin or key.address, "admin")
    with closing(Rpc(urls, network.chain_ids[0] if len(network.chain_ids) == 1 else None)) as rpc:
        if rpc.request("eth_chainId", parse=quantity) not in network.chain_ids:
            raise WrongChain(f"The RPC URL serves chain {rpc.chain_id}, which is not {session.network}. Check both.")
        parameters = _change(default_parameters(rpc.chain_id), changes or [])
        deployer = Deployer(key, rpc, path, parameters, arbiter, admin)
        if deployment := deployer.finished():
            text = f"{path} already holds a deployment, so nothing was sent.\n{_addresses(deployment)}"
            return session.show(deployment.model_dump(exclude_none=True), text)

        steps, balance = deployer.estimate(), deployer.gas_balance()
        fee = sum(step.fee for step in steps)
        rows = [(s.contract, f"deployed at {s.deployed}" if s.deployed else f"{s.gas:,} gas") for s in steps]
        cost = f"about {format_tokens(fee)} ETH, and {key.address} holds {format_tokens(balance)}"
        plan = f"{_describe(parameters, arbiter, admin)}\n\n{table(rows)}\nDeploying costs {cost}."
        if dry_run:
            facts = {"parameters": parameters, "arbiter": arbiter, "admin": admin, "contracts": steps}
            return session.show(facts | {"fee": fee, "balance": balance}, f"{plan}\nNothing was sent.")
        if balance < fee:
            raise OutOfGasFunds(f"Deploying costs {cost}. Send it ETH on {session.network}, then try again.")
        typer.echo(plan, err=True)
        deployment = deployer.run(urls)
    text = f"{_addresses(deployment)}\nWrote {path}. Publish it for workers."
    return session.show(deployment.model_dump(exclude_none=True), text)


@command(app, "add-steward", needs_key=True)
def add_steward(
    session: Session,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new deployment file.")] = Path("stewarded.json"),
) -> None:
    """Add the Steward, which new pools need, to a deployment of release 0.1.0. Any wallet may."""
    from prime_contracts.deploy import Deployer

    deployment = session.chain.deployment
    if deployment.steward:
        raise PrimeError(f"This deployment already has a Steward, at {deployment.steward}.")
    if out.exists():
        raise PrimeError(f"{out} exists. Choose another --out: peers on release 0.1.0 can read only the old file.")
    deployment = Deployer(session.key, session.chain.state.rpc, out).add_steward(deployment)
    text = f"{_addresses(deployment)}\nWrote {out}. Open new pools with it. Workers may use either file."
    session.show(deployment.model_dump(exclude_none=True), text)


@command(app, signs=False)
def verify(
    session: Session,
    into: Annotated[Path, typer.Option(metavar="DIR", help="For the files that Sourcify and Basescan take.")] = Path(
        "verification"
    ),
) -> None:
    """Check that the deployed contracts are this release's or an earlier one's, and show their parameters."""
    from prime_contracts.build.verification import verify_deployment, write_explorer_files

    chain = session.chain
    verified = verify_deployment(chain)
    write_explorer_files(verified, into)
    admin, paused = chain.view("Registry", "owner"), chain.view("Registry", "paused")
    compiler, release = (
        verified[0].artifact.compiler,
        find_release([one.artifact for one in verified[: len(CONTRACTS)]]),
    )
    origin = f"release {release}" if release else "this release"
    facts = {"parameters": chain.parameters(), "arbiter": chain.arbiter(), "admin": admin, "paused": paused}
    session.show(
        {"contracts": {one.contract: one.address for one in verified}, "compiler": compiler, "path": str(into)} | facts,
        f"The contracts match {origin} (solc {compiler}).{' The network is paused.' if paused else ''}\n"
        f"{_addresses(chain.deployment)}\n\n{_describe(chain.parameters(), chain.arbiter(), admin)}\n\n"
        f"Wrote the files for Sourcify and Basescan to {into}.",
    )


@command(app)
def faucet(session: Session) -> None:
    """Get test SWARM, once a day for each wallet."""
    receipt = session.chain.faucet(session.key)
    amount, balance = receipt.event("FaucetUsed").args["amount"], session.chain.token_balance(session.key.address)
    text = f"{session.key.address} got {tokens(amount)}, and holds {tokens(balance)}."
    session.sent(receipt, text, amount=amount, balance=balance)
