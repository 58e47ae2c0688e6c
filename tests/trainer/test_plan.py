import json
import re
import tomllib

import huggingface_hub
import pytest
from typer.testing import CliRunner

from prime_common.environments import DataSettings
from prime_common.errors import PrimeError
from prime_common.policy.loading.base_model import write_base_model
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.cli import app, planning
from tests.support.installing import ROOT
from tests.support.shapes import CONFIGS
from tests.support.text import TINY, write_run
from tests.support.training import PUBLISHER

INTELLECT_1 = ROOT / "configs/intellect-1.toml"
SHIPPED = sorted(set((ROOT / "configs").glob("*.toml")) - {INTELLECT_1})  # those of pools
ONE_GPU, LONG = ROOT / "configs/one-gpu.toml", ROOT / "configs/target-long.toml"
H100_GIB = 79.2


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Stands in for the Hub, and has nothing but each model's config.json."""

    def download(name, allow_patterns):
        assert allow_patterns == ["config.json"], "the weights were asked for"
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setenv("PRIME_RUN_DIR", str(tmp_path / "run"))


def invoke(*arguments, **variables):
    env = {f"PRIME_{name}".upper(): str(value) for name, value in variables.items()}
    result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def plan(config, ranks=1, gib=H100_GIB, **variables):
    arguments = ("plan", "--config", config, "--ranks", ranks, "--gpu-gib", gib, "--json")
    return json.loads(invoke(*arguments, **variables).stdout)


