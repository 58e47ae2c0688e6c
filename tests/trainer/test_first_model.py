"""The model that pre-training starts from."""

import pytest
import torch
import transformers
from structlog.testing import capture_logs
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from prime_common.errors import PrimeError
from prime_common.policy.families import FAMILIES
from prime_common.policy.loading.folder import read_config, read_weights, weight_files
from prime_common.shardcast import content_hash
from prime_trainer.learning.network import load_network
from prime_trainer.learning.packing import build_row
from prime_trainer.supervised.text import weights
from prime_trainer.supervised.text.model import write_first_model
from tests.support.batches import ALONE
from tests.support.text import END, TINY, json_lines, open_run, tokens_of, write_run


def make(folder, **settings):
    config, run = write_run(folder, **settings)
    write_first_model(config, run)
    return run.base_model_path


def save_words(path, end="</s>"):
    words = Tokenizer(models.WordLevel({"<s>": 0, end: 1, "a": 2, "b": 3, "?": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    words.add_special_tokens(["<s>", end])
    words.enable_truncation(2)
    path.parent.mkdir(exist_ok=True)
    words.save(str(path))


@pytest.mark.parametrize("kind", FAMILIES)
@torch.no_grad()
def test_a_familys_random_model_starts_as_transformers_would_and_loads_in_both(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(weights, "SHARD_BYTES", 40_000)
    (tmp_path / "data").write_text(text := "Été 12 <x>\n")
    model = TINY | FAMILIES[kind].debug_options | {"model_type": kind, "initializer_range": 0.05}
    (sample, *_), _ = open_run(tmp_path, model=model).batch(1, None)
    folder = tmp_path / "run/base-model"
    assert len(weight_files(folder)) > 1 and all(path.stat().st_size < 45_000 for path in weight_files(folder))
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values())
    fresh = type(theirs)(theirs.config).state_dict()
    for name, weight in theirs.state_dict().items():
        if weight.ndim == 1:
            assert weight.equal(fresh[name]), name
        else:
            assert weight.std().item() == pytest.approx(fresh[name].std().item(), rel=0.3), name
    (tokens,) = tokens_of([sample])
    logprobs = theirs(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)[range(31), tokens[1:]]
    ours = load_network(folder, ALONE, 1.0, 64, lambda weight, _: weight.float()).eval()
    assert ours(build_row([sample], ALONE.device))[0].tolist() == pytest.approx(logprobs.tolist(), abs=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert [*tokenizer.encode(text), tokenizer.eos_token_id] == tokens[: tokens.index(END) + 1]


def test_the_seed_alone_decides_the_weights(tmp_path, monkeypatch):
    first, other = make(tmp_path / "first"), make(tmp_path / "other", seed=1)
    monkeypatch.setattr(weights, "_DRAWN_VALUES", 77)
    assert content_hash(make(tmp_path / "again")) == content_hash(first) != content_hash(other)
    matrices = [tuple(weight.flatten()[:8].tolist()) for _, weight in read_weights(first) if weight.ndim > 1]
    assert len(set(matrices)) == len(matrices)


@pytest.mark.parametrize("name", ["words/tokenizer.json", "words", None])
def test_a_tokenizer_of_ones_own_adds_its_first_token_and_cuts_nothing(tmp_path, name):
    save_words(tmp_path / ("words" if name else "") / "tokenizer.json")
    (tmp_path / "data").write_bytes(json_lines(["a b b"]))
    samples, _ = open_run(tmp_path, tokenizer=name, sequence_tokens=7).batch(1, None)
    assert tokens_of(samples)[0] == [0, 2, 3, 3, 1, 0, 2]
    assert read_config(tmp_path / "run/base-model")["eos_token_id"] == 1


def test_a_special_token_that_is_also_in_the_vocabulary_stays_text(tmp_path):
    save_words(tmp_path / "tokenizer.json")
    (tmp_path / "data").write_bytes(json_lines(["a </s> b"]))
    samples, _ = open_run(tmp_path, tokenizer=None, sequence_tokens=6).batch(1, None)
    assert tokens_of(samples)[0] == [0, 2, 4, 4, 3, 1]


@pytest.mark.parametrize(("text", "lost"), [("AC GT", []), ("ACGTNacN", ["Nac"])])
def test_letters_that_the_tokenizer_drops_are_named_once(tmp_path, text, lost):
    bases = Tokenizer(models.BPE({base: number for number, base in enumerate("ACGT")}, []))
    bases.add_special_tokens(["</s>"])
    bases.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "data").write_text(text)
    with capture_logs() as logs:
        open_run(tmp_path, tokenizer=None).batch(1, None)
    assert [entry["such_as"] for entry in logs if "such_as" in entry] == lost


def test_an_unusual_end_of_text_must_be_named(tmp_path):
    save_words(tmp_path / "words.json", "[STOP]")
    with pytest.raises(PrimeError, match=r"end_of_text to one of .*\[STOP\]"):
        make(tmp_path, tokenizer="words.json")
    assert read_config(make(tmp_path, tokenizer="words.json", end_of_text="[STOP]"))["eos_token_id"] == 1


def test_a_checkpoint_is_continued_with_its_own_tokenizer(tmp_path):
    earlier = make(tmp_path / "earlier")
    with pytest.raises(PrimeError, match="keeps its own tokenizer"):
        make(tmp_path, model="earlier/run/base-model")
    assert content_hash(make(tmp_path, model="earlier/run/base-model", tokenizer=None, seed=1)) == content_hash(earlier)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": TINY | {"vocab_size": 256}}, "257 tokens, but .* has vocab_size 256"),
        ({"model": TINY | {"model_type": "gpt2"}}, "model type 'gpt2'"),
        ({"model": TINY | {"hidden_size": 2**30, "intermediate_size": 2**30}}, "no room"),
        ({"model": "missing.json"}, "Cannot read .*missing.json"),
        ({"tokenizer": None}, "needs a tokenizer"),
        ({"tokenizer": "missing.json"}, "missing.json does not exist"),
        ({"tokenizer": "config.json"}, "Cannot load .*config.json as a tokenizer"),
    ],
)
def test_a_model_that_cannot_be_made_is_explained_and_leaves_nothing(tmp_path, settings, message):
    with pytest.raises(PrimeError, match=message):
        make(tmp_path, **settings)
    assert not list(tmp_path.glob("run/*"))


def test_an_edited_config_and_too_long_a_sequence_are_refused(tmp_path):
    make(tmp_path, model=TINY | {"max_position_embeddings": 16})
    with pytest.raises(PrimeError, match="16 positions"):
        open_run(tmp_path, model=TINY | {"max_position_embeddings": 16})
    with pytest.raises(PrimeError, match="another max_position_embeddings"):
        open_run(tmp_path)
