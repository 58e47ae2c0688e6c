# ruff: noqa: F811
import json
import threading
from dataclasses import replace

import pytest

from prime_common.errors import PrimeError
from prime_common.policy.hardware.sizes import Experts, Shape, worker_bytes
from prime_common.policy.hardware.timing import time_decode_step
from prime_common.policy.mixture.routing import Routing
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.rules import ModelFacts, Rules
from prime_node.machine import capacity
from prime_node.machine.diagnosis import Diagnosis
from prime_node.machine.hardware import Gpu
from prime_node.settings import GIB, WorkerSettings
from prime_node.work.throughput import step_parameters
from tests.support.scripted_pool import Worker, make_pool, pool  # noqa: F401
from tests.support.shapes import CONFIGS

QWQ = CONFIGS["Qwen/QwQ-32B"]
H100 = Gpu(0, "H100", 80 * GIB, 0, 0, 30)


def checks(pool, rules, gpus=(), memory_gib=16):
    found = capacity.capacity_checks(pool.pool, pool.terms(rules), WorkerSettings(), gpus, memory_gib * GIB)
    return {one.name: one for one in found}


def publish_config(pool, text):
    (pool.model / "config.json").write_text(text)
    pool.store.publish(pool.model, pool.publisher, full_every=1)


def test_one_h100_is_too_small_for_a_group_of_qwq_and_two_are_not(pool, monkeypatch):
    monkeypatch.setattr(capacity, "_speed", lambda *_: Diagnosis("speed", True, "there is no GPU to time"))
    facts = {"parameters": Shape.from_config(QWQ).parameters, "hidden_size": 5120, "vocabulary_size": 152064}
    sizes = {"group_size": 16, "max_prompt_tokens": 1024, "max_tokens": 8192}
    rules = pool.rules.model_copy(update=sizes | {"model": pool.rules.model.model_copy(update=facts)})
    publish_config(pool, json.dumps(QWQ))
    for guessed in (False, True):
        one, two = checks(pool, rules, [H100], 80), checks(pool, rules, [H100, replace(H100, index=1)], 160)
        assert not one["memory"].ok and "--gpus" in one["memory"].fix and "speed" not in one
        assert two["memory"].ok and ("guess" in two["memory"].detail) == guessed
        pool.origin.close()


def test_the_shape_comes_from_a_relay_also_when_the_newest_version_is_a_delta(pool):
    pool.publish()
    assert capacity.read_shape(pool.pool, pool.terms()).parameters == pool.rules.model.parameters
    found = checks(pool, pool.rules)
    assert found["speed"].ok and "a lease lasts 5 minutes" in found["speed"].detail
    publish_config(pool, '{"hidden_size": -1}')
    assert "hidden_size" in checks(pool, pool.rules)["memory"].fix


def test_a_machine_that_cannot_finish_a_group_within_a_lease_stakes_nothing(make_pool, monkeypatch):
    monkeypatch.setattr(capacity, "serving_bytes", lambda *_: 0)
    worker = Worker(pool := make_pool(max_tokens=10**8, slash_bps=0))
    with pytest.raises(PrimeError, match=r"Nothing was staked\. speed: .* a lease lasts 5 minutes"):
        worker.start().run(threading.Event())
    assert pool.chain.node(worker.address) is None


def test_a_mixture_is_sized_from_its_rules_alone_and_a_step_reads_only_the_experts_of_its_rows():
    air, experts = Shape.from_config(CONFIGS["zai-org/GLM-4.5-Air-Base"]), ExpertFacts(layers=45, count=128, chosen=8)
    model = ModelFacts.model_construct(
        parameters=air.parameters, hidden_size=4096, vocabulary_size=151552, experts=experts
    )
    sizes = 2048, 16384, 16
    assert worker_bytes(capacity.guess_shape(model), *sizes) == pytest.approx(worker_bytes(air, *sizes), rel=0.05)
    one, many = (step_parameters(Rules.model_construct(model=model, group_size=size)) for size in (1, 256))
    assert one == air.parameters // 16 and many == pytest.approx(air.parameters)


@pytest.mark.parametrize("shared_width", [0, 16])
def test_a_mixture_is_timed_with_its_rows_on_different_experts(monkeypatch, shared_width):
    chosen, choose = set(), Routing.choose

    def note(routing, scores):
        chosen.update((experts := choose(routing, scores)).flatten().tolist())
        return experts

    monkeypatch.setattr(Routing, "choose", note)
    shape = Shape(9, 32, 64, 32, 16, 2, 50, True, 0, Experts(8, 6, 2, 8, shared_width))
    assert time_decode_step(shape, "cpu", None, 8, 4) > 0 and len(chosen) == 6
