"""Writes what the miniature runs start from: models of a few thousand weights, problems and settings."""

import json
from itertools import product
from pathlib import Path
from random import Random

import tomli_w
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

from prime_common.environments import Prompter, read_problems
from prime_trainer.cli import options
from prime_trainer.preparing import prepare_run
from prime_validator.calibration.fitting import fit
from prime_validator.calibration.measuring import collect_samples
from tests.formats.miniature import key

_WORDS = ("<unk>", "<end>", "<user>", "<assistant>", "0", "1")
_TEMPLATE = (
    "{% for one in messages %}{% if one.role == 'assistant' %}<assistant> {{ one.content }} <end> "
    "{% else %}<user> {{ one.content }} {% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_SAMPLING = {"group_size": 4, "temperature": 1.0, "max_tokens": 12}
_CONFIG = {
    "run": {"model": "model", "deployment": "deployment.json", "steps": 9}
    | {"groups_per_step": 2, "max_prompt_tokens": 24, "device_classes": ["cpu"], **_SAMPLING},
    "data": {"sources": ["problems.jsonl"], "held_out": 2},
    "trainer": {"device": "cpu", "learning_rate": 1e-3, "warmup_steps": 0, "optimizer_steps": 2},
    "orchestrator": {"audit_share": 0, "accusation_delay_seconds": 0, "epoch_seconds": 0.001}
    | {"webhook_urls": ["https://hook.invalid/"]},  # never called, so its notice stays in the store
}
_TOOL = 'def flip(digit: int) -> int:\n    """The other digit."""\n    return 1 - digit\n'
_REWARD = 'def ones(completions):\n    return [str(one).count("1") / 4 for one in completions]\n'


def write_dense_inputs():
    """For a pool's run with a calibration of its own, and for the runs without a pool."""
    _write_model(LlamaForCausalLM, ("say", "now"))
    _write_problems()
    _write_config("run.toml", run={"calibration": "calibration.json"}, data={"budgets": [4, 8]})
    _write_config("local.toml", run={"dir": "local"}, data={"budgets": [4, 8]})
    _write_next_token_inputs()
    prompts = list(map(Prompter(Path("model")).encode, read_problems(Path("problems.jsonl"))))
    samples = collect_samples(Path("model"), prompts, groups=12, **_SAMPLING)
    Path("samples.json").write_bytes(samples.encode())
    Path("calibration.json").write_text(fit([samples]).model_dump_json(indent=2) + "\n")
    prepare_run(options.read_job(Path("run.toml")), key("trainer"))


def write_episode_inputs():
    """For two runs of one pool and a mixture. Two of its words are lines that call the tool."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    _write_model(Qwen3MoeForCausalLM, ("say", "now", "\nflip(0)\n", "\nflip(1)\n"), **experts)
    _write_problems()
    Path("tool.py").write_text(_TOOL)
    Path("reward.py").write_text(_REWARD)
    data = {"tools": ["tool.py:flip"], "rewards": ["reward.py:ones"], "episodes": {"max_turns": 2}}
    for name, own in (("first.toml", {"dir": "first", "pool_dir": "run", "steps": 1}), ("run.toml", {})):
        # The lag leaves room for a dozen groups after the last batch, of which one must call the tool.
        _write_config(name, run=own | {"max_prompt_tokens": 64, "max_lag": 6}, data=data)
        prepare_run(options.read_job(Path(name)), key("trainer"))


def _write_next_token_inputs():
    words = Random(0)
    texts = [" ".join(words.choices(("say", "now", "0", "1"), k=words.randint(3, 9))) for _ in range(60)]
    for name, own in (("first.jsonl", texts[:30]), ("second.jsonl", texts[30:])):
        _write_lines(name, ({"text": text} for text in own))
    turns = ([("user", "say"), ("assistant", text)] for text in texts[:16])
    _write_lines("chats.jsonl", ({"messages": [{"role": who, "content": text} for who, text in own]} for own in turns))
    mix = {"sources": ["first.jsonl", {"path": "second.jsonl", "weight": 2}], "end_of_text": "<end>"}
    sections = {
        "sft": {"sources": ["chats.jsonl"], "batch_size": 3, "held_out": 2},
        "pretrain": mix | {"batch_size": 3, "sequence_tokens": 8, "held_out_sequences": 1},
    }
    trainer = {"device": "cpu", "learning_rate": 1e-2, "learning_rate_decay": "none", "warmup_steps": 0}
    for command, own in sections.items():
        config = {"run": {"model": "model", "dir": command}, "trainer": trainer, command: own}
        Path(f"{command}.toml").write_text(tomli_w.dumps(config))
    island = {"interface": "lo", "name": "only", "inner_steps": 1, "outer_learning_rate": 0.7, "outer_momentum": 0.9}
    config |= {"run": {"model": "model", "dir": "island"}, "islands": island}
    Path("island.toml").write_text(tomli_w.dumps(config))


def _write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def _write_model(kind, own_words, **sizes):
    words = (*_WORDS, *own_words)
    config = kind.config_class(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=words.index("<end>"),
        **sizes,
    )
    torch.manual_seed(0)
    kind(config).bfloat16().save_pretrained("model")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("model/tokenizer.json", pretty=False)
    Path("model/chat_template.jinja").write_text(_TEMPLATE)


def _write_problems():
    rows = (
        {"prompt": f"say {digit}{' now' * haste}", "answer": digit, "task_type": "brief_arithmetic"}
        for digit, haste in product(range(2), range(4))
    )
    _write_lines("problems.jsonl", rows)


def _write_config(name, **changes):
    Path(name).write_text(tomli_w.dumps({section: own | changes.get(section, {}) for section, own in _CONFIG.items()}))
