import json

import pytest
import torch
from safetensors.torch import save_file

from prime_common.errors import PrimeError
from prime_common.policy import Policy, choose_devices, generate, read_weights
from prime_common.policy.families import FAMILIES, Family
from prime_common.policy.loading.model import _spread
from tests.support.models import random_model, random_sampling


@pytest.fixture
def folder(tmp_path):
    random_model(tmp_path / "model")
    return tmp_path / "model"


def sample(policy):
    return generate(policy, [random_sampling(1, max_tokens=6)])


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_weight(folder, name, weight):
    weights = {name: weight.clone() for name, weight in read_weights(folder)}
    save_file(weights | {name: weight}, folder / "model.safetensors")


@pytest.mark.parametrize("change", [{}, {"shard_size": "200KB"}, {"kind": "qwen3", "tie_word_embeddings": True}])
def test_a_reload_equals_a_fresh_load_and_keeps_no_file_open(folder, tmp_path, change):
    policy = Policy(folder)
    before = sample(policy)
    random_model(tmp_path / "next", seed=1, **change)
    expected = sample(Policy(tmp_path / "next"))
    policy.reload(tmp_path / "next")
    for path in (tmp_path / "next").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert sample(policy) == expected != before
    policy.reload(folder)
    assert sample(policy) == before


def test_weights_are_rounded_to_bf16(folder):
    policy = Policy(folder)
    before = sample(policy)
    policy.load_weights((name, weight.float() * 1.001) for name, weight in read_weights(folder))
    assert sample(policy) == before


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_packed_bf16_layers_round_as_torchs_own_do(tmp_path, kind):
    model = random_model(tmp_path, kind, hidden_size=512, vocab_size=256, tie_word_embeddings=True).bfloat16()
    policy = Policy(tmp_path, dtype=torch.bfloat16)
    inputs = torch.randn(40, 512).bfloat16()
    query = "model.layers.0.self_attn.q_proj"
    for ours, theirs in (
        (policy.logits(inputs), model.lm_head(inputs)),
        (policy._model.get_submodule(query)(inputs), model.get_submodule(query)(inputs)),
    ):
        assert (ours == theirs).float().mean() > 0.99  # sums taken in another order can fall on a rounding edge
        torch.testing.assert_close(ours.bfloat16(), theirs)


def test_a_faulty_folder_leaves_the_old_weights_working(folder, tmp_path):
    policy = Policy(folder)
    before = sample(policy)
    random_model(tmp_path / "next", seed=1)
    weights = {name: weight.clone() for name, weight in read_weights(tmp_path / "next")}
    save_file(weights | {"model.norm.weight": torch.ones(3)}, tmp_path / "next" / "model.safetensors")
    with pytest.raises(PrimeError, match=r"model\.norm\.weight of shape \[128\]"):
        policy.reload(tmp_path / "next")
    assert sample(policy) == before


def test_half_replaced_or_infinite_weights_never_generate(folder):
    policy, weights = Policy(folder), dict(read_weights(folder))
    with pytest.raises(PrimeError, match="lack"):
        policy.load_weights(list(weights.items())[:3])
    with pytest.raises(PrimeError, match="did not finish"):
        sample(policy)
    policy.load_weights((weights | {"model.norm.weight": torch.full((128,), torch.nan)}).items())
    with pytest.raises(PrimeError, match="not finite"):
        sample(policy)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "Name a folder that holds a model"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**5), "not a JSON object"),
        (lambda folder: (folder / "config.json").write_text(" " * 2**24), "larger than 8 MiB"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Only safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"), "Fetch the model"),
        (lambda folder: edit_config(folder, model_type="gpt2"), "llama, mistral"),
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "quantised"),
        (lambda folder: edit_config(folder, num_hidden_layers=10**9), "num_hidden_layers"),
        (lambda folder: edit_config(folder, vocab_size=10**12), "of shape"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "does not describe a model"),
        (lambda folder: edit_config(folder, rope_parameters={"rope_type": "dynamic"}), "cannot reproduce"),
        (lambda folder: edit_config(folder, rope_scaling={"type": "su", "long_factor": [2]}), "cannot reproduce"),
        (lambda folder: edit_config(folder, rope_parameters={"full": {"type": "dynamic"}}), "cannot reproduce"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), r"'model\.layers\.1\..*no place for"),
        (lambda folder: edit_config(folder, tie_word_embeddings=True), r"'lm_head\.weight'.*no place for"),
        (lambda folder: add_weight(folder, "model.layers.0.self_attn.sinks", torch.ones(4)), "sinks.*no place for"),
    ],
)
def test_a_bad_folder_gets_a_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(PrimeError, match=message):
        Policy(folder)


