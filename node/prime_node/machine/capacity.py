"""Whether this machine can hold one of a pool's groups, and finish it within a lease."""

import gc
import json
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import Experts, Shape
from prime_common.protocol.leases import Terms
from prime_common.protocol.rules import ModelFacts, Rules
from prime_common.protocol.signing import Key
from prime_common.serving import serving_bytes
from prime_common.shardcast import Unavailable
from prime_common.shardcast.fetching.peeking import fetch_small_file
from prime_contracts.records import Pool
from prime_node.machine.diagnosis import Diagnosis, diagnose
from prime_node.machine.hardware import Gpu
from prime_node.pool.membership import format_period
from prime_node.pool.model_size import stated_shape
from prime_node.pool.rules import ask_pool
from prime_node.settings import GIB, WorkerSettings

_USUAL_LEASE_SECONDS = 1800
_HEAD_SIZE, _KEY_HEADS = 64, 16  # of a guessed shape
_SMALLER = "or choose a pool with a smaller model or shorter replies."


def capacity_checks(
    pool: Pool, terms: Terms, settings: WorkerSettings, gpus: Sequence[Gpu], memory_bytes: int
) -> Iterator[Diagnosis]:
    """`memory_bytes` is that of all the GPUs, or the host's if there is none."""
    try:
        shape = find_shape(pool, terms)
    except PrimeError as error:
        yield Diagnosis("memory", False, "the pool's model cannot be sized", f"{error} Tell the pool's operator.")
        return
    yield (memory := memory_check(terms.rules, shape, gpus, memory_bytes))
    if memory.ok:
        yield _speed(shape or guess_shape(terms.rules.model), terms.rules, settings, gpus, _read_lease_seconds(pool))


def memory_check(rules: Rules, shape: Shape | None, gpus: Sequence[Gpu], memory_bytes: int) -> Diagnosis:
    caveat = "" if shape else ". No relay gave the model's config.json, so its shape is a guess"
    shape = shape or guess_shape(rules.model)
    device_class, longest = "cuda" if gpus else "cpu", "episodes" if rules.episodes else "replies"
    need = serving_bytes(shape, rules, device_class, max(len(gpus), 1))
    detail = (
        f"{memory_bytes / GIB:.1f} GiB of {'GPU memory' if gpus else 'RAM'}; one group of the longest {longest} needs "
        f"{need / GIB:.1f} GiB, of which the weights take {shape.weight_bytes(device_class) / GIB:.1f}{caveat}"
    )
    return diagnose("memory", memory_bytes >= need, detail, f"Add GPUs with --gpus, {_SMALLER}")


def find_shape(pool: Pool, terms: Terms) -> Shape | None:
    """None if no relay gives it."""
    with suppress(Unavailable):
        return read_shape(pool, terms)
    return None


def read_shape(pool: Pool, terms: Terms) -> Shape:
    try:
        config = json.loads(fetch_small_file(terms.weight_relays(pool.relays), terms.rules.publisher, "config.json"))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise PrimeError("The model's config.json is not a JSON object.")
    return stated_shape(config, terms.rules)


def guess_shape(model: ModelFacts) -> Shape:
    """Today's usual proportions, with the rules' own width, vocabulary and number of weights."""
    heads = max(model.hidden_size // _HEAD_SIZE, 1)
    key_heads = max(count for count in range(1, _KEY_HEADS + 1) if heads % count == 0)
    hidden = heads * _HEAD_SIZE
    layer = Shape(1, hidden, 4 * hidden, hidden, key_heads * _HEAD_SIZE, heads, max(model.vocabulary_size, 1), True, 0)
    inner = model.parameters - layer.head_parameters
    if not (facts := model.experts):
        return replace(layer, layers=max(round(inner / layer.layer_parameters), 1))
    attention = replace(layer, mlp_size=0).layer_parameters
    width = max((inner // facts.layers - attention) // (3 * hidden * facts.count), 1)
    return replace(layer, layers=facts.layers, experts=Experts(facts.layers, facts.count, facts.chosen, width))


def _read_lease_seconds(pool: Pool) -> int | None:
    # A throwaway key, so that the orchestrator does not take this for the node's daemon.
    with suppress(PrimeError):
        return ask_pool(pool, Key(secrets.token_bytes(32))).lease_seconds
    return None


def time_one_group(shape: Shape, rules: Rules, settings: WorkerSettings, gpus: Sequence[Gpu]) -> float:
    """The torch engine's seconds for one token of each of a group's replies."""
    import torch

    from prime_common.policy.hardware.timing import time_decode_step

    device = f"cuda:{gpus[0].index}" if gpus else "cpu"
    dtype = getattr(torch, settings.precision) if settings.precision else None
    context_tokens = rules.max_sequence_tokens // 2
    try:
        return time_decode_step(shape, device, dtype, rules.group_size, context_tokens)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _speed(shape: Shape, rules: Rules, settings: WorkerSettings, gpus: Sequence[Gpu], lease: int | None) -> Diagnosis:
    """The timing is rough and few replies are the longest, so it fails only if half that length would be late."""
    try:
        step_seconds = time_one_group(shape, rules, settings, gpus)
    except (PrimeError, OSError, RuntimeError) as error:
        return Diagnosis(
            "speed", False, "the engine cannot be timed", f"{error!s:.300} Check the device and its driver."
        )
    longest, allowed = step_seconds * rules.max_tokens, lease or _USUAL_LEASE_SECONDS
    detail = (
        f"about {rules.group_size / step_seconds:.0f} tokens a second for one group on the torch engine; the longest "
        f"replies would take {format_period(math.ceil(longest))}, and a lease {'' if lease else 'usually '}lasts "
        f"{format_period(allowed)}"
    )
    return diagnose("speed", longest <= 2 * allowed, detail, f"Use a faster GPU, {_SMALLER}")
