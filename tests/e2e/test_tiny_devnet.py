"""The whole loop, offline: a calm run, and a slow one that is interrupted, resumed, and has every role killed."""

from contextlib import ExitStack
from dataclasses import replace

import httpx
import psutil
import pytest

from prime_common.shardcast import content_hash
from tests.support import invariants
from tests.support.chaos import Chaos, Fault, deal, freeze, kill
from tests.support.devnet import Devnet, assert_books_balance, assert_trained_on_verified_work
from tests.support.namespaces import NotPermitted, SmallDisk
from tests.support.prometheus import monitoring_faults, prometheus  # noqa: F401

pytestmark = pytest.mark.timeout(1500)

VICTIMS = ["chain", "orchestrator", "trainer", "relay", "validator-1", "worker-1", "cheater-1"]


def reach_step(net, step):
    net.wait_for(lambda: len(net.api("steps") or ()) >= step)


def watch_start(net, prometheus):  # noqa: F811
    processes = net.directory()["processes"]
    metrics = {each["name"]: httpx.get(each["metrics_url"], trust_env=False).text for each in processes}
    if prometheus:
        prometheus.watch(processes)
    return {"processes": processes, "metrics": metrics}


def run_calmly(folder, prometheus):  # noqa: F811
    with Devnet(folder, "--model", "tiny", "--precision", "bfloat16", "--stay") as net:
        seen = watch_start(net, prometheus)
        yield net, net.report(), seen


def run_with_faults(folder, prometheus):  # noqa: F811
    with ExitStack() as stack:
        try:
            disk, seen = stack.enter_context(SmallDisk(folder)), {}
        except NotPermitted as refusal:
            disk, seen = None, {"no_disk": str(refusal)}
        with Devnet(folder, "--model", "tiny") as net:
            seen |= watch_start(net, prometheus)
            reach_step(net, 4)
            seen["early_steps"] = net.api("steps")
            seen["exit_code"] = net.interrupt()
            seen["survivors"] = [each["name"] for each in seen["processes"] if psutil.pid_exists(each["pid"])]
        with Devnet(folder, "--stay") as net:
            chaos = Chaos(net, seed=1, disk=disk)
            chaos.wait_for_steps(1)
            chaos.play(deal([*map(kill, VICTIMS)], [], 4, chaos.random))
            chaos.play([[Fault.of(Chaos.fill_disk, 3, holds=())]] if disk else [])
            chaos.play([[freeze("chain", 3)]])
            yield net, net.report(), seen


WITH_FAULTS = pytest.param(run_with_faults, marks=pytest.mark.slow)
only_with_faults = pytest.mark.parametrize("run", [WITH_FAULTS], indirect=True, scope="module")


# The one with faults comes first, so that the tests which take only that one share its run.
@pytest.fixture(scope="module", params=[WITH_FAULTS, run_calmly])
def run(request, tmp_path_factory, prometheus):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield from request.param(tmp_path_factory.mktemp("devnet") / "net", prometheus)


def test_every_role_is_a_process_with_metrics(run):
    _, _, seen = run
    roles = sorted(process["role"] for process in seen["processes"])
    assert roles == ["chain", "orchestrator", "relay", "trainer", *["validator"] * 2, *["worker"] * 3]
    assert len({process["pid"] for process in seen["processes"]}) == 9
    assert [name for name, text in seen["metrics"].items() if "# TYPE prime_" not in text] == []


def test_prometheus_has_data_for_every_panel_and_alert(run, prometheus):  # noqa: F811
    if prometheus is None:
        pytest.skip("Prometheus is not installed")
    assert monitoring_faults(prometheus) == []
    assert run[0].wait_for(lambda: prometheus.fired("WorkerSlashed"), seconds=120) == ["cheater-1"]


@only_with_faults
def test_ctrl_c_stops_every_child_and_the_run_resumes(run):
    _, report, seen = run
    assert (seen["exit_code"], seen["survivors"]) == (130, [])
    assert report["steps"][: len(seen["early_steps"])] == seen["early_steps"]
    assert [step["step"] for step in report["steps"]] == list(range(1, 21))


