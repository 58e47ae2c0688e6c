"""One daemon through the runs of a pool, with a real chain, origin and relay."""

import threading

import pytest
from structlog.testing import capture_logs

from prime_common.p2p.client import Server
from prime_common.protocol.charter import Charter
from prime_common.protocol.messages import RequestJob, ReturnCheck
from prime_common.protocol.payload import encode_payload
from prime_common.protocol.reasons import Outcome
from prime_common.shardcast import Store, relay, serve
from prime_validator.evidence.auditing import audit
from tests.support.chain import dev_chain, new_key  # noqa: F401
from tests.support.waiting import eventually
from tests.validator.scene import Scene
from tests.validator.test_service import Network


class Runs(Network):
    def __init__(self, dev, folder):
        scene, self.origin, self.operator = Scene(None), Store(folder / "origin"), dev.funded_key()
        terms = {"staking": dev.deployment.staking, "charter": Charter.around(scene.terms.rules)}
        scene.terms = scene.terms.model_copy(update=terms)
        super().__init__(dev, scene, folder / "state")
        self.asked = threading.Event()

    def handle(self, peer, request):
        if isinstance(request, RequestJob):
            self.asked.set()
        return super().handle(peer, request)

    def serve(self, opened=True, **changes):
        """The orchestrator goes on to a run with these rules, and another publisher."""
        publisher, scene = new_key(), self.scene
        rules = scene.terms.rules.model_copy(update={"publisher": publisher.address} | changes)
        scene.terms = scene.terms.model_copy(update={"rules": rules})
        self.origin.add_run(self.origin.put_document(rules.encode())).publish(scene.folder, publisher)
        if opened:
            self.dev.chain.open_run(self.operator, 1, rules.hash())
        self.rules = rules

    def wait_until_followed(self, logs):
        eventually(lambda: any(entry.get("rules") == self.rules.hash() for entry in logs), 60)


@pytest.fixture
def runs(dev_chain, tmp_path):  # noqa: F811
    runs = Runs(dev_chain, tmp_path)
    scene = runs.scene
    with (
        serve(runs.origin.path) as origin,
        relay(tmp_path / "relay", [origin.url]) as mirror,
        Server(scene.orchestrator, "/ip4/127.0.0.1/tcp/0", runs.handle) as server,
    ):
        places = {"orchestrator": scene.orchestrator.address, "endpoints": server.endpoints, "relays": [mirror.url]}
        pool = dev_chain.create_pool(runs.operator, runs.charter, **places)
        scene.validator = dev_chain.add_validator(runs.operator, pool)
        runs.serve()
        yield runs


def test_it_follows_the_pool_into_its_next_run_and_judges_each_group_by_its_own_rules(runs):
    scene = runs.scene
    with capture_logs() as logs, runs.running():
        earlier, fraud = scene.check(), scene.check(1, cheat="prefill")
        # A later run on chain changes nothing while the orchestrator still settles this one.
        runs.dev.chain.open_run(runs.operator, 1, "0x" + "77" * 32)
        assert runs.ask(earlier).verdict.verdict.outcome is Outcome.ACCEPT
        assert runs.ask(fraud).verdict.verdict.outcome is Outcome.FRAUD
        runs.serve(group_size=4)
        runs.wait_until_followed(logs)
        sampling = scene.sampling(group_size=4)
        later = scene.check(sampling=sampling, payload=encode_payload(scene.work(sampling)))
        assert runs.ask(later).verdict.verdict.outcome is Outcome.ACCEPT
        assert isinstance(runs.ask(earlier), ReturnCheck)
    assert [path.name for path in (runs.state_dir / "runs").iterdir()] == [runs.rules.hash()]
    assert audit(runs.state_dir / "evidence" / fraud.receipt.submission_hash, None, ["cpu"]).outcome is Outcome.FRAUD


@pytest.mark.parametrize(
    ("changes", "cause"), [({"opened": False}, "has opened no run"), ({"price_per_token": 1}, "outside its pool's")]
)
def test_it_judges_nothing_in_a_run_that_is_not_on_chain_or_is_outside_the_charter(runs, changes, cause):
    price = runs.rules.price_per_token
    runs.serve(**changes)
    with capture_logs() as logs, runs.running():
        eventually(lambda: any(cause in entry.get("cause", "") for entry in logs), 60)
        assert not runs.asked.is_set()
        runs.serve(price_per_token=price)
        assert runs.ask(runs.scene.check()).verdict.verdict.outcome is Outcome.ACCEPT
