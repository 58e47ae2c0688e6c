"""A running validator, while the operator replaces the orchestrator's key."""

import time

import pytest

from prime_common.p2p.client import Server
from prime_common.protocol.charter import Charter
from prime_common.protocol.reasons import Outcome, Reason
from prime_common.shardcast import Store, serve
from prime_contracts import following
from tests.support.chain import dev_chain, new_key  # noqa: F401
from tests.validator.scene import Scene
from tests.validator.test_service import Network


@pytest.mark.slow
def test_it_leaves_the_old_key_and_still_judges_the_work_of_its_time(dev_chain, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(following, "KEY_CHECK_SECONDS", 0.2)
    scene, operator, successor = Scene(), dev_chain.funded_key(), new_key()
    rules = scene.terms.rules
    changes = {"staking": dev_chain.deployment.staking, "charter": Charter.around(rules)}
    scene.terms = scene.terms.model_copy(update=changes)
    old, new = (Network(dev_chain, scene, tmp_path / "state") for _ in range(2))
    Store(tmp_path / "weights").publish(scene.folder, scene.publisher)
    (origin := Store(tmp_path / "origin")).add_run(origin.put_document(rules.encode()), tmp_path / "weights")
    with (
        serve(tmp_path / "origin") as relay,
        Server(scene.orchestrator, "/ip4/127.0.0.1/tcp/0", old.handle) as first,
        Server(successor, "/ip4/127.0.0.1/tcp/0", new.handle) as second,
    ):
        places = {"endpoints": [*first.endpoints, *second.endpoints], "relays": [relay.url]}
        pool = dev_chain.create_stewarded_pool(operator, scene.orchestrator, rules, **places)
        scene.validator = dev_chain.add_validator(operator, pool)
        with old.running():
            assert old.ask(scene.check(0)).verdict.verdict.outcome is Outcome.ACCEPT
            dev_chain.chain.replace_orchestrator(operator, pool.id, successor.address)
            assert new.ask(scene.check(1)).verdict.verdict.outcome is Outcome.ACCEPT

            later = int(time.time()) + 3600
            framed = new.ask(scene.check(2, "prefill", issued_at=later, deadline=later + 60)).verdict.verdict
            assert (framed.outcome, framed.reason) == (Outcome.REJECT, Reason.BAD_SIGNATURE)
            scene.orchestrator = successor
            assert new.ask(scene.check(3)).verdict.verdict.outcome is Outcome.ACCEPT
