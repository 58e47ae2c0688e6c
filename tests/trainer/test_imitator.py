"""One step of next-token training, against transformers' own loss and TRL's."""

import json

import pytest
import torch
from safetensors.torch import save_file

from prime_common.errors import Cancelled
from prime_trainer.learning.imitator import Imitator
from prime_trainer.learning.packing import TrainingSample
from prime_trainer.settings import TrainerSettings
from tests.support import chats
from tests.support.batches import ALONE, PROBE, make_model

SAMPLES = [TrainingSample.to_imitate(tokens) for tokens in ((1, 2, 3, 4), (5, 6, 7))]


def learn_chats(folder, row_tokens=1000):
    samples, _ = chats.open_chats(chats.write_sft_config(folder, folder / "model")).batch(1, None)
    return samples, *chats.learn_once(folder / "model", samples, row_tokens)


@pytest.mark.parametrize(("kind", "row_tokens"), [("llama", 1000), ("llama", 30), ("qwen3_moe", 1000)])
def test_the_loss_and_its_gradient_are_transformers_own_on_the_assistants_tokens(tmp_path, kind, row_tokens):
    model, tokenizer = chats.make_chat_model(tmp_path / "model", kind)
    samples, weights, ours = learn_chats(tmp_path, row_tokens)
    # Through a file, because transformers holds a mixture's experts in another layout.
    model.config.save_pretrained(tmp_path / "masters")
    save_file(weights, tmp_path / "masters/model.safetensors", {"format": "pt"})
    model = type(model).from_pretrained(tmp_path / "masters", dtype=torch.float32)
    total = tokens = 0
    for row in chats.ROWS:
        encoded = tokenizer.apply_chat_template(
            row["messages"], row["tools"], return_assistant_tokens_mask=True, return_dict=True, return_tensors="pt"
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"].bool()
        total, tokens = total + model(ids, labels=ids.where(mask, -100)).loss * mask.sum(), tokens + int(mask.sum())
    (loss := total / tokens).backward()
    assert (ours["tokens"], ours["loss"]) == (tokens, pytest.approx(loss.item(), rel=1e-5))
    assert ours["gradient"] == pytest.approx(model.get_parameter(PROBE).grad.tolist(), abs=1e-5)
    assert Imitator(tmp_path / "model", TrainerSettings(), 0, ALONE).measure_loss(samples) == pytest.approx(
        loss.item(), rel=1e-5
    )


def test_the_loss_and_its_gradient_are_those_of_trls_sft_trainer(tmp_path):
    chats.make_chat_model(tmp_path / "model")
    theirs = json.loads(chats.TRL_NUMBERS.read_text())
    for name, value in learn_chats(tmp_path)[2].items():
        assert value == pytest.approx(theirs[name], rel=1e-5, abs=1e-6), name


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("model"), "llama")
    return folder


def is_same(first, second):
    return all(torch.equal(tensor, second.tensors()[name]) for name, tensor in first.tensors().items())


def test_an_empty_batch_changes_nothing_but_the_step(model):
    first, second = (Imitator(model, TrainerSettings(learning_rate=0.1), 0, ALONE) for _ in range(2))
    first.learn(SAMPLES), second.learn(SAMPLES)
    assert first.learn([]) == {"tokens": 0, "skipped_updates": 0} and first.measure_loss([]) is None
    assert (first.step, first.updates) == (2, 1) and is_same(first, second)


def test_a_step_that_is_stopped_between_rows_leaves_no_trace(model):
    settings, stops = TrainerSettings(learning_rate=0.1, row_tokens=4), iter([False, True, False, False])

    def check_stop():
        if next(stops):
            raise Cancelled

    stopped, unbroken = Imitator(model, settings, 0, ALONE, 0, check_stop), Imitator(model, settings, 0, ALONE)
    with pytest.raises(Cancelled):
        stopped.learn(SAMPLES)
    assert stopped.learn(SAMPLES) == unbroken.learn(SAMPLES)
    assert stopped.step == 1 and is_same(stopped, unbroken)


@pytest.mark.parametrize(
    ("decay", "ending"), [("linear", [0.75, 0.5, 0.25]), ("sqrt", [0.5, 1 - 0.5**0.5, 1 - 0.75**0.5])]
)
def test_the_rate_warms_up_stays_and_decays_over_the_last_steps(model, decay, ending):
    settings = TrainerSettings(learning_rate=1e-3, warmup_steps=2, learning_rate_decay=decay, decay_steps=4)
    imitator = Imitator(model, settings, 0, ALONE, steps=8)
    rates = [imitator.learn(SAMPLES)["learning_rate"] / 1e-3 for _ in range(8)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, *ending])
