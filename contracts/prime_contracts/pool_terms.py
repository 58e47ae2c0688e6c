"""From a pool on chain to the rules of one of its runs. Every service reads them here."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.charter import Charter, check_charter
from prime_common.protocol.leases import Terms
from prime_common.protocol.rules import Rules
from prime_common.shardcast import Unavailable, fetch_document
from prime_contracts.client import Chain
from prime_contracts.records import Pool


class NoRun(Unavailable):
    """The chain does not show that the pool has opened this run. It may yet."""


def read_terms(
    chain: Chain, pool: Pool, rules_hash: Hash | None = None, fetch: Callable[[Hash], bytes] | None = None
) -> Terms:
    """Of the pool's newest run, or of the one that a lease names. `fetch` gives a document in place of the relays.

    Raises Unavailable while a document or the run is missing, and PrimeError for rules that the pool may not have.
    """
    fetch = fetch or partial(fetch_document, pool.relays)
    if pool.steward is None:
        charter, rules = None, Rules.decode(fetch(pool.run_hash), "The pool's rules")
        _check_stated(pool, "rules", rules.hash(), rules.price_per_token, rules.slash_bps)
    else:
        name = _find_run(chain, pool, rules_hash)
        charter = Charter.decode(fetch(pool.run_hash), "The pool's charter")
        _check_stated(pool, "charter", charter.hash(), charter.min_price_per_token, charter.slash_bps)
        if (rules := Rules.decode(fetch(name), "The run's rules")).hash() != name:
            raise PrimeError(f"Pool {pool.id} has the rules {name} on chain, but their hash is {rules.hash()}.")
        check_charter(rules, charter)
    return with_keys(Terms.of(chain.domain, pool.id, pool.orchestrator, rules, charter), pool)


def with_keys(terms: Terms, pool: Pool) -> Terms:
    """The same terms, with the orchestrator's keys as in this reading of the pool."""
    former = {key.address: key.replaced_at for key in pool.former_keys}
    return terms.model_copy(update={"orchestrator": pool.orchestrator, "former_keys": former or None})


def require_current(chain: Chain, pool: Pool, rules: Rules, path: Path) -> None:
    """For the operator's own services, which read the rules from `path`."""
    if pool.steward is None:
        if pool.run_hash != rules.hash():
            raise PrimeError(f"Pool {pool.id} was not created from {path}. Check [run] pool and dir.")
    elif pool.run is None or pool.run.rules_hash != rules.hash():
        runs = chain.runs(pool.id)
        if earlier := next((run for run in runs if run.rules_hash == rules.hash()), None):
            raise PrimeError(
                f"{path} is of run {earlier.number} of pool {pool.id}, which has since opened run {len(runs)}. "
                "Start with that run's config. The orchestrator then settles what is left of the earlier run."
            )
        raise PrimeError(
            f"Pool {pool.id} has not opened the run of {path}. Check [run] pool and dir, or open it with: "
            "prime-orchestrator open"
        )


def _find_run(chain: Chain, pool: Pool, rules_hash: Hash | None) -> Hash:
    if pool.run and rules_hash in (None, pool.run.rules_hash):
        return pool.run.rules_hash
    if rules_hash is None:
        raise NoRun(f"Pool {pool.id} has not opened a run yet.")
    if all(run.rules_hash != rules_hash for run in chain.runs(pool.id)):
        raise NoRun(f"Pool {pool.id} has opened no run with the rules {rules_hash}.")
    return rules_hash


def _check_stated(pool: Pool, document: str, name: Hash, price_per_token: int, slash_bps: int) -> None:
    """The contracts act on the pool's terms and validators on its documents, so the two must say the same."""
    for term, on_chain, stated in (
        ("hash", pool.run_hash, name),
        ("slash share", pool.slash_bps, slash_bps),
        ("price", pool.price_per_token, price_per_token),
    ):
        if on_chain != stated:
            raise PrimeError(
                f"Pool {pool.id} has the {term} {on_chain} on chain, but {stated} in its {document}. "
                "Choose another pool."
            )
