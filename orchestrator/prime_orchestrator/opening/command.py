"""`open`: prepares a run, shows what it costs, and sends what is still to send."""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
import typer

from prime_common.errors import PrimeError
from prime_common.protocol.charter import Charter, check_charter
from prime_common.protocol.signing import Key
from prime_common.runtime.config import decode_text, load_section
from prime_common.runtime.files import own_folder, write_atomically
from prime_common.runtime.run import RunSettings
from prime_common.runtime.wallets import load_wallet
from prime_contracts.client import Chain
from prime_contracts.deployment import load_deployment
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Pool, PoolStatus
from prime_contracts.unsigned import Unsent, Unsigned, stop_if_unsent
from prime_contracts.values import check_endpoints, check_relays
from prime_orchestrator.opening.settings import PoolSettings
from prime_orchestrator.opening.steps import Opening, Step
from prime_orchestrator.opening.summary import Cost, describe_opening

_AGAIN = "Once that is mined, run this command again."


@dataclass(frozen=True)
class Opened:
    pool: Pool | None
    steps: list[Step]  # sent, or in a dry run still to send
    cost: Cost


@dataclass(frozen=True)
class Open:
    config: Path
    operator: Key
    password_file: Path | None = None
    yes: bool = False
    dry_run: bool = False
    cut_short: bool = False

    def run(self) -> Opened:
        run, settings = load_section(self.config, "run", RunSettings), load_section(self.config, "pool", PoolSettings)
        check_endpoints(settings.endpoints)
        check_relays(settings.relays)
        with own_folder(run.pool_path / "opening"), Chain(load_deployment(run.deployment), run.rpc_urls) as chain:
            keys = tuple(load_wallet(path, self.password_file) for path in settings.validator_wallets)
            for key in () if self.dry_run else (self.operator, *keys):
                chain.finish_sending(key)
            if pool := self._find_pool(chain, run):
                self._check_turn(chain, pool, run)
            else:
                chain.deployment.address("Steward")  # raises before the model is fetched
            with ExitStack() as unless_agreed:
                # Rules never change once written, so those that nobody agreed to must not stay.
                if not run.rules_path.exists():
                    unless_agreed.callback(run.rules_path.unlink, missing_ok=True)
                if not (pool and pool.run and _is_prepared(run, pool.run.rules_hash)):
                    self._prepare(settings)
                rules = run.read_rules()
                charter = run.read_charter() if run.charter_path.exists() else Charter.around(rules)
                check_charter(rules, charter)
                opening = Opening(chain, self.operator, keys, settings, run, rules, charter)
                steps = [*([] if pool else [opening.creation()]), *opening.operators_steps(pool), *opening.bonds(pool)]
                plan = Opened(pool, steps, Cost.of(opening, steps))
                if steps:
                    typer.echo(describe_opening(opening, pool, steps, plan.cost), err=True)
                if self.dry_run:
                    return plan
                if steps:
                    plan.cost.check(opening)
                    self._agree()
                unless_agreed.pop_all()
            return Opened(self._send(opening, pool), steps, plan.cost)

    def _find_pool(self, chain: Chain, run: RunSettings) -> Pool | None:
        """No other pool has this charter, so the pool is found even if its creation's receipt was never seen."""
        if run.pool is None and not run.charter_path.exists():
            return None
        if run.pool is None:
            mine = (self.operator.address, run.read_charter().hash())
            return next((one for one in chain.pools() if one.steward and (one.operator, one.run_hash) == mine), None)
        pool = chain.choose_pool(run.pool)
        chain.require_steward(pool.id)
        if pool.operator != self.operator.address:
            raise PrimeError(f"Pool {pool.id}'s operator is {pool.operator}, not {self.operator.address}.")
        if pool.run_hash != run.read_charter().hash():
            raise PrimeError(f"{run.charter_path} is not the charter of pool {pool.id}. Check [run] pool and pool_dir.")
        return pool

    def _check_turn(self, chain: Chain, pool: Pool, run: RunSettings) -> None:
        if pool.status is PoolStatus.CLOSED:
            raise PrimeError(f"Pool {pool.id} is closed for good. For a new pool, run prime-orchestrator init again.")
        own = next((one for one in chain.runs(pool.id) if _is_prepared(run, one.rules_hash)), None)
        if own and (own.finished or own != pool.run):
            raise PrimeError(
                f"{run.dir} holds run {own.number} of pool {pool.id}, which is over. Give the next run a new [run] dir."
            )
        if pool.run and not (own or pool.run.finished or self.cut_short):
            raise PrimeError(
                f"Run {pool.run.number} of pool {pool.id} is not over: its orchestrator has not recorded its end. "
                "Let it finish, or pass --cut-short to end it now. Its work is paid either way."
            )

    def _prepare(self, settings: PoolSettings) -> None:
        """As a program, since this package has no model code."""
        command = [sys.executable, "-P", "-m", "prime_trainer", "prepare", "--config", self.config]
        command += ["--wallet", settings.trainer_wallet]
        command += ["--password-file", self.password_file] if self.password_file else []
        if subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL).returncode:
            raise PrimeError("Nothing was sent, since prime-trainer prepare failed. Its reason is above.")

    def _agree(self) -> None:
        if self.yes or isinstance(self.operator, Unsigned):  # who agrees by signing
            return
        if not (sys.stdin.isatty() and typer.confirm("Send these?", err=True)):
            raise PrimeError(f"Nothing was sent.{'' if sys.stdin.isatty() else ' To agree in advance, pass --yes.'}")

    def _send(self, opening: Opening, pool: Pool | None) -> Pool:
        chain, run = opening.chain, opening.run
        if pool is None:
            write_atomically(run.charter_path, opening.charter.encode())
            # Alone, since all else names the pool's id, and another pool may take the next one first.
            self._take([opening.creation()], _AGAIN)
            if (pool := self._find_pool(chain, run)) is None:
                raise ChainUnavailable("The chain does not show the new pool yet. Run this command again.")
        if run.pool is None:
            _write_pool_id(self.config, pool.id)
        self._take(opening.operators_steps(pool), _AGAIN if any(opening.bonds(pool)) else "")
        self._take(opening.bonds(pool))
        return chain.choose_pool(pool.id)

    def _take(self, steps: Iterable[Step], afterwards: str = "") -> None:
        for step in list(steps):
            with suppress(Unsent):
                step.send()
                typer.echo(f"Done: {step.what}", err=True)
        stop_if_unsent(self.operator, afterwards)


def _is_prepared(run: RunSettings, rules_hash: str) -> bool:
    return run.rules_path.exists() and run.read_rules().hash() == rules_hash


def _write_pool_id(config: Path, pool_id: int) -> None:
    """The services read it there."""
    document: Any = tomlkit.parse(decode_text(config.read_bytes()))
    document.setdefault("run", {})["pool"] = pool_id
    write_atomically(config.resolve(), tomlkit.dumps(document).encode(), mode=config.stat().st_mode & 0o777)