@pytest.mark.parametrize("config", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_config_fits_its_stated_hardware_with_a_tenth_to_spare(config):
    stated = re.search(r"Hardware: (\d+) x 80 GB .* (\d+) for each worker and (\d+) for each", config.read_text())
    ranks, worker_gpus, validator_gpus = map(int, stated.groups())
    found = plan(config, ranks)
    assert found["fits"] and found["trainer_gib_per_rank"] <= 0.9 * H100_GIB
    assert (found["worker_gpus"], found["validator_gpus"]) == (worker_gpus, validator_gpus)
    assert found["worker_gib"] <= 0.9 * H100_GIB * worker_gpus
    assert found["validator_gib"] <= 0.9 * H100_GIB * validator_gpus
    assert "vllm" in load_section(config, "run", RunSettings).engines


def test_intellect_1_fits_its_stated_hardware_and_needs_no_network_node_or_escrow(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    ranks = re.search(r"Hardware: (\d+) x 80 GB", INTELLECT_1.read_text())[1]
    found, table = plan(INTELLECT_1, ranks), invoke("plan", "--config", INTELLECT_1).stdout
    assert found["fits"] and round(found["parameters"], -8) == 10_200_000_000 and found["escrow"] == "0"
    assert found.keys() == plan(ONE_GPU, run_model=ROOT / "examples/dna").keys()
    assert not re.search("Worker|Validator|Escrow|Local", table)
    assert f"{16 * found['parameters'] / 2**30:.1f} for weights" in table, "there is no frozen copy"
    assert {found[name] for name in ("worker_gib", "validator_gib", "local_gib", "worker_gpus")} == {None}


@pytest.mark.parametrize("section", ["sft", "pretrain"])
def test_the_advice_for_next_token_training_names_its_own_settings(tmp_path, section):
    config, _ = write_run(tmp_path, model=TINY | {"hidden_size": 2048}, sequence_tokens=2**17)
    if section == "sft":
        config.write_text(f'[run]\nmodel = "{tmp_path}"\n[sft]\nsources = ["unread.jsonl"]\nmax_tokens = {2**17}\n')
    whole, one_of_two = plan(config, gib=8), plan(config, 2)
    assert not whole["fits"] and one_of_two["fits"]
    key, tokens, row = re.search(rf"\[{section}\] (\w+) = (\d+) and .* = (\d+)", " ".join(whole["advice"])).groups()
    assert plan(config, gib=8, **{f"{section}_{key}": tokens, "trainer_row_tokens": row})["fits"]


@pytest.mark.parametrize("source", [INTELLECT_1, ONE_GPU])
def test_islands_add_the_first_ranks_ram_and_momentum_adds_to_it_and_to_checkpoints(tmp_path, source):
    alone = source.read_text().partition("[islands]")[0].replace('"intellect-1', f'"{ROOT}/configs/intellect-1')
    (config := tmp_path / "run.toml").write_text(alone)
    without = plan(config)
    config.write_text(f'{alone}\n[islands]\nlighthouse = "10.8.0.1:1"\ninterface = "wg0"\norigin_url = "http://a"\n')
    plain, heavy = (plan(config, islands_outer_momentum=momentum) for momentum in (0, 0.9))
    gib = without["parameters"] / 2**30
    assert without["island_ram_gib"] is None and plan(config) == plain
    assert [plain["island_ram_gib"], heavy["island_ram_gib"]] == pytest.approx([16 * gib, 24 * gib], abs=0.01)
    assert heavy["disk_gib"] - 3 * 4 * gib == pytest.approx(plain["disk_gib"], abs=0.01)
    assert plain["disk_gib"] == without["disk_gib"]
    assert re.search(rf"sending +{gib:.1f} GiB", invoke("plan", "--config", config).stdout)


def test_a_mixtures_disk_counts_its_routes():
    short, long = (plan(ROOT / "configs/glm-4.5-air.toml", 64, run_max_tokens=tokens) for tokens in (1024, 2048))
    run = load_section(ROOT / "configs/glm-4.5-air.toml", "run", RunSettings)
    more_tokens = run.steps * run.groups_per_step * run.group_size * 1024
    assert (long["disk_gib"] - short["disk_gib"]) * 2**30 / more_tokens == pytest.approx(20 + 45 * 8, rel=0.02)


@pytest.mark.parametrize("name", ["target-long", "target-short"])
def test_the_recipes_keep_the_published_range_of_solve_rates(name):
    (source,) = load_section(ROOT / f"configs/{name}.toml", "data", DataSettings).sources
    assert source.model_dump()["where"] == {"solve_rate_qwen_r1_distill_7b": {"min": 0.1, "max": 0.8}}


@pytest.mark.parametrize(
    ("config", "ranks", "gib", "variables", "first"),
    [
        (LONG, 16, H100_GIB, {"trainer_row_tokens": 32768}, ["Train on 24", "Set [trainer] row_tokens = 18432."]),
        (LONG, 1, H100_GIB, {}, ["Train on 16"]),
        (ONE_GPU, 1, 48, {"trainer_gradient_checkpointing": False}, ["Set [trainer] gradient_checkpointing"]),
        (ONE_GPU, 1, 36, {}, ["Train on 2", "Set [trainer] row_tokens = 5120, loss_chunk_tokens = 256, kl_"]),
        (ONE_GPU, 1, 2, {}, ["Give each rank"]),
    ],
)
def test_each_piece_of_advice_makes_the_run_fit(config, ranks, gib, variables, first):
    found = plan(config, ranks, gib, **variables)
    assert not found["fits"]
    assert all(line.startswith(start) for line, start in zip(found["advice"][: len(first)], first, strict=True))
    table = invoke("plan", "--config", config, "--ranks", ranks, "--gpu-gib", gib, **variables).stdout
    for line in found["advice"]:
        assert line in table
        changes = {
            f"{section}_{name}": value
            for section, pairs in re.findall(r"\[(\w+)\] (.*?)(?: and |\.$)", line)
            for name, value in tomllib.loads(pairs.replace(", ", "\n")).items()
        }
        more_ranks, larger = re.search(r"--ranks (\d+)", line), re.search(r"(\d+) GiB", line)
        hardware = more_ranks[1] if more_ranks else ranks, larger[1] if larger else gib
        assert plan(config, *hardware, **variables | changes)["fits"], line


def test_the_escrow_is_what_the_leases_of_every_step_reserve():
    tokens = 200 * 64 * 8 * 4096
    assert plan(ONE_GPU)["escrow"] == str(tokens * 14 * 10**14)
    assert plan(ONE_GPU, run_price_per_token=7, run_validator_price_per_token=0)["escrow"] == str(tokens * 7)


def test_a_row_is_no_longer_than_a_steps_groups_and_no_shorter_than_a_sample():
    def need(row_tokens):
        return plan(ONE_GPU, run_groups_per_step=4, trainer_row_tokens=row_tokens)["trainer_gib_per_rank"]

    assert need(1) == need(1024 + 4096) < need(1024 + 8 * 4096) == need(10**9)


@pytest.mark.parametrize("gib", ["0", "-1", "nan", "inf"])
def test_an_impossible_gpu_is_refused(gib):
    with pytest.raises(PrimeError, match="--gpu-gib takes"):
        plan(ONE_GPU, gib=gib)


def test_prepare_stops_before_the_download_if_the_named_hardware_or_the_disk_is_too_small(tmp_path, monkeypatch):
    (wallet := tmp_path / "wallet").write_text(PUBLISHER.secret.hex())
    with pytest.raises(PrimeError, match="does not fit"):
        invoke("prepare", "--config", LONG, "--wallet", wallet, "--ranks", 8, "--gpu-gib", 80)
    monkeypatch.setattr(planning, "free_disk_bytes", lambda _: 2**30)
    with pytest.raises(PrimeError, match=r"no room for 61\.0 GiB"):
        invoke("prepare", "--config", LONG, "--wallet", wallet)
    assert not (tmp_path / "run").exists()


def test_an_unknown_family_is_refused_before_the_download(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "some/model", CONFIGS["Qwen/QwQ-32B"] | {"model_type": "mamba"})
    with pytest.raises(PrimeError, match=r"model type 'mamba'\. Use one of: llama"):
        write_base_model("some/model", tmp_path / "base")


def test_prepare_only_warns_if_no_hardware_is_named(short_config, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "memory_bytes", lambda: 2**20)
    result = invoke("prepare", "--config", short_config(tmp_path), "--wallet", tmp_path / "wallet")
    assert "does not fit" in result.stderr and (tmp_path / "run/rules.json").exists()


def test_an_episode_takes_the_memory_of_one_long_reply_and_only_its_turns_are_paid():
    def episodes(gib=H100_GIB, **limits):
        variables = {"data_tools": '["calculator"]', "data_episodes": json.dumps(limits), "run_max_tokens": 256}
        return plan(ONE_GPU, gib=gib, **variables)

    found, long = episodes(max_turns=3, max_tokens=4096), plan(ONE_GPU)
    assert all(found[name] == long[name] for name in ("worker_gib", "validator_gib", "trainer_gib_per_rank"))
    assert found["escrow"] == plan(ONE_GPU, run_max_tokens=3 * 256)["escrow"]
    assert episodes(max_turns=3, max_tokens=512)["escrow"] == plan(ONE_GPU, run_max_tokens=512)["escrow"]
    assert found["disk_gib"] > plan(ONE_GPU, run_max_tokens=3 * 256)["disk_gib"]
    assert any(line.startswith("Set [data.episodes] max_tokens") for line in episodes(max_tokens=2**20)["advice"])


@pytest.mark.parametrize(
    ("model", "positions"),
    [
        ({"max_position_embeddings": 4096}, "4,096"),
        ({"max_position_embeddings": 2048, "rope_scaling": {"type": "linear", "factor": 2.0}}, "4,096"),
        ({"max_position_embeddings": 4096, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "4,096"),
        ({"max_position_embeddings": 4096, "rope_scaling": {"rope_type": "linear", "factor": "2"}}, "4,096"),
        ({"max_position_embeddings": 18432}, None),
        ({"max_position_embeddings": "many"}, None),
    ],
)
def test_it_warns_of_sequences_that_are_longer_than_the_model_is_made_for(monkeypatch, model, positions):
    monkeypatch.setitem(CONFIGS, "Qwen/QwQ-32B", CONFIGS["Qwen/QwQ-32B"] | model)
    warnings, table = plan(LONG)["warnings"], invoke("plan", "--config", LONG).stdout
    assert [re.findall(r"\d[\d,]+\d", each) for each in warnings] == ([[positions, "18,432"]] if positions else [])
    assert re.findall("Warning: (.*)", table) == warnings
