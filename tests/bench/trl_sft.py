"""Records what TRL's SFTTrainer computes on one batch: `python -m tests.bench.trl_sft`, with the `bench` extra.

TRL applies the template, finds the assistant's tokens, pads the batch and works out the loss. It is given the same
weights. tests/trainer/test_imitator.py holds `sft` to these numbers.
"""

import json
import tempfile
from pathlib import Path

import datasets
import torch
import trl

from tests.support import chats
from tests.support.batches import PROBE


def record(folder, model, tokenizer):
    config = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=len(chats.ROWS),
        assistant_only_loss=True,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    rows = datasets.Dataset.from_list(chats.ROWS, on_mixed_types="use_json")
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    (batch,) = trainer.get_train_dataloader()
    tokens = int((batch["labels"][:, 1:] != -100).sum())
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    gradient = [float(f"{value:.6g}") for value in model.get_parameter(PROBE).grad.tolist()]
    return {"tokens": tokens, "loss": loss.item(), "gradient_norm": norm.item(), "gradient": gradient}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, tokenizer = chats.make_chat_model(folder / "model")
        samples, _ = chats.open_chats(chats.write_sft_config(folder, folder / "model")).batch(1, None)
        weights, ours = chats.learn_once(folder / "model", samples)
        model.load_state_dict(weights)
        theirs = record(folder, model, tokenizer)
    for name in ("tokens", "loss", "gradient_norm"):
        print(f"{name}: sft {ours[name]:.8g}, TRL {theirs[name]:.8g}")
    chats.TRL_NUMBERS.write_text(json.dumps({"trl": trl.__version__, **theirs}) + "\n")


if __name__ == "__main__":
    main()
