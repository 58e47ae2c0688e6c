"""A new stake: which pool, whether the node could earn in it, the owner's consent, and the join."""

import sys
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import structlog

from prime_common.errors import Cancelled, PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.leases import Terms
from prime_common.protocol.signing import Key
from prime_common.shardcast import Unavailable
from prime_contracts.build.verification import verify_deployment
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.records import Hardware, Node, NodeStatus, Pool, PoolStatus
from prime_contracts.units import format_tokens
from prime_contracts.unsigned import Unsent
from prime_node.commands.consent import Owner
from prime_node.commands.gas import agree_on_gas, send_gas
from prime_node.commands.pools import WAIT_ADVICE, describe_proposal, propose_pool
from prime_node.commands.remote_owner import await_stake, print_join
from prime_node.commands.site import Site
from prime_node.machine.fitness import describe_hardware, machine_checks, wallet_checks
from prime_node.machine.hardware import read_gpus
from prime_node.market.prospects import PoolState
from prime_node.market.survey import survey_pool
from prime_node.pay.roots import FalseRoot, RootAudit
from prime_node.pool.membership import describe_offer
from prime_node.pool.rules import fetch_terms, save_terms
from prime_node.state.activity import State
from prime_node.state.folder import StateFolder
from prime_node.work.generator import EngineFactory, open_engine
from prime_node.work.weights import disk_cap

log = structlog.get_logger()


