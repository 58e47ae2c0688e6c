"""`prime-trainer merge`, against formulas on whole tensors."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from prime_common.errors import PrimeError
from prime_common.policy.loading.folder import EMBEDDINGS, HEAD, is_fixed, read_weights
from prime_common.runtime.files import own_folder
from prime_trainer.cli import app
from prime_trainer.merging import merger, parent
from tests.support.models import MIXTURES, random_model
from tests.support.training import prepare_job, write_config

NORM = "model.norm.weight"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8}


def merge(*arguments):
    result = CliRunner().invoke(app, ["merge", *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def weights(folder):
    return dict(read_weights(folder, drafts=True))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path, {"format": "pt"})


def edit_json(path, change):
    change(content := json.loads(path.read_bytes()))
    path.write_text(json.dumps(content))


def derive(base, folder, change):
    edit_weights(shutil.copytree(base, folder), lambda own: {name: change(each) for name, each in own.items()})
    return folder


def nudge(weight):
    """As RL does: one value in a hundred moves by one unit in the last place."""
    steps = (torch.rand(weight.shape) < 0.01) * (2 * torch.randint(2, weight.shape) - 1)
    return (weight.view(torch.int16) + steps.short()).view(torch.bfloat16)


def plain(method, base, models, shares=None, density=0.2, scale=1):
    """In fp64, and unrounded."""
    changes = torch.stack([model.double() - base.double() for model in models]).flatten(1)
    shares = torch.tensor(shares or [1] * len(models), dtype=torch.float64)[:, None].expand_as(changes)
    if method == "ties":
        least = changes.abs().topk(round(density * base.numel())).values[:, -1:]
        changes = changes.where(changes.abs() >= least, 0)
        shares = shares * (changes.sign() == (shares * changes).sum(0).sign()) * (changes != 0)
    total = (shares * changes).sum(0)
    return base + scale * (total if method == "sum" else (total / shares.sum(0)).nan_to_num()).view_as(base)


def assert_merged(out, method, base, models, **options):
    """Each value is as near to the formula's as its type allows."""
    found, origin, parents = weights(out), weights(base), list(map(weights, models))
    assert found.keys() == origin.keys()
    for name, value in found.items():
        wanted = plain(method, origin[name], [each[name] for each in parents], **options)
        assert value.dtype == parents[0][name].dtype
        assert ((value - wanted).abs() <= (wanted.to(value.dtype) - wanted).abs() + 1e-6).all(), name


