import os
import time

import numpy as np
import psutil
import pytest
import torch

from prime_common.errors import Cancelled, FatalError
from prime_common.runtime.threads import beside
from prime_trainer.islands import outer
from prime_trainer.islands.group import GroupBroke
from tests.support.islands import NESTEROV, learn, together

SIZE = 30 * 50 + 7


def same(*envoys):
    return len({envoy.outer.hash() for envoy in envoys}) == 1


def queue_up(envoy, step=0):
    arriving = beside("newcomer", lambda: envoy.arrive(step, None))
    time.sleep(1)
    return arriving


def test_three_islands_take_nesterovs_step_on_the_mean_over_their_tokens(sea, monkeypatch):
    monkeypatch.setattr(outer, "BUCKET_VALUES", 600)  # three buckets, and a short last one
    envoys, tokens, random = sea.met("a", "b", "c", **NESTEROV), np.array([100, 300, 600]), np.random.default_rng(0)
    plain = torch.zeros(SIZE, requires_grad=True)
    optimizer = torch.optim.SGD([plain], lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(4):
        changes = random.normal(size=(3, SIZE))
        works = (learn(*each, loss=number) for number, each in enumerate(zip(envoys, changes, tokens, strict=True)))
        agreed = together(*works)
        plain.grad = torch.tensor(tokens @ changes / 1000).float()
        optimizer.step()
    assert same(*envoys)
    assert np.abs(envoys[0].outer.weights.values - plain.detach().numpy()).max() < 0.005 * plain.abs().max().item()
    assert [(each.step, each.cursor, each.place, each.counted_share) for each in agreed] == [
        (4, "after 4", place, share) for place, share in enumerate([0.1, 0.3, 0.6])
    ]
    assert all(each.metrics == {"tokens": 1000, "loss": 1.5} and each.speeds == (100, 300, 600) for each in agreed)


def test_root_weighting_makes_up_for_the_smaller_batches(sea):
    a, b = sea.met("a", "b", weighting="root")
    together(learn(a, 0.6, tokens=36), learn(b, 0.8, tokens=64))
    assert a.outer.weights.values == pytest.approx(-1)


def test_a_change_too_small_for_int8_arrives_in_the_end(sea):
    a, b = sea.met("a", "b")
    change = np.tile([1.0, 0.001], SIZE)[:SIZE]
    for _ in range(40):
        together(learn(a, change), learn(b, change))
    assert np.abs(a.outer.weights.values + 40 * change).max() < 0.01  # and without feedback, 0.04


def test_a_long_cursor_reaches_the_others(sea):
    a, b = sea.met("a", "b")
    metrics = {"tokens": 1, "learn_seconds": 1}
    _, heard = together(lambda: a.contribute(5, "é" * 3000, metrics), lambda: b.arrive(0, None))
    assert (heard.step, heard.cursor) == (5, "é" * 3000)


@pytest.mark.parametrize("own_step", [0, 1])
def test_a_newcomer_takes_the_weights_and_the_momentum_of_a_peer(sea, own_step):
    (a,) = sea.met("a", **NESTEROV)
    learn(a, 1)()
    b = sea.island("b", **NESTEROV)
    b.outer.weights.values[:] = 5
    arriving = queue_up(b, own_step)
    assert learn(a, 2)().counted_share == 1
    assert (arriving.result(30).step, arriving.result().cursor) == (2, "after 2")
    together(learn(a, 3), learn(b, 4))
    assert same(a, b)


@pytest.mark.parametrize("fatal_call", ["swap", "gather"])
def test_an_island_that_dies_in_an_exchange_costs_the_others_none_of_their_work(sea, fatal_call):
    a, b, c = sea.met("a", "b", "c")

    def die(*_):
        c.group.close()
        raise Cancelled

    swap = c.group.swap
    c.group.swap = die if fatal_call == "swap" else lambda rows: (swap(rows), setattr(c.group, "gather", die))[0]
    dying = beside("c", learn(c, 100))
    agreed = together(learn(a, 1), learn(b, 3))
    assert isinstance(dying.exception(), Cancelled)
    assert [len(each.speeds) for each in agreed] == [2, 2]
    assert same(a, b) and a.outer.weights.values == pytest.approx(-2)


def test_an_island_that_missed_the_hashes_does_not_take_the_step_twice(sea):
    a, b = sea.met("a", "b")
    gather_notes = b.group.gather_notes

    def lose_the_reply(note):
        notes = gather_notes(note)
        if len(note) == 64:
            b.group.gather_notes = gather_notes
            raise GroupBroke("lost")
        return notes

    b.group.gather_notes = lose_the_reply
    late = beside("b", learn(b, 3))
    assert learn(a, 1)().step == 1
    learn(a, 5)()
    assert late.result(30).step == 2
    assert same(a, b) and a.outer.weights.values == pytest.approx(-7)


def test_weights_that_differ_by_one_bit_stop_every_island(sea):
    a, b = sea.met("a", "b")
    b.outer.weights.values.view(np.int32)[17] = 1
    for stopping in [beside("island", learn(envoy, 0)) for envoy in (a, b)]:
        with pytest.raises(FatalError, match=r"weights differ at step 1.*a has \w+, b has \w+"):
            stopping.result(30)


@pytest.mark.parametrize("own_step", [0, 50])
def test_an_island_of_another_run_is_turned_away_and_harms_nobody(sea, own_step):
    (a,) = sea.met("a")
    stranger = sea.island("stranger", terms="another run")
    arriving = queue_up(stranger, own_step)
    working = beside("a", learn(a, 1))
    with pytest.raises(FatalError, match="This island and a are not of one run"):
        arriving.result(30)
    stranger.group.close()
    assert working.result(30).step == 1
    assert a.outer.weights.values == pytest.approx(-1)


def test_islands_that_reached_one_step_apart_go_on_from_the_weights_of_the_most(sea):
    envoys = sea.met("a", "b", "c")
    for envoy, value in zip(envoys, (1, 2, 2), strict=True):
        envoy.outer.weights.values[:] = value
    together(*(lambda envoy=envoy: envoy.arrive(7, None) for envoy in envoys))
    assert same(*envoys) and envoys[0].outer.weights.values == pytest.approx(2)


def test_a_newcomer_that_cannot_reach_the_others_gives_up(sea):
    (a,) = sea.met("a")
    b = sea.island("b")

    def fail(_):
        raise GroupBroke("no route")

    b.group.gather_notes = fail
    arriving, working = queue_up(b), beside("a", learn(a, 1))
    with pytest.raises(FatalError, match="has a route to each"):
        arriving.result(40)
    b.group.close()
    assert working.result(30).step == 1


def test_islands_go_on_when_the_lighthouse_is_started_again(sea):
    a, b = sea.met("a", "b")
    sea.put_out_light()
    waiting = [beside("island", learn(envoy, 1)) for envoy in (a, b)]
    time.sleep(1)
    sea.light()
    deadline = time.monotonic() + 40

    def go_on(envoy, first):
        agreed = first.result(40)
        while len(agreed.speeds) < 2 and time.monotonic() < deadline:  # one may have been back first
            time.sleep(0.2)
            agreed = learn(envoy, 1)()
        return agreed.step

    steps = together(lambda: go_on(a, waiting[0]), lambda: go_on(b, waiting[1]))
    assert steps[0] == steps[1] >= 1 and same(a, b)


def test_a_stop_ends_the_wait_for_a_slow_island(sea):
    a, _ = sea.met("a", "b")
    waiting = beside("a", learn(a, 1))
    sea.stop.set()
    assert isinstance(waiting.exception(10), Cancelled)


def test_every_socket_listens_on_the_named_interface_alone(sea):
    def listening():
        return {each.laddr for each in psutil.Process(os.getpid()).net_connections() if each.status == "LISTEN"}

    before = listening()
    sea.met("a", "b")
    opened = listening() - before
    assert len(opened) >= 6  # a store, a manager and gloo, for each
    assert {address.ip for address in opened} == {"127.0.0.1"}
