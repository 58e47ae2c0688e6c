"""What `prime-devnet up` refuses before it starts anything."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from prime_common.errors import PrimeError
from prime_devnet.layout import Layout
from prime_devnet.plan import Plan, choose_plan, choose_ports, save_plan
from prime_devnet.run_config import choose_sections, start_afresh, write_config
from prime_devnet.tasks.reward import correct
from tests.support.devnet import program

EXAMPLE = Path(__file__).parents[2] / "examples/calculator/run.toml"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cheater", "sneaky"], "Choose from: wrong-model"),
        (["--cheater", "none", "--cheater", "int4"], "cannot go with"),
        (["--task", "chess"], "Choose from: sums, calculator"),
        (["--cheater", "forge-tool"], "needs episodes"),
        (["--rogue", "sneaky"], "Choose from: hostile-weights"),
        (["--precision", "bf16"], "Choose from: float32, bfloat16"),
        (["--dataset", "missing.jsonl"], "missing.jsonl"),
        (["--config", "missing.toml"], "Cannot read"),
        (["--rpc-url", "localhost:8545"], "must start with http"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, flags, cause):
    done = subprocess.run([program("prime-devnet"), "up", *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not (tmp_path / ".devnet" / "plan.json").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[trainer]\nlearning_rat = 1e-5", r"\[trainer\] of .*mine.toml: learning_rat"),
        ("[run]\ngroup_size = 1", r"\[run\] of .*mine.toml: group_size"),
        ("[orchestrator]\naudit_share = 2", r"\[orchestrator\] of .*mine.toml: audit_share"),
        ("[data]\nheld_out = -1", r"\[data\] of .*mine.toml: held_out"),
        ("[data]\nrewards = ['reward.py:f']", r'(?s)File "reward.py", line 2, in f.*KeyError: .solution.'),
    ],
)
def test_a_config_and_its_rewards_are_checked_before_anything_starts(tmp_path, config, cause):
    (tmp_path / "reward.py").write_text("def f(completions, **columns):\n    return columns['solution']")
    (tmp_path / "mine.toml").write_text(config)
    with pytest.raises(PrimeError, match=cause):
        choose_sections(Layout(tmp_path / "net", Plan(config=str(tmp_path / "mine.toml")), None))


@pytest.mark.parametrize("name", ["contracts", "devnet", "orchestrator", "shardcast", "trainer", "validator", "worker"])
def test_every_command_has_help_and_a_version(name):
    assert "--version" in subprocess.check_output([program(f"prime-{name}"), "--help"], text=True)
    assert subprocess.check_output([program(f"prime-{name}"), "--version"], text=True).startswith("prime-swarm ")


def test_a_folder_resumes_with_its_own_flags_and_only_steps_may_change(tmp_path):
    save_plan(tmp_path, choose_plan(tmp_path, model="tiny", steps=2, workers=3))
    resumed = choose_plan(tmp_path, model=None, steps=5, workers=3)
    assert (resumed.model, resumed.steps, resumed.workers) == ("tiny", 5, 3)
    with pytest.raises(PrimeError, match="another --model"):
        choose_plan(tmp_path, model="other")
    assert choose_plan(tmp_path, task="sums") == choose_plan(tmp_path)
    with pytest.raises(PrimeError, match="another --task"):
        choose_plan(tmp_path, task="calculator")


@pytest.mark.parametrize("plan", [Plan(task="calculator"), Plan(config=str(EXAMPLE))])
def test_a_run_with_tools_keeps_its_own_sizes(tmp_path, plan):
    sections = choose_sections(Layout(tmp_path, plan, None))
    assert (sections["run"]["max_tokens"], sections["data"]["held_out"], len(sections["data"]["tools"])) == (16, 64, 1)


def test_the_calculator_task_rewards_only_a_right_last_number():
    answers = ["55186", "It is 55,186.", "55186 or 5", "", "673 * 82 = 55186.0", "-55186"]
    assert correct(answers, ["55186"] * 6) == [1, 1, 0, 0, 1, 0]


def test_a_lazy_validator_is_the_third_and_only_honest_workers_get_the_precision(tmp_path):
    layout = Layout(tmp_path, choose_plan(tmp_path, rogue="lazy-validator", precision="bfloat16"), None)
    layout = replace(layout, plan=layout.plan.model_copy(update={"ports": dict.fromkeys(layout.port_names, 1)}))
    children = layout.roles(pool_id=1)
    assert [child.name for child in children if "prime_devnet.rogues" in child.command] == ["validator-3"]
    precisions = {child.name: found for child in children if (found := child.environment.get("PRIME_WORKER_PRECISION"))}
    assert precisions == {"worker-1": "bfloat16", "worker-2": "bfloat16"}
    assert choose_plan(tmp_path, rogue="lazy-validator", validators=2).validators == 2


def test_flags_beat_the_users_file_which_beats_the_preset(tmp_path):
    rows = (f'{{"question": "What is {n} squared?", "answer": "{n * n}"}}\n' for n in range(9))
    (tmp_path / "sums.jsonl").write_text("".join(rows))
    (tmp_path / "mine.toml").write_text('[run]\nsteps = 7\nmax_lag = 1\n[data]\nsources = ["sums.jsonl"]\n')
    sections = choose_sections(Layout(tmp_path / "net", Plan(config=str(tmp_path / "mine.toml"), steps=3), None))
    assert [sections["run"][name] for name in ("steps", "max_lag", "group_size", "max_tokens")] == [3, 1, 8, 256]
    assert sections["data"]["sources"] == [{"path": str(tmp_path / "sums.jsonl")}]


def test_a_new_run_clears_an_interrupted_set_up_but_never_a_users_files(tmp_path):
    layout = Layout(tmp_path, Plan(ports=choose_ports({}, ["peers", "admin", "api", "origin"])), None)
    (tmp_path / "run" / "base-model").mkdir(parents=True)
    with pytest.raises(PrimeError, match="not the devnet's own"):
        start_afresh(layout)
    assert (tmp_path / "run" / "base-model").exists()
    write_config(layout, choose_sections(layout))
    start_afresh(layout)
    assert not (tmp_path / "run").exists()
