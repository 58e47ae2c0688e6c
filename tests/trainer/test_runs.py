"""A trainer in a pool that hosts one run after another."""

import threading
from contextlib import ExitStack

import pytest

from prime_common.errors import PrimeError
from prime_common.p2p.client import Server
from prime_common.protocol.messages import Batch, GetRules, RequestBatch, RulesReply
from prime_common.runtime.run import RunSettings
from prime_trainer.starting import _connect
from tests.support.chain import dev_chain, make_rules, new_key  # noqa: F401
from tests.support.training import prepare_job


def test_two_runs_with_the_same_settings_have_other_rules_and_each_keeps_its_own(short_config, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    configs = [short_config(tmp_path / name) for name in "ab"]
    for config in configs:
        config.write_text(config.read_text().replace("[run]\n", '[run]\npool_dir = ".."\n'))
    first, second, again = (prepare_job(config).rules for config in (*configs, configs[0]))
    assert first == again and first.salt != second.salt


def test_it_waits_until_its_run_is_served_and_names_it_and_an_earlier_run_is_refused(dev_chain):  # noqa: F811
    operator, orchestrator, stop = dev_chain.funded_key(), new_key(), threading.Event()
    first, second = make_rules(), make_rules(max_tokens=65)
    served, asked = [first, first, second], []

    def handle(_peer, request):
        asked.append(request)
        return RulesReply(rules=served.pop(0), time=0) if isinstance(request, GetRules) else Batch()

    with Server(orchestrator, "/ip4/127.0.0.1/tcp/0", handle) as server, ExitStack() as stack:
        pool = dev_chain.create_stewarded_pool(operator, orchestrator, first, endpoints=server.endpoints)
        dev_chain.chain.open_run(operator, pool.id, second.hash())
        run = RunSettings(model="test", deployment=dev_chain.deployment_path)
        _connect(stack, run, second, new_key(), stop).call_until(RequestBatch(step=1), stop)
        assert asked == [*[GetRules()] * 3, RequestBatch(step=1, rules_hash=second.hash())]
        with pytest.raises(PrimeError, match="has since opened run 2"):
            _connect(stack, run, first, new_key(), stop)
