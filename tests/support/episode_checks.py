"""What the tests of episodes in a pool read and assert."""

import struct
import threading
from itertools import compress

from prime_common.protocol.payload import unpack_tokens
from prime_orchestrator.store.tables import NodeRow
from prime_trainer.supply.pool import read_pages
from tests.support.episode_pool import logprob_of


def take_batch(pool, step=1):
    class Line:
        def call_until(self, request, stop):
            return pool.call(pool.trainer, request)

    return read_pages(Line(), step, threading.Event())


def sampled_by_episode(group):
    mask = iter(group.mask)
    return [tuple(compress(tokens, [next(mask) for _ in tokens])) for tokens in map(unpack_tokens, group.packed)]


def assert_is_the_script(pool, group, leases):
    first, second, third = map(pool.says, leases)
    assert sampled_by_episode(group) == [first[0] + second[0] + third[0], first[1] + second[1]]
    tokens = [token for packed in group.packed for token in unpack_tokens(packed)]
    expected = tuple(logprob_of(token) if own else 0 for token, own in zip(tokens, group.mask, strict=True))
    assert struct.unpack(f"<{len(tokens)}f", group.logprobs) == expected
    assert group.task_rewards == (1, 0)


def same_turn(*leases):
    return len({(lease.assignment.sampling, lease.assignment.policy_hash) for lease in leases}) == 1


def window_of(pool, node):
    with pool.database.transaction() as db:
        return db.get_one(NodeRow, node.address).window
