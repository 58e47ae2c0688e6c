"""prime-contracts: deploys the contracts, and runs pools, validators and cases on them."""

from prime_common.runtime.cli import make_app, run_app
from prime_contracts.cli import admin, case, network, pool, steward, validator

app = make_app("Deploy the prime-swarm contracts, and manage pools, validators and cases.")
app.add_typer(network.app)
pool.app.add_typer(steward.app)
app.add_typer(pool.app, name="pool")
app.add_typer(validator.app, name="validator")
app.add_typer(case.app, name="case")
app.add_typer(admin.app, name="admin")


def main() -> None:
    run_app(app)