def test_reward_rises(run):
    _, report, _ = run
    rewards = [step["task_reward"] for step in report["steps"]]
    assert report["eval"]["problems"] >= 50
    assert report["eval"]["after"] >= report["eval"]["before"] + 0.25
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.15


def test_the_pools_steward_records_the_final_model(run):
    net = run[0]
    with net.chain() as chain:
        recorded = net.wait_for(lambda: chain.choose_pool(net.directory()["pool_id"]).run.model_hash, seconds=60)
    assert recorded == content_hash(net.folder / "run/final-model")


def test_generation_overlaps_training_within_the_lag_limit(run):
    _, report, _ = run
    assert 0 < max(step["max_lag"] for step in report["steps"]) <= 2


def test_honest_owners_are_paid_and_the_cheaters_stake_is_burned(run):
    net, report, _ = run
    assert_books_balance(net, report)
    *honest, cheater = report["nodes"]
    assert [int(node["claimed"]) > 0 for node in honest] == [True, True]
    assert cheater["cheat"] == "prefill"
    assert [(node["cut_off"], node["stopped"]) for node in report["nodes"]] == [(False, None)] * 2 + [(True, None)]
    assert [(each["barred"], int(each["claimed"]) > 0) for each in report["validators"]] == [(False, True)] * 2
    assert int(cheater["stake_after"]) == int(cheater["stake_before"]) // 2
    assert {"register", "settle", "claim", "accuse", "slash"} <= {each["kind"] for each in report["transactions"]}


@only_with_faults
def test_nothing_is_lost_repeated_or_wrongly_slashed_though_every_role_was_killed(run):
    net, report, _ = run
    assert [name for name in VICTIMS if f"{name} stopped, and was started again" not in net.output] == []
    invariants.assert_invariants(net, report)


def test_each_invariant_notices_its_fault(run):
    invariants.assert_invariants(*run[:2])
    records = invariants.read_records(*run[:2])
    group, first = records.batches[1][0], records.attempts[0]
    faults = {
        invariants.assert_nothing_acknowledged_is_lost: {"outcomes": records.outcomes | {group: None}},
        invariants.assert_each_group_is_trained_on_once: {"batches": records.batches | {1: records.batches[2]}},
        invariants.assert_a_repeated_step_gives_the_same_result: {"attempts": [first, first | {"loss": 7.0}]},
        invariants.assert_each_group_is_paid_once: {"claimed": records.claimed + records.claimed},
        invariants.assert_no_honest_party_is_slashed: {"honest_stakes": [*records.honest_stakes, 0]},
    }
    for invariant, fault in faults.items():
        with pytest.raises(AssertionError):
            invariant(replace(records, **fault))


@only_with_faults
def test_a_full_disk_is_named_and_the_run_goes_on(run):
    net, _, seen = run
    if "no_disk" in seen:
        pytest.skip(f"no disk was filled: {seen['no_disk']}")
    assert "is full. Free some space" in net.output


def test_the_trainer_saw_only_groups_within_the_limits_and_no_held_out_problem(run):
    net, report, _ = run
    assert_trained_on_verified_work(net, report)


def test_transformers_loads_the_final_model(run):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = run[0].folder / "run"
    final, base = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("final-model", "base-model"))
    assert not final.lm_head.weight.equal(base.lm_head.weight)
    assert AutoTokenizer.from_pretrained(folder / "final-model").chat_template


def test_no_key_reaches_a_log_or_a_command_line(run):
    net, _, _ = run
    secrets = [path.read_text().strip().removeprefix("0x") for path in net.folder.rglob("*.key")]
    texts = [net.output, *(path.read_text() for path in (net.folder / "logs").iterdir())]
    texts += [" ".join(child.cmdline()) for child in psutil.Process(net.process.pid).children()]
    assert len(secrets) >= 8
    assert not any(secret in text for secret in secrets for text in texts)