def assert_loads(folder):
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(parent, "_BLOCK_VALUES", 1000)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A base and three models, each sharded in its own way. Do not write to them."""
    folder = tmp_path_factory.mktemp("family")
    for seed, size in enumerate(("1GB", "20KB", "1GB", "9KB")):
        random_model(folder / str(seed), seed=seed, shard_size=size, **SMALL)
    return [folder / str(seed) for seed in range(4)]


@pytest.fixture
def pair(family, tiny_model, tmp_path):
    folders = [shutil.copytree(family[seed], tmp_path / name) for seed, name in ((0, "one"), (2, "two"))]
    for folder in folders:
        shutil.copy(tiny_model / "tokenizer.json", folder)
    return folders


@pytest.mark.parametrize("method", ["mean", "sum", "ties"])
@pytest.mark.parametrize("tuned", [False, True])
def test_each_method_is_its_formula_whatever_the_sharding(family, tmp_path, method, tuned):
    base, *models = family
    options = {"scale": 0.7} | ({"density": 0.6} if method == "ties" else {}) if tuned else {}
    flags, shares = [f"--{name}={value}" for name, value in options.items()], [3, 0.5, 2] if tuned else []
    flags += [f"--weight={share}" for share in shares]
    merge(*models, "--out", tmp_path / "out", "--method", method, "--base", base, *flags)
    assert_merged(tmp_path / "out", method, base, models, shares=shares, **options)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == len(list(models[0].glob("*.safetensors"))) > 1
    assert_loads(tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_mean_needs_no_base_and_keeps_the_models_type(pair, tmp_path, dtype):
    for folder in pair:
        edit_weights(folder, lambda own: {name: each.to(dtype) for name, each in own.items()})
    (out := tmp_path / "empty").mkdir()
    result, (one, two) = merge(*pair, "--out", out), map(weights, pair)
    assert (result["parameters"], result["changed"]) == (sum(each.numel() for each in one.values()), None)
    for name, value in weights(out).items():
        torch.testing.assert_close(value, ((one[name].double() + two[name]) / 2).to(dtype), rtol=0, atol=1e-7)


def test_a_negative_weight_takes_a_models_changes_out(family, tmp_path):
    base, one, *_ = family
    result = merge(one, one, "--out", tmp_path / "out", "--method=sum", "--base", base, "--weight=1", "--weight", "-1")
    assert result["changed"] == 0
    torch.testing.assert_close(weights(tmp_path / "out"), weights(base), rtol=0, atol=0)


def test_changes_of_one_unit_survive_sum_and_ties_and_a_mean_reports_the_half_that_it_loses(family, tmp_path):
    torch.manual_seed(0)
    base, models = family[0], [derive(family[0], tmp_path / name, nudge) for name in "ab"]

    def flat(folder):
        return torch.cat([each.flatten() for _, each in sorted(weights(folder).items())])

    origin, (one, two) = flat(base), map(flat, models)
    alone = (one != origin) ^ (two != origin)
    for method in ("sum", "ties", "mean"):
        result = merge(*models, "--out", tmp_path / method, "--method", method, "--base", base)
        kept = (flat(tmp_path / method) == one.where(one != origin, two))[alone]
        assert result["changed"] == (flat(tmp_path / method) != origin).sum()
        assert kept.float().mean() == (pytest.approx(0.5, abs=0.1) if method == "mean" else 1)
        assert result["rounded_away"] == (~kept).sum()


def test_ties_by_hand(pair, tmp_path):
    base = derive(pair[0], tmp_path / "base", torch.zeros_like)
    changes = ([4, 4, 4, -2, 1, 2, 0], [2, -8, -4, 0, 1, 2, 0.5])
    for folder, own in zip(pair, changes, strict=True):
        edit_weights(folder, lambda rest, own=own: rest | {NORM: torch.tensor(own + [0] * 25).bfloat16()})
    merge(*pair, "--out", tmp_path / "out", "--method=ties", "--base", base, "--density", 4 / 32)
    # Agreed, outvoted, cancelled, alone, trimmed in both, kept as large as the fourth, and trimmed.
    assert weights(tmp_path / "out")[NORM][:7].tolist() == [3, -8, 0, -2, 0, 2, 0]


def test_a_base_in_fp32_is_rounded_as_training_rounded_it(family, tmp_path):
    exact = derive(family[0], tmp_path / "exact", lambda weight: weight.float() * 1.003)
    model = derive(exact, tmp_path / "model", torch.Tensor.bfloat16)
    merge(model, model, model, "--out", tmp_path / "out", "--method=sum", "--base", exact)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(model), rtol=0, atol=0)


@pytest.mark.parametrize("kind", MIXTURES)
def test_mixtures_merge_and_their_routers_biases_stay_in_fp32(tmp_path, kind):
    base, *models = folders = [tmp_path / name for name in "abc"]
    for seed, folder in enumerate(folders):
        random_model(folder, kind, seed, **SMALL)
    merge(*models, "--out", tmp_path / "out", "--method=ties", "--base", base)
    assert_merged(tmp_path / "out", "ties", base, models)
    biases = {each.dtype for name, each in weights(tmp_path / "out").items() if is_fixed(name)}
    assert biases == ({torch.float32} if kind == "glm4_moe" else set())
    assert_loads(tmp_path / "out")


def test_draft_layers_are_the_first_models(tmp_path):
    one, two, draft = tmp_path / "one", tmp_path / "two", {"model.layers.2.eh_proj.weight": torch.randn(9).bfloat16()}
    for folder in (one, two):
        random_model(folder, "glm4_moe", **SMALL)
    edit_json(one / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    edit_weights(one, lambda own: own | draft)
    for first, second in ((one, two), (two, one)):
        merge(first, second, second, "--out", out := tmp_path / f"{first.name}-first")
        torch.testing.assert_close(weights(out), weights(first), rtol=0, atol=0)


def test_a_tied_head_that_one_model_stores_is_left_out(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    for seed, folder in enumerate((one, two)):
        random_model(folder, seed=seed, tie_word_embeddings=True, **SMALL)
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit_weights(one, lambda own: own | {HEAD: own[EMBEDDINGS].clone()} | frequencies)
    merge(one, two, "--out", tmp_path / "out")
    assert_merged(tmp_path / "out", "mean", two, [one, two])
    assert_loads(tmp_path / "out")


def test_a_config_that_another_tool_saved_is_the_same_architecture(pair, tmp_path):
    def resave(config):
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        config.update(torch_dtype=config.pop("dtype"), transformers_version="4.44.0", use_cache=False, pad_token_id=3)
        config.update(unsloth_version="1", attention_dropout=0.1, _name_or_path="elsewhere")
        del config["mlp_bias"]

    edit_json(pair[1] / "config.json", resave)
    merge(*pair, "--out", tmp_path / "out")
    assert (tmp_path / "out/config.json").read_bytes() == (pair[0] / "config.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_gives_a_model_that_loads(pair, tmp_path, encoding):
    path = pair[0] / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    merge(*pair, "--out", tmp_path / "out")
    assert_loads(tmp_path / "out")


def test_a_hub_name_is_fetched_and_the_result_starts_a_run(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(parent, "_BLOCK_VALUES", 2**18)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"lab/tiny": tiny_model}[name])
    models = [derive(tiny_model, tmp_path / name, nudge) for name in "ab"]
    result = merge(*models, "--out", tmp_path / "out", "--method=ties", "--base", "lab/tiny")
    job = prepare_job(write_config(tmp_path / "next", tmp_path / "out"))
    assert job.rules.model.parameters == result["parameters"] > result["changed"] > 0


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["fox"], vocabulary["owl"] = vocabulary["owl"], vocabulary["fox"]


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(changes))


def weighted(change):
    return lambda folder: edit_weights(folder, lambda own: own | {NORM: change(own[NORM])})


def cut_short(folder):
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9])


FAULTS = {
    r"embed_tokens.weight is of shape \[96, 32\] in .*one": lambda f: random_model(f, vocab_size=97, **SMALL),
    r"layers.2.* is missing in .*one": lambda f: random_model(f, num_hidden_layers=3, **SMALL),
    "model_type is llama in .*one and mistral": configured(model_type="mistral"),
    "rope_parameters is .*500": configured(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    "hidden_act is silu": configured(hidden_act="gelu"),
    "no floating-point weight model.norm.weight": weighted(lambda norm: norm[1:]),
    "weight 'extra'": lambda folder: edit_weights(folder, lambda own: own | {"extra": torch.ones(1)}),
    "model.norm.weight as F64": weighted(torch.Tensor.double),
    "model.norm.weight of .*two is not finite": weighted(lambda norm: norm.index_fill(0, torch.tensor(7), torch.nan)),
    "of .*two is not finite": weighted(lambda norm: norm.index_fill(0, torch.tensor(7), -torch.inf)),
    "differ in their vocabulary": lambda folder: edit_json(folder / "tokenizer.json", swap_two_tokens),
    "splitting of text": lambda f: edit_json(f / "tokenizer.json", lambda own: own.update(pre_tokenizer=None)),
    "two has none": lambda folder: (folder / "tokenizer.json").unlink(),
    "Cannot read .*two/model.safetensors": cut_short,
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("as_base", [False, True])
def test_a_model_or_a_base_that_does_not_match_is_refused_by_name_and_nothing_is_left(pair, tmp_path, message, as_base):
    one, two = pair
    FAULTS[message](two)
    with pytest.raises(PrimeError, match=message):
        merge(one, *([one, "--method=ties", "--base"] if as_base else []), two, "--out", tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == pair


def test_models_of_two_types_and_a_result_that_overflows_are_refused(pair, tmp_path):
    with pytest.raises(PrimeError, match=r"merged .* is not finite"):
        merge(pair[0], pair[0], "--out", tmp_path / "out", "--base", pair[1], "--scale=1e40")
    weighted(torch.Tensor.half)(pair[1])
    with pytest.raises(PrimeError, match=r"norm.weight is BF16 in .*one and F16"):
        merge(*pair, "--out", tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == pair


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a", "at least two"),
        ("a b --method=sum", "sum works on changes. Pass --base"),
        ("a b --method=ties", "ties works on changes. Pass --base"),
        ("a b --scale=2", "--scale works on changes"),
        ("a b --base=", "name is empty"),
        ("a b --weight=1", "2 models and 1 --weight"),
        ("a b --weight=1 --weight=-1", "negative"),
        ("a b --weight=1 --weight=nan", "Each --weight"),
        ("a b --density=0.5", "Only --method ties"),
        ("a b --method=ties --base=c --density=20", "at most 1"),
        ("a b --method=ties --base=c --density=0", "above 0"),
        ("a b --base=c --scale=inf", "finite"),
    ],
)
def test_flags_that_make_no_sense_are_refused_before_any_model_is_read(tmp_path, arguments, message):
    with pytest.raises(PrimeError, match=message):
        merge(*arguments.split(), "--out", tmp_path / "out")


def test_nothing_is_overwritten_even_if_it_appears_meanwhile(pair, tmp_path, monkeypatch):
    for taken in (pair[0], pair[0] / "config.json"):
        with pytest.raises(PrimeError, match="already exists"):
            merge(*pair, "--out", taken)
    monkeypatch.setattr(merger.log, "info", lambda *_, **__: shutil.copytree(pair[0], tmp_path / "out"))
    with pytest.raises(OSError, match="not empty"):
        merge(*pair, "--out", tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(pair[0]), rtol=0, atol=0)


def test_a_running_merges_draft_is_left_alone_and_a_killed_ones_is_cleared(pair, tmp_path):
    with own_folder(tmp_path / ".out.merging") as scratch:
        (scratch / "model").mkdir()
        (stale := scratch / "model/model-00009-of-00009.safetensors").touch()
        with pytest.raises(PrimeError, match="Another process"):
            merge(*pair, "--out", tmp_path / "out")
        assert stale.exists()
    merge(*pair, "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.rglob("*-of-*")] == []
    assert not scratch.exists()