@dataclass(frozen=True)
class Joining:
    site: Site
    owner: Owner
    yes: bool
    past: list[Node]  # every node that the state folder has staked
    engine_factory: EngineFactory

    @property
    def _held(self) -> list[int]:
        return [node.pool_id for node in self.past if node.status is not NodeStatus.WITHDRAWN]

    @property
    def _is_patient(self) -> bool:
        """A node that has a stake to work for waits for no other pool."""
        return self.site.settings.wait and not self._held

    def stake(self, folder: StateFolder) -> Node | None:
        """Stakes that folder's node, or raises why not. None after a dry run."""
        site, chain = self.site, self.site.chain
        # Before every stake: false contracts could show earlier ones too.
        site.wait("Verifying the contracts", partial(verify_deployment, chain))
        pool_id = self._propose() if site.settings.pool == "auto" else self._named_pool()
        payer, key = self._open_wallet(), folder.node_key()
        read = partial(_read_pool, chain, pool_id, folder, key)
        pool, terms = site.wait("Reading the pool and its rules", read, self._is_patient)
        hardware = self._check_machine(pool, terms, payer.address)
        warning = self._check_pool(pool, folder, payer.address)

        offer = describe_offer(
            pool, terms, *site.wait("Reading the terms", lambda: (chain.parameters(), chain.arbiter()))
        )
        site.startup.set(State.STARTING, "Asking the owner to agree to the stake.")
        print(f"{offer}\nOwner    {payer.address}\nNode     {key.address}{warning}", flush=True)
        if not self.owner.consents("Stake and start?"):
            raise PrimeError(f"Nothing was staked.{'' if sys.stdin.isatty() else ' To agree in advance, pass --yes.'}")
        offer_gas = partial(agree_on_gas, chain, payer.address, key.address, site.settings, self.owner.consents)
        gas = site.wait("Offering gas", offer_gas)
        if site.dry_run:
            print("Dry run: nothing was sent.")
            return None
        if site.stop.is_set():
            raise Cancelled

        folder.remember(site.profile.model_copy(update={"pool_id": pool.id}))
        save_terms(terms, folder)
        folder.forget_work()
        try:
            node = site.wait("Staking", partial(_join, chain, pool, payer, key, hardware))
        except Unsent as unsent:
            send_gas(chain, payer, gas)
            if self._held:  # a multisig may take days
                raise PrimeError(f"Send the transactions in {print_join(unsent.key, folder)}, then restart.") from None
            return await_stake(chain, unsent.key, key.address, pool.id, folder, site.startup, site.stop)
        site.wait("Sending the node its gas", partial(send_gas, chain, payer, gas))
        return node

    # A service repeats its command line at every start. So `--yes` agrees to one stake in the pool that is named, and
    # with `auto` only to the folder's first stake.

    def _named_pool(self) -> int | None:
        named, pool_id = self.site.settings.pool, self.site.profile.pool_id
        if self.past and (named is None or (self.yes and any(node.pool_id == named for node in self.past))):
            raise PrimeError(
                f"The node in {self.site.home.path} has withdrawn from pool {pool_id}. To stake there again, pass "
                f"--pool {pool_id} without --yes."
            )
        return pool_id

    def _propose(self) -> int:
        site, address = self.site, self.past[0].owner if self.past else self._open_wallet().address
        propose = partial(propose_pool, site.chain, site.settings, site.home, address, self._held)
        offer = site.wait("Comparing the pools", propose, self._is_patient)
        pool_id, proposal = offer.listing.pool.id, describe_proposal(offer)
        if pool_id in self._held:
            raise PrimeError(f"{proposal} The node is staked in it.")
        if self.past and (self.yes or not (self.owner.opened or self.owner.wallet)):
            raise PrimeError(f"{proposal} To stake in it: prime-worker start --pool {pool_id} --wallet FILE.")
        print(proposal)
        return pool_id

    def _open_wallet(self) -> Key:
        self.site.startup.set(State.STARTING, "Opening the wallet, which may ask for its password.")
        key = self.owner.key()
        if other := next((node.owner for node in self.past if node.owner != key.address), None):
            raise PrimeError(f"The node in {self.site.home.path} belongs to {other}. Pass a new --state-dir.")
        return key

    def _check_machine(self, pool: Pool, terms: Terms, owner: Address) -> Hardware:
        """Raises if this machine or wallet cannot serve the pool, because a stake takes long to get back."""
        site, settings = self.site, self.site.settings
        disk_cap(terms.rules, settings.max_disk_gib)
        site.startup.set(State.STARTING, "Opening the engine.")
        # A broken engine ends the command only here. Once staked, the node must stay up to answer cases.
        with closing(open_engine(self.engine_factory, settings, terms.rules)) as engine:
            gpus = read_gpus(settings.gpus) if engine.device_class == "cuda" else []
        checks = site.wait(
            "Checking the machine and the wallet",
            lambda: (*machine_checks(pool, terms, gpus, site.home, settings), *wallet_checks(site.chain, pool, owner)),
        )
        if faults := [check.describe() for check in checks if not check.ok]:
            raise PrimeError(f"Nothing was staked. {' '.join(faults)}")
        return describe_hardware(gpus, site.home)

    def _check_pool(self, pool: Pool, folder: StateFolder, owner: Address) -> str:
        """Raises if the node would not be paid. Returns a line of warning for the offer, if there is one."""
        site = self.site
        try:
            site.wait(
                "Checking the pool's roots", partial(RootAudit(site.chain, folder).finish, pool), self._is_patient
            )
        except FalseRoot as error:
            raise PrimeError(f"Nothing was staked. {error} Choose another pool.") from None
        prospect = site.wait("Asking how the run goes", partial(survey_pool, site.chain, pool)).for_owner(owner)
        if not prospect.may_earn and not site.settings.wait:
            raise PrimeError(
                f"Nothing was staked: a new node could not earn in pool {pool.id}. {prospect.detail} {WAIT_ADVICE}"
            )
        return "" if prospect.state is PoolState.TRAINING else f"\nNote     {prospect.detail}"


def _read_pool(chain: Chain, pool_id: int | None, folder: StateFolder, key: Key) -> tuple[Pool, Terms]:
    """Raises Unavailable for what may pass."""
    if (pool := chain.choose_pool(pool_id)).status is PoolStatus.CLOSED:
        raise PrimeError(f"Pool {pool.id} is closed, so it takes no new node. Choose another: prime-worker pools")
    if pool.status is PoolStatus.PAUSED:
        raise Unavailable(f"Pool {pool.id} is paused, so it takes no new node. With --wait, start waits until it does.")
    return pool, fetch_terms(chain, pool, folder, key)


def _join(chain: Chain, pool: Pool, owner: Key, key: Key, hardware: Hardware) -> Node:
    """Safe to repeat: a join whose receipt was lost shows on chain."""
    if chain.node(key.address) is None:
        receipt = chain.join(owner, key, pool.id, pool.min_stake, hardware)
        log.info("staked", node=key.address, swarm=format_tokens(pool.min_stake), transaction=receipt.tx_hash)
    if (node := chain.node(key.address)) is None:
        raise ChainUnavailable("The chain does not show the stake yet.")
    return node
