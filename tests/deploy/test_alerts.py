"""Each alert, under `promtool test rules`: on series that must fire it, and on the nearest that must not."""

import re
import shutil
import subprocess

import pytest
import yaml

from prime_orchestrator.health.diagnosis import Code, RunState
from tests.support.prometheus import DEPLOY, alert_rules, selectors

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")

MINUTES = 90


def steady(value):
    return f"{value}+0x{MINUTES}"


def rising(per_minute):
    return f"0+{per_minute}x{MINUTES}"


def lately(before, now):
    """Changed two minutes ago."""
    return f"{before}+0x{MINUTES - 3} {now}+0x2"


def series(job, **values):
    """`name__label_value` stands for `prime_JOB_name{label="value"}`."""
    named = {}
    for key, value in values.items():
        name, *pairs = key.split("__")
        labels = [("job", job), ("instance", job), *(pair.split("_", 1) for pair in pairs)]
        name = name if name == "up" or name.startswith("prime_") else f"prime_{job}_{name}"
        inside = ",".join(f'{label}="{text}"' for label, text in labels).replace("engine_fault", "engine-fault")
        named[f"{name}{{{inside}}}"] = value
    return named


def pool(state="training", **values):
    states = {f"state__state_{each}": steady(int(each == state)) for each in RunState}
    return series("orchestrator", **states, **values)


def cause(state, code, present, stops=None):
    labels = f'{{job="orchestrator",instance="orchestrator",code="{code}"}}'
    gauges = {"cause": present, "stopped_by": stops or present}
    return pool(state) | {f"prime_orchestrator_{name}{labels}": values for name, values in gauges.items()}


def disk(free):
    return series("relay", prime_disk_bytes__space_free=steady(free), prime_disk_bytes__space_total=steady(100))


def outcomes(name, accepted, rejected):
    return {f"{name}__outcome_accept": rising(accepted), f"{name}__outcome_reject__reason_late": rising(rejected)}


def relay_at(version):
    return pool(policy_version=steady(10)) | series("relay", prime_shardcast_newest_version=version)


def validator(**values):
    return series("validator", **values)


def worker(**values):
    return series("worker", **values)