def test_copies_of_what_the_model_works_out_itself_are_harmless(tmp_path):
    model = random_model(tmp_path, tie_word_embeddings=True)
    expected = sample(Policy(tmp_path))
    add_weight(tmp_path, "lm_head.weight", model.lm_head.weight.detach().bfloat16())
    add_weight(tmp_path, "model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(16))
    assert sample(Policy(tmp_path)) == expected


def test_a_weight_that_has_no_place_is_refused_from_a_reload_and_from_memory(folder):
    policy = Policy(folder)
    before = sample(policy)
    add_weight(folder, "score.weight", torch.ones(4))
    with pytest.raises(PrimeError, match=r"'score\.weight'.*no place for"):
        policy.reload(folder)
    assert sample(policy) == before
    with pytest.raises(PrimeError, match=r"no place for the weight score\.weight"):
        policy.load_weights(read_weights(folder))


def test_a_config_cannot_change_what_the_forward_pass_returns_or_turn_on_dropout(folder):
    expected = sample(Policy(folder))
    edit_config(folder, return_dict=False, output_attentions=True, attention_dropout=0.5, is_causal=True)
    assert sample(Policy(folder)) == expected


@pytest.mark.parametrize(
    ("kind", "architecture", "options", "name"),
    [
        ("gemma3_text", "Gemma3ForCausalLM", {"use_bidirectional_attention": True}, "is_causal"),
        ("gpt_oss", "GptOssForCausalLM", {"num_local_experts": 2, "num_experts_per_tok": 1}, "s_aux"),
        ("llama", "LlamaForCausalLM", {"is_causal": False}, "is_causal"),
    ],
)
def test_an_unknown_attention_option_is_an_error(tmp_path, monkeypatch, kind, architecture, options, name):
    monkeypatch.setitem(FAMILIES, kind, Family(architecture, options))
    random_model(tmp_path, kind, intermediate_size=32, **options)
    with pytest.raises(PrimeError, match=f"attention needs `{name}`"):
        sample(Policy(tmp_path))


def test_inputs_follow_the_layers_from_device_to_device(tmp_path, monkeypatch):
    """The meta device stands in for a second GPU. It refuses to mix with the CPU, but holds no values to send back."""
    random_model(tmp_path, intermediate_size=32, num_hidden_layers=4)
    policy, move = Policy(tmp_path, ["cpu", "meta"]), torch.Tensor.to

    def to(tensor, *arguments, **named):
        returning = tensor.is_meta and arguments == (policy.device,)
        return torch.ones_like(tensor, device="cpu") if returning else move(tensor, *arguments, **named)

    monkeypatch.setattr(torch.Tensor, "to", to)
    assert [weight.is_meta for weight in policy._model.parameters()].count(True) == 2 * 9
    (group,) = generate(policy, [random_sampling(1, prompt_length=300, max_tokens=4, stop_tokens=range(40))])
    assert len({len(completion.tokens) for completion in group}) > 1
    assert sample(Policy(tmp_path, ["cpu", "cpu"])) == sample(Policy(tmp_path))


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../outside.safetensors"}}))
    with pytest.raises(PrimeError, match="in its own folder"):
        Policy(folder)


def test_code_that_a_config_names_is_ignored(folder):
    expected = sample(Policy(folder))
    (folder / "custom.py").write_text("raise SystemExit('imported')")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "custom.Model"}, attn_implementation="custom")
    assert sample(Policy(folder)) == expected


def test_layers_spread_evenly_and_in_order_with_room_for_the_embeddings(tmp_path):
    model = random_model(tmp_path, num_hidden_layers=6, vocab_size=2000)  # the embeddings weigh about two layers
    assert _spread(model, ["a", "b"]) == ["a", "a", "b", "b", "b", "b"]


def test_gpus_that_are_not_there_are_refused():
    assert choose_devices([]) == ("cpu",)
    with pytest.raises(PrimeError, match="no GPU 99"):
        choose_devices([99])
    with pytest.raises(PrimeError, match="twice"):
        choose_devices([0, 0])
