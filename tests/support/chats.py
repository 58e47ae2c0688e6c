"""A small chat model with a token for each byte, chats for it, and the settings of an `sft` run."""

import json
import threading
from pathlib import Path

import tokenizers
import tomli_w
import transformers

from prime_common.runtime.config import load_section
from prime_trainer.learning.imitator import Imitator
from prime_trainer.learning.network import whole
from prime_trainer.settings import TrainerSettings
from prime_trainer.supervised.chats.batches import ChatBatches
from prime_trainer.supervised.chats.settings import SftSettings
from prime_trainer.supervised.settings import read_settings
from tests.support.batches import ALONE, PROBE
from tests.support.models import random_model

TRL_NUMBERS = Path(__file__).with_name("trl_sft.json")
# transformers finds the assistant's tokens by the `generation` block, which the product does not read.
TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
# Some share a prefix, one lies within another, and two are the same.
CHATS = [
    chat("Hello", "Hi!", "Name a city.", "Zürich", "Another?", "Oslo"),
    chat("Hello", "Hi!"),
    chat("Hello", "Hi!"),
    chat("Hello", "Hi there"),
    [{"role": "system", "content": "Be brief."}, *chat("1 + 1?", "2", "And 2 + 2?", "4")],
    [
        *chat("2 + 3?"),
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "five"},
        {"role": "assistant", "content": "It is 5."},
    ],
]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
ROWS = [{"messages": each, "tools": TOOLS if each is CHATS[-1] else None} for each in CHATS]


def make_chat_model(folder, kind="llama", template=TEMPLATE, specials=()):
    """Gives transformers' own fp32 model and tokenizer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*(f"<|{name}|>" for name in ("end", "system", "user", "assistant", "tool")), *specials])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": len(tokenizer)}
    return random_model(folder, kind, eos_token_id=tokenizer.eos_token_id, **sizes), tokenizer


def write_sft_config(folder, model, rows=ROWS, **sections):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = {
        "run": {"model": str(model), "steps": 4},
        "sft": {"sources": ["chats.jsonl"], "batch_size": len(rows), "held_out": 0},
        "trainer": {"learning_rate": 3e-3, "device": "cpu"},
    }
    content = {name: own.get(name, {}) | sections.get(name, {}) for name in own | sections}
    (folder / "run.toml").write_text(tomli_w.dumps(content))
    return folder / "run.toml"


def open_chats(config):
    run, _ = read_settings(config, "sft")
    if not run.base_model_path.exists():
        run.dir.mkdir()
        run.base_model_path.symlink_to(run.model)
    return ChatBatches(load_section(config, "sft", SftSettings), run, threading.Event())


def learn_once(model, samples, row_tokens=1000):
    """The weights before the step, and what the step computed."""
    imitator, gradients = Imitator(model, TrainerSettings(row_tokens=row_tokens), 0, ALONE), []
    weights = {name: weight.clone() for name, weight in imitator.network.model.state_dict().items()}
    metrics = imitator.learn(samples, lambda: gradients.extend(whole(imitator.network.weights()[PROBE].grad).tolist()))
    return weights, {name: metrics[name] for name in ("tokens", "loss", "gradient_norm")} | {"gradient": gradients}
