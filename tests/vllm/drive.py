"""Runs in vLLM's own environment: puts our engine through a plan, and writes down what it generated."""

import json
import sys
import threading
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import torch

from prime_common.engines.vllm_engine import VllmEngine
from prime_common.errors import PrimeError
from prime_common.policy import check_reference, read_weights
from prime_common.protocol.group import Reference, Sampling
from tests.support.turns import on, play

# So small that prompts are prefilled in chunks, and that requests wait, and are preempted.
CPU_OPTIONS = {
    "worker_cls": "tests.vllm.cpu_kernels.Worker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "max_num_seqs": 6,
    "max_num_batched_tokens": 32,
    "block_size": 32,
    "num_gpu_blocks_override": 8,
}


class CancelLater(threading.Event):
    def __init__(self, steps):
        super().__init__()
        self._steps = steps

    def is_set(self):
        self._steps -= 1
        return self._steps < 0


class Difference:
    """The update from one folder to another."""

    def __init__(self, old, new):
        self._old, self._new = (
            {name: weight.view(torch.int16).numpy().ravel() for name, weight in read_weights(Path(folder))}
            for folder in (old, new)
        )
        self.folder = lambda: nullcontext(Path(new))

    def changes(self):
        for name, bits in self._new.items():
            places = np.flatnonzero(bits != self._old[name])
            yield name, places, (bits - self._old[name])[places]

    def check(self, read):
        if wrong := [name for name, bits in self._new.items() if not np.array_equal(*read(name), bits)]:
            raise PrimeError(f"The patch left {wrong} wrong.")


def watch_scheduler(engine, counts):
    """Counts the events that must not shift a proof, so that the test knows they happened."""
    scheduler = engine._engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule

    def counting(*arguments, **named):
        plan = schedule(*arguments, **named)
        counts["preempted"] += len(plan.preempted_req_ids or ())
        for request in plan.scheduled_new_reqs:
            counts["resumed"] += len(request.prefill_token_ids) > len(request.prompt_token_ids)
            counts["uncached"] += request.sampling_params.skip_reading_prefix_cache
            counts["prefix_hits"] += request.num_computed_tokens > 0
            end = request.num_computed_tokens + plan.num_scheduled_tokens[request.req_id]
            counts["chunked"] += end < len(request.prefill_token_ids)
        return plan

    scheduler.schedule = counting
    return scheduler


def stream(engine, samplings, join_every, exhaust_memory_at):
    """Each group joins while others run, beside a twin that is dropped two steps later."""
    tickets, ended, twins = [], {}, {}
    for number in count():
        if number % join_every == 0 and len(tickets) < len(samplings):
            sampling = samplings[len(tickets)]
            tickets.append(engine.add(sampling))
            twins[number + 2] = engine.add(sampling.model_copy(update={"max_tokens": 9, "stop_tokens": ()}))
        if number in twins:
            engine.drop(twins.pop(number))
        if number == exhaust_memory_at:
            assert 0 <= engine.waiting_rows < engine.rows
            engine._engine.step = lambda: torch.empty(2**60, dtype=torch.uint8)
        ended |= engine.step()
        if len(tickets) == len(samplings) and not engine.rows:
            break
    assert sorted(ended) == tickets
    return [ended[ticket] for ticket in tickets]


def encoded(group):
    return [completion.encode().decode() for completion in group]


def run_step(engine, step, results):
    if "load" in step:
        return engine.load(Path(step["load"]))
    if "update" in step:
        old, new = step["update"]
        return engine.patch(Difference(old, new)) if engine.can_patch else engine.load(Path(new))
    if "call" in step:
        return engine._engine.collective_rpc(step["call"])
    if "touch" in step:
        return Path(step["touch"]).touch()
    if "reference" in step:
        return check_reference(Reference.decode(step["reference"]), engine.generate)
    if "episode" in step:
        played = play(on(engine), Sampling.decode(step["episode"]), step["turns"], leaving=0)
        engine.release(played[0][0].episode)
        return [(sampling.encode().decode(), encoded(group)) for sampling, group in played]
    if "last_turn_of" in step:
        step = {"samplings": [results[step["last_turn_of"]]["value"][-1][0]]}
    samplings = [Sampling.decode(sampling) for sampling in step["samplings"]]
    if "join_every" in step:
        groups = stream(engine, samplings, step["join_every"], step.get("exhaust_memory_at"))
    else:
        groups = engine.generate(samplings, CancelLater(step["cancel_after"]) if "cancel_after" in step else None)
    return [encoded(group) for group in groups]


def main(plan_path, results_path, ranks):
    from vllm.model_executor.models import registry  # after the engine has set its variables

    # vLLM inspects a model's class in a new process, to keep CUDA out of this one. That would import it all again.
    registry._run_in_subprocess = lambda inspect: inspect()
    engine, results, watched = VllmEngine(["cpu"] * ranks, 128, CPU_OPTIONS), {}, None
    counts = dict.fromkeys(("preempted", "resumed", "uncached", "prefix_hits", "chunked"), 0)
    for name, step in json.loads(plan_path.read_text()).items():
        try:
            results[name] = {"value": run_step(engine, step, results)}
        except PrimeError as error:
            results[name] = {"error": type(error).__name__, "message": str(error)}
        if engine._engine and watched is None:
            watched = watch_scheduler(engine, counts)
        results[name] |= counts | {"memory_failures": engine.memory_failures, "can_patch": engine.can_patch}
        counts.update(dict.fromkeys(counts, 0))
        print(name, {key: value for key, value in results[name].items() if key != "value"}, flush=True)
    engine.close()
    results_path.write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
