"""Whether this machine and this wallet can serve a pool. `check` prints these, and `start` stakes only if they pass."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec

import psutil

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import Shape
from prime_common.protocol.base import Address
from prime_common.protocol.leases import Terms
from prime_common.protocol.rules import Rules
from prime_common.runtime.machine import free_disk_bytes, memory_bytes
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.records import Hardware, Pool
from prime_contracts.transactions.fees import quote_fees
from prime_contracts.units import format_tokens
from prime_node.machine.capacity import capacity_checks, find_shape, memory_check
from prime_node.machine.diagnosis import Diagnosis, diagnose
from prime_node.machine.hardware import Gpu, read_gpus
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
    pool: Pool, terms: Terms, gpus: Sequence[Gpu], state: StateFolder, settings: WorkerSettings
) -> Iterator[Diagnosis]:
    yield _requirements(pool, describe_hardware(gpus, state))
    yield from capacity_checks(pool, terms, settings, gpus, _total_bytes(gpus))
    yield _disk(terms.rules, state, settings)


def fit_faults(
    pool: Pool, rules: Rules, shape: Shape | None, gpus: Sequence[Gpu], state: StateFolder, settings: WorkerSettings
) -> list[str]:
    """Why a new node on this machine could not serve the pool, as far as that shows without opening an engine."""
    return _faults(
        _requirements(pool, describe_hardware(gpus, state)), *_run_checks(rules, shape, gpus, state, settings)
    )


def check_run(state: StateFolder, settings: WorkerSettings, pool: Pool, terms: Terms) -> None:
    """Raises if a staked node cannot serve the run. The one run of a pool with no charter was checked at the stake."""
    disk_cap(terms.rules, settings.max_disk_gib)
    if terms.charter:
        shape, gpus = find_shape(pool, terms), read_gpus(settings.gpus)
        if faults := _faults(*_run_checks(terms.rules, shape, gpus, state, settings)):
            raise PrimeError(f"The pool's run does not fit this machine. {' '.join(faults)}")


def _run_checks(
    rules: Rules, shape: Shape | None, gpus: Sequence[Gpu], state: StateFolder, settings: WorkerSettings
) -> Iterator[Diagnosis]:
    device_class = "cuda" if gpus else "cpu"
    has = {"torch", *(["vllm"] if gpus and find_spec("vllm") else [])}
    engines = sorted(has if settings.engine == "auto" else has & {settings.engine})
    runs_here = device_class in rules.device_classes and not set(rules.engines).isdisjoint(engines)
    takes = printable(f"{list(rules.engines)} on {list(rules.device_classes)}"[:100])
    detail = f"this machine has {engines} on {device_class}, and the run takes {takes}"
    yield diagnose("engine", runs_here, detail, "Change --engine or --gpus, or choose another pool.")
    yield memory_check(rules, shape, gpus, _total_bytes(gpus))
    yield _disk(rules, state, settings)


def _faults(*checks: Diagnosis) -> list[str]:
    return [check.describe() for check in checks if not check.ok]


def _requirements(pool: Pool, hardware: Hardware) -> Diagnosis:
    short = [
        f"{name} is {getattr(hardware, name)}, and the pool asks for {least}"
        for name, least in asdict(pool.requirements).items()
        if getattr(hardware, name) < least
    ]
    detail = "; ".join(short) or "this machine meets the pool's hardware requirements"
    return diagnose("requirements", not short, detail, "Add GPUs with --gpus, or choose another pool.")


def _total_bytes(gpus: Sequence[Gpu]) -> int:
    return len(gpus) * min(gpu.memory_bytes or memory_bytes() for gpu in gpus) if gpus else memory_bytes()


def _disk(rules: Rules, state: StateFolder, settings: WorkerSettings) -> Diagnosis:
    try:
        cap = disk_cap(rules, settings.max_disk_gib)
    except PrimeError as error:
        return Diagnosis("disk", False, "the cap is too low", str(error))
    room, need = _disk_room(state), weights_budget(rules)
    detail = f"{room / GIB:.1f} GiB for {state.path}; the weights need {need / GIB:.1f} GiB, the cap is {cap / GIB:.1f}"
    return diagnose("disk", room >= need, detail, "Free some space, or pass a --state-dir on a larger disk.")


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