# The first scene fires the alert, and each of the others must not.
SCENES = {
    "ProcessDown": [worker(up=steady(0)), worker(up=lately(1, 0)), series("trainer", up=steady(0))],
    "DiskAlmostFull": [disk(9), disk(11)],
    "TrainerDown": [
        pool() | series("trainer", up=steady(0)),
        pool() | series("trainer", up=lately(1, 0)),
        pool("finished") | series("trainer", up=steady(0)),
    ],
    "RunBlocked": [
        cause("blocked", Code.ESCROW_EMPTY, steady(1)),
        cause("blocked", Code.NO_NODES, lately(0, 1)),
        cause("blocked", Code.DUTY_FAILING, steady(1), stops=steady(0)),
        cause("paused", Code.OPERATOR_PAUSED, steady(1)),
    ],
    "RunStalled": [
        cause("stalled", Code.WAITING_FOR_TRAINER, lately(0, 1)),
        cause("starting", Code.NO_POLICY, steady(1)),
        cause("paused", Code.OPERATOR_PAUSED, steady(1)),
        cause("finished", Code.POOL_CLOSED, steady(1)),
    ],
    "DatabaseUnreadable": [
        cause("unknown", Code.DATABASE_UNREADABLE, lately(0, 1)),
        cause("unknown", Code.DATABASE_UNREADABLE, f"0+0x{MINUTES - 1} 1"),
    ],
    "ChainUnreadable": [cause("training", Code.CHAIN_UNREADABLE, values) for values in (steady(1), lately(0, 1))],
    "SettlementOverdue": [pool(settlement_overdue_seconds=steady(901)), pool(settlement_overdue_seconds=steady(60))],
    "EscrowRunningOut": [
        pool(escrow_swarm=steady(500), earned_swarm="NaN 0+10x89"),
        pool(escrow_swarm=steady(1000), earned_swarm=f"5000+10x{MINUTES}"),
        pool("finished", escrow_swarm=steady(500), earned_swarm=rising(10)),
    ],
    "OrchestratorLowOnGas": [pool(gas_eth=steady(0.0009)), pool(gas_eth=steady(0.002)), pool(gas_eth="NaN " * 91)],
    "TooFewValidators": [
        pool(peers__role_validator=steady(1), quorum=steady(2)),
        pool(peers__role_validator=steady(2), peers__role_worker=steady(1), quorum=steady(2)),
        pool("finished", peers__role_validator=steady(0), quorum=steady(2)),
    ],
    "ValidatorsBehind": [
        pool(queue=steady(50), **outcomes("decisions_total", 2, 1)),
        pool(queue=steady(40), **outcomes("decisions_total", 2, 1)),
        pool(queue=steady(0), **outcomes("decisions_total", 0, 0)),
    ],
    "MuchWorkRefused": [pool(**outcomes("decisions_total", *rates)) for rates in ((7, 3), (9, 1), (0.1, 0.1))],
    "BreakerTripped": [pool(breaker_tripped=lately(0, 1)), pool(breaker_tripped=lately(1, 0))],
    "AccusationsHeld": [
        pool(held_nodes=lately(0, 3), held_expiry_seconds=steady(0)),
        pool(held_nodes=lately(3, 0), held_expiry_seconds=lately(900, 0)),
    ],
    "ValidatorsDisputing": [pool(disputes=lately(0, 1)), pool(disputes=lately(1, 0))],
    "WorkStranded": [pool(stranded=steady(1)), pool(stranded=lately(0, 5)), pool(stranded=steady(0))],
    "DutyFailing": [
        pool(duty_failures_total__duty_settle=rising(1), duty_failing__duty_settle=steady(0)),
        pool(duty_failures_total__duty_settle=lately(0, 3), duty_failing__duty_settle=lately(0, 1)),
    ],
    "WebhooksFailing": [
        pool(webhooks_total__event_failed=rising(failed), webhooks_total__event_sent=rising(sent))
        for failed, sent in ((0.1, 0), (0.1, 1), (0, 0))
    ],
    "RelayBehind": [
        relay_at(steady(8)),
        relay_at(steady(9)),
        relay_at(lately(10, 0)),
        pool(policy_version=steady(10), prime_shardcast_newest_version=steady(0)),
    ],
    "TrainerSkipsUpdates": [
        series("trainer", skipped_updates_total=lately(0, 1)),
        series("trainer", skipped_updates_total=steady(1)),
    ],
    "ValidatorCutOff": [
        validator(jobs_total=steady(9), verdicts_total__outcome_accept=steady(9)),
        validator(jobs_total=rising(1), verdicts_total__outcome_accept=steady(9)),
        validator(jobs_total=steady(9), verdicts_total__outcome_accept=rising(1)),
    ],
    "ValidatorReturnsChecks": [validator(returned_checks_total=rising(rate)) for rate in (1, 0.1)],
    "ValidatorLowOnGas": [validator(gas_eth=steady(0)), validator(gas_eth=steady(0.002))],
    "WorkerAccused": [worker(appeal_deadline_seconds=lately(*change)) for change in ((0, 9000), (9000, 0))],
    "WorkerSlashed": [
        worker(state__state_slashed=lately(0, 1)),
        worker(state__state_slashed=steady(0), state__state_idle=steady(1)),
    ],
    "WorkerLowOnGas": [worker(gas_low=steady(1)), worker(gas_low=steady(0))],
    "WorkerStuck": [
        worker(state__state_engine_fault="1 1 1 1 0 " * 19),
        worker(state__state_waiting=lately(0, 1)),
        worker(state__state_waiting=steady(0), state__state_idle=steady(1)),
    ],
    "WorkerOftenRefused": [worker(**outcomes("results_total", *rates)) for rates in ((2, 1), (9, 1), (0, 0.05))],
    "GpuHot": [worker(gpu_temperature_celsius__gpu_0=heat) for heat in (steady(90), steady(80), lately(80, 90))],
}
# These must fire it too.
OTHER_SCENES = {
    "RunBlocked": [cause("halted", Code.REWARD_FAILED, steady(1))],
    "DutyFailing": [
        pool(duty_failures_total__duty_settle=failures, duty_failing__duty_settle=steady(1))
        for failures in (steady(0), rising(1))
    ],
}


def as_promtool_test(alert, number, scene, fires):
    return {
        "name": f"{alert}, scene {number}",
        "interval": "1m",
        "input_series": [{"series": name, "values": values.strip()} for name, values in scene.items()],
        "promql_expr_test": [
            {
                "expr": 'count(ALERTS{alertstate="firing"})',
                "eval_time": f"{MINUTES}m",
                "exp_samples": [{"labels": "{}", "value": 1}] if fires else [],
            }
        ],
    }


def test_every_alert_fires_when_it_should_and_only_then(tmp_path):
    assert list(SCENES) == [rule["alert"] for rule in alert_rules()]
    assert min(map(len, SCENES.values())) >= 2
    # A file for each rule, or promtool would evaluate every rule in every scene.
    for rule, (alert, scenes) in zip(alert_rules(), SCENES.items(), strict=True):
        firing = [scenes[0], *OTHER_SCENES.get(alert, ())]
        tests = [as_promtool_test(alert, at, scene, at < len(firing)) for at, scene in enumerate(firing + scenes[1:])]
        (tmp_path / f"{alert}.rules").write_text(yaml.safe_dump({"groups": [{"name": alert, "rules": [rule]}]}))
        (tmp_path / f"{alert}.test").write_text(yaml.safe_dump({"rule_files": [f"{alert}.rules"], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", *tmp_path.glob("*.test")], check=True)


def test_the_configuration_is_valid():
    subprocess.run(["promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yml"], check=True)


def test_every_alert_says_what_to_do_and_is_in_the_manual():
    rules = alert_rules()
    assert all(selectors(rule["expr"]) and set(rule["annotations"]) == {"summary", "description"} for rule in rules)
    manual = re.findall(r"^\| `([A-Z]\w+)` \| (\w+) \|", (DEPLOY.parent / "docs/monitoring.md").read_text(), re.M)
    assert manual == [(rule["alert"], rule["labels"]["severity"]) for rule in rules]
