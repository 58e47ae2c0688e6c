"""Weights that follow a store in place must be, bit for bit, those that a whole load gives."""

import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_common.errors import PrimeError
from prime_common.policy import Policy, generate
from prime_common.policy.loading.folder import EMBEDDINGS, HEAD
from prime_common.replayer import Replayer
from prime_common.shardcast import Client, Follower, Store, Unavailable, content_hash
from prime_common.shardcast.manifest import manifest_path, shard_path
from tests.support.models import random_model, random_sampling
from tests.support.shardcast import PUBLISHER, flip, is_shard, nudge, scripted_relay
from tests.support.tiny import cached_tiny_model, tiny_sampling

COPY_EVERY = 6


@pytest.fixture(autouse=True)
def frequent_copies(monkeypatch):
    monkeypatch.setattr("prime_common.shardcast.fetching.follower.COPY_EVERY", COPY_EVERY)


class Training:
    """Publishes a model whose weights drift, and keeps a copy of each version."""

    def __init__(self, folder, model):
        self.folder, self.store, self.random = folder, Store(folder / "origin"), np.random.default_rng(0)
        self.model, self.hashes = shutil.copytree(model, folder / "model"), []
        self.publish()

    def publish(self):
        self.hashes.append(self.store.publish(self.model, PUBLISHER).content_hash)
        shutil.copytree(self.model, self.copy(len(self.hashes) - 1))

    def step(self, count=1, share=0.01):
        for _ in range(count):
            for path in self.model.glob("*.safetensors"):
                weights = {name: weight.clone() for name, weight in load_file(path).items()}
                twins = HEAD in weights and EMBEDDINGS in weights and weights[HEAD].equal(weights[EMBEDDINGS])
                for weight in weights.values():
                    nudge(weight.view(-1).view(torch.int16).numpy(), self.random, share)
                save_file(weights | ({HEAD: weights[EMBEDDINGS].clone()} if twins else {}), path, {"format": "pt"})
            self.publish()

    def copy(self, version):
        return self.folder / f"v{version}"


class Node:
    """A validator's replayer and its follower. `loads` counts the whole loads."""

    def __init__(self, training, urls):
        self.training, self.urls, self.cache = training, urls, training.folder / "cache"
        self.follower = None
        self.restart()

    def restart(self):
        def load(*arguments):
            self.loads += 1
            Replayer.load(self.replayer, *arguments)

        if self.follower:
            self.follower.close()
        self.follower = Follower(self.cache, lambda: self.urls, PUBLISHER.address, 2, wait_seconds=0)
        self.replayer, self.loads = Replayer(SimpleNamespace(), ["cpu"]), 0
        self.replayer.load = load

    def reach(self, *versions):
        for version in versions:
            self.replayer.follow(self.follower, version, self.training.hashes[version])
            assert_same(self.replayer._policy, Policy(self.training.copy(version)))

    def copies(self):
        return sorted(self.training.hashes.index("0x" + path.name) for path in self.cache.glob("models/*"))

    def shard(self, version):
        return self.cache / "shards" / self.training.store.manifest(version).delta.shards[0].digest


def held(policy):
    packed = {f"packed {name}": layer.read_weight() for name, layer in policy._packed.items()}
    return {name: weight.detach().view(torch.uint8) for name, weight in (packed | policy._model.state_dict()).items()}


def assert_same(policy, other):
    ours, theirs = held(policy), held(other)
    assert ours.keys() == theirs.keys()
    assert all(ours[name].equal(theirs[name]) for name in ours)


@pytest.fixture
def training(tmp_path):
    return Training(tmp_path, cached_tiny_model())


@pytest.fixture
def node(training, origin):
    node = Node(training, [origin.url])
    node.reach(0)
    yield node
    node.follower.close()


