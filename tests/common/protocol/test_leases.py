import json
from pathlib import Path

import pytest

from prime_common.protocol.charter import Charter
from prime_common.protocol.group import Sampling
from prime_common.protocol.leases import LeaseFault, Terms, check_assignment, check_offer
from prime_common.protocol.signing import Domain
from prime_common.protocol.work import Assignment, SignedAssignment, sign_assignment
from tests.support.chain import make_rules, new_key

ORCHESTRATOR, NODE, OTHER_HASH = new_key(), new_key().address, "0x" + "66" * 32
TERMS = Terms.of(Domain(1337, "0x" + "55" * 20), 1, ORCHESTRATOR.address, make_rules())


def lease(signer=ORCHESTRATOR, domain=TERMS.domain, **changes):
    """Each size is the largest that the rules allow."""
    sampling = Sampling(
        prompt_tokens=(63,) * 64, group_size=2, temperature=1, max_tokens=64, stop_tokens=(0,), seed=OTHER_HASH
    )
    assignment = Assignment(
        pool_id=1,
        run_hash=TERMS.rules.hash(),
        policy_version=0,
        policy_hash=TERMS.rules.model.hash,
        node=NODE,
        sampling=sampling.model_copy(update={name: changes.pop(name) for name in changes.keys() & dict(sampling)}),
        issued_at=1000,
        deadline=1300,
    )
    return sign_assignment(signer, domain, assignment.model_copy(update=changes))


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"max_tokens": 1, "prompt_tokens": (0,), "stop_tokens": (0, 0)}, None),
        ({"policy_version": 1, "policy_hash": OTHER_HASH}, None),
        ({"signer": new_key()}, LeaseFault.SIGNATURE),
        ({"domain": Domain(1, TERMS.staking)}, LeaseFault.SIGNATURE),
        ({"pool_id": 2}, LeaseFault.POOL),
        ({"run_hash": OTHER_HASH}, LeaseFault.RUN),
        ({"rules_hash": TERMS.rules.hash()}, LeaseFault.RUN),
        ({"policy_hash": OTHER_HASH}, LeaseFault.BASE_MODEL),
        ({"prefixes": ((), ())}, LeaseFault.EPISODE),
        ({"episode": OTHER_HASH}, LeaseFault.EPISODE),
        ({"group_size": 1}, LeaseFault.GROUP_SIZE),
        ({"group_size": 3}, LeaseFault.GROUP_SIZE),
        ({"temperature": 1.001}, LeaseFault.TEMPERATURE),
        ({"max_tokens": 65}, LeaseFault.TOKEN_LIMIT),
        ({"stop_tokens": ()}, LeaseFault.STOP_TOKENS),
        ({"stop_tokens": (0, 1)}, LeaseFault.STOP_TOKENS),
        ({"prompt_tokens": (1,) * 65}, LeaseFault.PROMPT_LENGTH),
        ({"prompt_tokens": (64, 1)}, LeaseFault.PROMPT_TOKENS),
    ],
)
def test_each_rule_names_its_fault(changes, fault):
    assert check_assignment(lease(**changes), TERMS) is fault


def test_a_lease_in_a_pool_with_a_charter_names_the_charter_and_its_own_run():
    charter = Charter.around(TERMS.rules)
    first = TERMS.model_copy(update={"charter": charter})
    second = first.model_copy(update={"rules": make_rules(salt=OTHER_HASH)})
    named = lease(run_hash=charter.hash(), rules_hash=TERMS.rules.hash())
    assert check_assignment(named, first) is None
    assert check_assignment(named, second) is LeaseFault.RUN
    for unnamed in (lease(), lease(run_hash=charter.hash()), lease(rules_hash=TERMS.rules.hash())):
        assert check_assignment(unnamed, first) is LeaseFault.RUN
    cheap = first.model_copy(update={"rules": make_rules(price_per_token=1)})
    assert check_assignment(lease(run_hash=charter.hash(), rules_hash=cheap.rules_hash), cheap) is LeaseFault.CHARTER


@pytest.mark.parametrize(
    ("node", "now", "fault"),
    [
        (NODE, 940, None),
        (NODE, 1300, None),
        (NODE, 939.9, LeaseFault.POSTDATED),
        (NODE, 1300.1, LeaseFault.EXPIRED),
        (ORCHESTRATOR.address, 1000, LeaseFault.NODE),
    ],
    ids=["early", "last-second", "postdated", "expired", "another-node"],
)
def test_a_node_also_checks_that_a_lease_is_its_own_and_current(node, now, fault):
    assert check_offer(lease().assignment, node, now, clock_skew_seconds=60) is fault


def test_the_first_releases_leases_pass_and_its_terms_keep_their_json():
    path, *_ = sorted((Path(__file__).parents[2] / "formats/releases/0.1.0").rglob("evidence.json"))
    evidence = json.loads(path.read_text())
    terms = Terms.decode(json.dumps(evidence["terms"]))
    assert json.loads(terms.encode()) == evidence["terms"]
    assert check_assignment(SignedAssignment.decode(json.dumps(evidence["submission"]["lease"])), terms) is None


def test_a_replaced_key_vouches_only_for_leases_of_its_own_time():
    later = TERMS.model_copy(update={"orchestrator": new_key().address, "former_keys": {ORCHESTRATOR.address: 2000}})
    assert check_assignment(lease(), later) is None
    assert check_assignment(lease(issued_at=9000, deadline=9300), later) is LeaseFault.SIGNATURE
    assert check_assignment(lease(signer=new_key()), later) is LeaseFault.SIGNATURE
