"""The real vLLM wheel under the worker's daemon, as the only worker of a tiny devnet."""

import pytest

from tests.e2e.test_earlier_release import frozen
from tests.support.devnet import Devnet
from tests.support.visitor import Visitor
from tests.vllm.test_real_wheel import PYTHON, VARIABLES, needs_vllm

pytestmark = [needs_vllm, pytest.mark.timeout(2400)]

# With no lag, each step needs work of the version before it.
RUN = """
[run]
engines = ["torch", "vllm"]
max_lag = 0
groups_per_step = 3
max_prompt_tokens = 64

[data]
held_out = 8

[orchestrator]
lease_seconds = 1200
"""


def test_it_works_through_two_updates_and_is_paid(tmp_path):
    (config := tmp_path / "run.toml").write_text(RUN)
    flags = ("--model", "tiny", "--config", config, "--steps", 3, "--workers", 1, "--validators", 1)
    variables = VARIABLES | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    with Devnet(tmp_path / "devnet", *flags, "--cheater", "none", "--stay") as net, frozen(net, "worker-1"):
        visitor = Visitor(net)
        with visitor.working([PYTHON, "-m", "tests.vllm.worker"], variables):
            net.wait_for(lambda: len(net.api("steps") or ()) == 3, seconds=1500)
            visitor.collect()
        node, work = visitor.summary(), net.api(f"submissions?owner={visitor.owner}")
        with net.chain() as chain:
            paid = chain.token_balance(visitor.owner)
    print(node, paid)
    assert {each["policy_version"] for each in work} == {0, 1, 2}
    assert {each["outcome"] for each in work} == {"accept"}
    assert node["trained_groups"] == 9 and node["expired"] == 0
    assert len(list((net.folder / "visitor").glob("**/models/*"))) == 1
    assert len(list((net.folder / "visitor").glob("**/shards/*"))) >= 2
    assert paid == sum(int(each["pay"]) for each in work) > 0