def test_a_chain_of_patches_gives_the_same_weights_and_tokens_both_ways_and_writes_no_copy(training, node):
    training.step(4)
    samplings = [tiny_sampling(training.model)]
    for version in (1, 2, 3, 4, 3, 2, 1, 0, 4, 1):
        node.reach(version)
        assert generate(node.replayer._policy, samplings) == generate(Policy(training.copy(version)), samplings)
    assert (node.loads, node.copies()) == (1, [0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["tied", "tied and stored twice", "sharded"])
def test_packed_tied_and_sharded_weights_are_patched(tmp_path, origin, kind, dtype):
    # The embeddings straddle two blocks, and oneDNN pads both sizes.
    options = {"vocab_size": 17_001, "intermediate_size": 523, "tie_word_embeddings": kind != "sharded"}
    random_model(tmp_path / "base", "qwen2", shard_size="1MB" if kind == "sharded" else "1GB", **options)
    if kind == "tied and stored twice":
        weights = load_file(path := tmp_path / "base/model.safetensors")
        save_file(
            {name: each.clone() for name, each in (weights | {HEAD: weights[EMBEDDINGS]}).items()},
            path,
            {"format": "pt"},
        )
    training, samplings = Training(tmp_path, tmp_path / "base"), [random_sampling(0, max_tokens=3)]
    training.step(2)
    policy, loaded = Policy(training.copy(0), dtype=dtype), 0
    with Follower(tmp_path / "cache", [origin.url], PUBLISHER.address, 2) as follower:
        follower.prefetch(0, training.hashes[0])
        for version in (2, 1):
            follower.prefetch(version, training.hashes[version])
            assert follower.patch(policy.patch, training.hashes[loaded], version, training.hashes[version])
            whole, loaded = Policy(training.copy(version), dtype=dtype), version
            assert_same(policy, whole)
            assert generate(policy, samplings) == generate(whole, samplings)


def test_only_the_first_pass_between_two_versions_reads_the_weights_back(training, node, monkeypatch):
    training.step(2)
    node.reach(1, 2)
    monkeypatch.setattr("prime_common.policy.loading.model.read_bits", None)
    node.reach(1, 2, 0)


def test_skipped_versions_are_patched_over_and_a_far_one_is_loaded_whole(training, node):
    training.step(COPY_EVERY + 6)
    node.reach(5)
    assert node.loads == 1
    node.reach(COPY_EVERY + 6)
    assert node.loads == 2


def test_a_full_copy_is_made_now_and_then_and_older_versions_need_no_relay(training, node):
    training.step(last := COPY_EVERY + 4)
    for version in range(1, last + 1):
        node.replayer.follow(node.follower, version, training.hashes[version])
    assert (node.loads, node.copies()) == (1, [COPY_EVERY])
    assert len(list(node.cache.glob("shards/*"))) == len(list(node.cache.glob("trail/*"))) == COPY_EVERY + 2
    node.urls = []
    node.reach(last, COPY_EVERY - 2)
    node.restart()
    node.reach(last)
    with node.follower.using(COPY_EVERY - 1, training.hashes[COPY_EVERY - 1]) as folder:
        assert content_hash(folder) == training.hashes[COPY_EVERY - 1]


def test_large_deltas_never_take_more_than_one_copy_would(training, node):
    training.step(8, share=0.9)
    for version in range(1, 9):
        node.reach(version)
        assert len(node.copies()) == 1
        assert sum(path.stat().st_size for path in node.cache.glob("shards/*")) <= training.store.newest().full_bytes
    assert node.loads == 1


def test_a_lying_relay_changes_nothing_and_an_honest_one_takes_over(training, node, origin):
    training.step()
    with scripted_relay(
        training.store.path, lambda request, body: flip(body) if is_shard(request.path) else body
    ) as liar:
        node.urls = [liar.url]
        with pytest.raises(Unavailable, match="does not match its hash"):
            node.reach(1)
        node.reach(0)
        node.urls = [liar.url, origin.url]
        node.reach(1)
    assert node.loads == 1


def test_a_signed_delta_that_leads_elsewhere_leaves_no_model_in_use(training, node, tmp_path):
    training.step()
    other = Training(tmp_path / "other", cached_tiny_model())
    other.step(share=0.02)
    delta = other.store.manifest(1).delta
    shutil.copy(other.store.path / shard_path(1, delta.shards[0].digest), training.store.path / "versions/1")
    lie = training.store.manifest(1).model_copy(update={"delta": delta}).signed_by(PUBLISHER)
    (training.store.path / manifest_path(1)).write_bytes(lie.encode())
    for _ in range(2):
        with pytest.raises(PrimeError, match="cannot be rebuilt as published"):
            node.reach(1)
        with pytest.raises(PrimeError, match="did not finish"):
            generate(node.replayer._policy, [tiny_sampling(training.model)])
        node.reach(0)


def test_a_proven_delta_proves_nothing_with_its_two_versions_swapped(training, node, tmp_path):
    training.step()
    node.reach(1)
    swapped = Training(tmp_path / "swapped", training.copy(1))
    shutil.copytree(training.copy(0), swapped.model, dirs_exist_ok=True)
    swapped.publish()
    delta = training.store.manifest(1).delta.model_copy(update={"base": swapped.hashes[0]})
    lie = swapped.store.manifest(1).model_copy(update={"delta": delta}).signed_by(PUBLISHER)
    (swapped.store.path / manifest_path(1)).write_bytes(lie.encode())
    shutil.copytree(swapped.store.path, training.store.path, dirs_exist_ok=True)
    node.follower._trail.trim(0, 0)  # as later versions would
    node.follower.prefetch(0, swapped.hashes[0])
    with pytest.raises(PrimeError, match="cannot be rebuilt as published"):
        node.replayer.follow(node.follower, 1, swapped.hashes[1])


@pytest.mark.parametrize("name", [EMBEDDINGS, "model.layers.0.mlp.up_proj.weight", "model.norm.weight"])
def test_the_check_sees_every_bit_as_it_is(tmp_path, name, monkeypatch):
    """If two NaNs passed for each other, undoing a proven delta would leave their difference in a real weight."""
    monkeypatch.setattr("prime_common.policy.loading.patching._PIECE_WEIGHTS", 999)
    random_model(tmp_path, "qwen2", intermediate_size=2048)
    policy, bits = Policy(tmp_path), load_file(tmp_path / "model.safetensors")[name].view(-1).view(torch.int16).numpy()
    places = np.arange(len(bits))
    wanted, seen = (places + 0x7F81).astype(np.int16), []
    update = SimpleNamespace(
        changes=lambda: [(name, places, wanted - bits)], check=lambda read: seen.extend(read(name))
    )
    policy.patch(update)
    assert np.array_equal(np.concatenate(seen), wanted)


def test_weights_that_went_wrong_in_memory_are_found_by_the_next_new_patch(training, node):
    training.step()
    node.replayer._policy._model.model.norm.weight.data[0] += 1
    node.reach(1)
    assert node.loads == 2


@pytest.mark.parametrize("damage", [flip, lambda data: data[:9], lambda data: data + b"more"])
def test_a_damaged_delta_is_downloaded_again_even_on_a_proven_way(training, node, damage):
    training.step()
    node.reach(1)
    node.shard(1).write_bytes(damage(whole := node.shard(1).read_bytes()))
    node.reach(0)
    assert (node.loads, node.shard(1).read_bytes()) == (1, whole)


def test_a_patch_that_fails_halfway_gives_way_to_a_whole_load(training, node):
    training.step(3)
    node.reach(3)
    node.shard(1).write_bytes(flip(node.shard(1).read_bytes()))
    node.urls = []
    node.reach(0)
    assert node.loads == 2


@pytest.mark.parametrize("place", [20, -1])
def test_a_damaged_full_copy_and_a_damaged_trail_are_replaced(training, node, place):
    training.step(3)
    node.reach(1, 2)
    data = bytearray((path := next(node.cache.glob("models/*/model.safetensors"))).read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    (path := next(node.cache.glob("trail/1-*"))).write_bytes(path.read_bytes().replace(b'"size":', b'"size":1'))
    node.restart()
    node.reach(2, 3, 1)
    assert node.loads == 1


def test_a_folder_that_is_deleted_while_in_use_is_filled_again(training, node):
    training.step(2)
    node.reach(1)
    shutil.rmtree(node.cache)
    node.reach(2, 0)
    assert node.copies() == [2]
    with node.follower.using(1, training.hashes[1]) as folder:
        assert (node.loads, content_hash(folder)) == (1, training.hashes[1])


def test_weights_that_are_damaged_between_their_check_and_their_load_judge_nothing(training, node):
    def damage_and_load(folder, policy_hash):
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-4096, 2)
            file.write(bytes(4096))
        node.replayer.load = load
        load(folder, policy_hash)

    node.restart()
    load, node.replayer.load = node.replayer.load, damage_and_load
    with pytest.raises(PrimeError, match="damaged on disk while it was read"):
        node.reach(0)
    node.reach(0)


def test_a_new_config_or_weights_that_are_not_bf16_are_loaded_whole(training, node):
    config = json.loads((path := training.model / "config.json").read_text())
    path.write_text(json.dumps(config | {"rms_norm_eps": 1e-3}))
    training.step()
    node.reach(1)
    assert (node.loads, node.replayer._policy._model.config.rms_norm_eps) == (2, 1e-3)
    weights = load_file(path := training.model / "model.safetensors")
    save_file({name: weight.half() for name, weight in weights.items()}, path, {"format": "pt"})
    training.step(2)
    node.reach(2, 3)
    assert node.loads == 4


def test_an_engine_that_reloads_gets_folders_ahead_and_keeps_no_delta(training, node):
    training.step(2)
    node.follower.in_place = False
    for version in (1, 2):
        node.follower.prefetch(version, training.hashes[version])
    assert (node.copies(), list(node.cache.glob("shards/*"))) == ([1, 2], [])


@pytest.mark.parametrize("victim", ["trail.write_atomically", "client.write_block", "cache.Cache.tidy"])
def test_a_kill_in_mid_update_loses_nothing(training, node, origin, victim):
    training.step(COPY_EVERY)
    node.reach(1)
    node.follower.close()
    code = (
        "import os, pathlib, sys; from prime_common.shardcast import Follower;"
        "from prime_common.shardcast.fetching import cache, client, follower, trail;"
        f"follower.COPY_EVERY = {COPY_EVERY}; {victim} = lambda *_: os.kill(os.getpid(), 9);"
        "Follower(pathlib.Path(sys.argv[1]), [sys.argv[2]], sys.argv[3], 2).prefetch(int(sys.argv[4]), sys.argv[5])"
    )
    arguments = node.cache, origin.url, PUBLISHER.address, str(COPY_EVERY), training.hashes[-1]
    assert subprocess.run([sys.executable, "-c", code, *arguments], check=False).returncode == -signal.SIGKILL
    node.restart()
    node.reach(COPY_EVERY, COPY_EVERY - 1)
    assert node.loads == 1


def test_a_follower_and_a_plain_client_take_over_each_others_folder(training, origin):
    training.step(3)
    with Client(training.folder / "cache", [origin.url], PUBLISHER.address) as client:
        client.fetch(1, training.hashes[1])
    node = Node(training, [origin.url])
    node.reach(1, 2)
    assert (node.loads, node.copies()) == (1, [1])
    node.follower.close()
    with Client(node.cache, [origin.url], PUBLISHER.address) as client:
        assert content_hash(client.fetch_newest()[1]) == training.hashes[3]
