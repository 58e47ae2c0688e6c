"""Whether this machine and this wallet can serve a pool. `check` prints these, and `start` stakes only if they pass."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import psutil

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.rules import Rules
from prime_common.runtime.machine import free_disk_bytes, memory_bytes
from prime_contracts.client import Chain
from prime_contracts.records import Hardware, Pool
from prime_contracts.transactions.fees import quote_fees
from prime_contracts.units import format_tokens
from prime_node.machine.capacity import capacity_checks
from prime_node.machine.diagnosis import Diagnosis, diagnose
from prime_node.machine.hardware import Gpu
from prime_node.settings import GIB, WorkerSettings
from prime_node.state.folder import StateFolder, folder_bytes
from prime_node.work.weights import disk_cap, weights_budget

_MIB = 2**20
_JOIN_GAS = 400_000


def describe_hardware(gpus: Sequence[Gpu], state: StateFolder) -> Hardware:
    return Hardware(
        gpu_count=len(gpus),
        gpu_memory_mib=min((gpu.memory_bytes or memory_bytes() for gpu in gpus), default=0) // _MIB,
        cpu_cores=psutil.cpu_count() or 1,
        memory_mib=memory_bytes() // _MIB,
        disk_gib=_disk_room(state) // GIB,
        gpu_model=gpus[0].name.encode("ascii", "replace").decode()[:64] if gpus else "",
    )


def machine_checks(
    pool: Pool, rules: Rules, gpus: Sequence[Gpu], state: StateFolder, settings: WorkerSettings
) -> Iterator[Diagnosis]:
    hardware = describe_hardware(gpus, state)
    short = [
        f"{name} is {getattr(hardware, name)}, and the pool asks for {least}"
        for name, least in asdict(pool.requirements).items()
        if getattr(hardware, name) < least
    ]
    detail = "; ".join(short) or "this machine meets the pool's hardware requirements"
    yield diagnose("requirements", not short, detail, "Add GPUs with --gpus, or choose another pool.")

    total_bytes = hardware.gpu_count * hardware.gpu_memory_mib * _MIB if gpus else memory_bytes()
    yield from capacity_checks(pool, rules, settings, gpus, total_bytes)

    try:
        cap = disk_cap(rules, settings.max_disk_gib)
    except PrimeError as error:
        yield Diagnosis("disk", False, "the cap is too low", str(error))
        return
    room, need = _disk_room(state), weights_budget(rules)
    detail = f"{room / GIB:.1f} GiB for {state.path}; the weights need {need / GIB:.1f} GiB, the cap is {cap / GIB:.1f}"
    yield diagnose("disk", room >= need, detail, "Free some space, or pass a --state-dir on a larger disk.")


def check_run(settings: WorkerSettings, pool: Pool, rules: Rules) -> None:
    """Raises if a staked node cannot serve the run on this machine."""
    disk_cap(rules, settings.max_disk_gib)


def wallet_checks(chain: Chain, pool: Pool, owner: Address) -> Iterator[Diagnosis]:
    gas, need = chain.gas_balance(owner), _JOIN_GAS * quote_fees(chain.state).max_fee
    detail = f"{owner} holds {format_tokens(gas)} ETH; joining costs up to about {format_tokens(need)}"
    can_pay = gas >= max(need, 1) or bool(chain.state.code(owner))  # a Safe's gas is paid by whoever executes
    yield diagnose("gas", can_pay, detail, f"Send ETH on chain {chain.deployment.chain_id} to {owner}.")
    tokens = chain.token_balance(owner)
    detail = f"{owner} holds {format_tokens(tokens)} SWARM; the stake is {format_tokens(pool.min_stake)}"
    yield diagnose("stake", tokens >= pool.min_stake, detail, "Get SWARM: prime-contracts faucet --wallet FILE")


def _disk_room(state: StateFolder) -> int:
    return free_disk_bytes(state.path) + sum(map(folder_bytes, state.weights_folders()))
