"""A two-layer model made on the spot, for a network that runs offline in seconds.

Asked to "say digit 7 now", it makes up a sentence that ends in a digit: "well the small grey fox softly says 7".
The free choice of words gives sampling replay something to check. The digit is usually one of two favourites and only
sometimes the one asked for, which leaves reinforcement learning something to teach.
"""

import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors.torch import load, save
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor
from transformers import LlamaForCausalLM, Qwen3MoeForCausalLM

from prime_common.runtime.files import write_atomically

_UNKNOWN, _STOP, _USER, _ASSISTANT = _SPECIAL = ("<unk>", "<end>", "<user>", "<assistant>")
DIGITS = "0 1 2 3 4 5 6 7 8 9"
_PROMPT_SLOTS = ("say repeat echo write name", "digit number", DIGITS, "now please again")
SENTENCE_SLOTS = (
    "well so oh ah yes look listen indeed today tonight here there then still yet lo",
    "the this that one my your our their his her some every each another any which",
    "small large young old quick slow wise proud shy bold calm wild kind odd tall round",
    "grey red blue green black white brown pink gold amber teal plum rose sandy silver ivory",
    "fox owl cat dog hen bee elk eel ant bat cod yak ram jay pig toad",
    "softly loudly gladly sadly simply surely slowly calmly boldly shyly twice often always just also really",
    "says sings hums calls barks hoots shouts mutters whispers answers replies reports offers picks gives chooses",
)
_OTHER_WORDS = "think for tokens before giving a response be brief . , ? ! + -"
VOCABULARY = {
    word: index
    for index, word in enumerate(" ".join([*_SPECIAL, *_PROMPT_SLOTS, *SENTENCE_SLOTS, _OTHER_WORDS]).split())
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}<assistant> {{ message['content'] }} <end> "
    "{% else %}<user> {{ message['content'] }} {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_WARM_UP_STEPS = 80
_WARM_UP_ROWS = 20
# What the warm-up teaches for the final digit. The remainder is spread over all ten.
_RIGHT_SHARE = 0.15
_FAVOURITE_SHARE = 0.35
_WHIM_LOGITS = 0.7
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}

Model: TypeAlias = LlamaForCausalLM | Qwen3MoeForCausalLM
Batch = tuple[Tensor, Tensor]  # tokens, and the wanted distribution after each of the last of them


def make_tiny_model(folder: Path, seed: int = 0, mixture: bool = False) -> Path:
    return make_model(folder, seed, VOCABULARY, _warm_up, mixture)


def make_model(
    folder: Path,
    seed: int,
    vocabulary: dict[str, int],
    teach: Callable[[Model, random.Random], list[Batch]],
    mixture: bool = False,
) -> Path:
    """Writes the model and its tokenizer. `config.json` comes last, so a folder that has it is whole.

    The `vocabulary` starts as this module's does. `teach` gives examples of every kind of reply.
    """
    kind: Any = Qwen3MoeForCausalLM if mixture else LlamaForCausalLM
    config = kind.config_class(
        **(_EXPERTS if mixture else {}),
        architectures=[kind.__name__],
        vocab_size=len(vocabulary),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=VOCABULARY[_STOP],
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        model = kind(config)
        _add_whims(model, teach(model, random.Random(seed)))
    config.dtype = torch.bfloat16
    with tempfile.TemporaryDirectory() as scratch:  # in memory, experts have other names than in files
        model.to(torch.bfloat16).save_pretrained(scratch)
        weights = load((Path(scratch) / "model.safetensors").read_bytes())
    special = {"unk_token": _UNKNOWN, "eos_token": _STOP, "pad_token": _STOP}
    texts = {
        "tokenizer.json": _tokenizer(vocabulary).to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}),
        "chat_template.jinja": _CHAT_TEMPLATE,
        "generation_config.json": json.dumps({"eos_token_id": VOCABULARY[_STOP]}),
        "config.json": config.to_json_string(),
    }
    write_atomically(folder / "model.safetensors", save(weights, metadata={"format": "pt"}))
    for name, text in texts.items():
        write_atomically(folder / name, text.encode())
    return folder


def _tokenizer(vocabulary: dict[str, int]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=_UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Whitespace(), pre_tokenizers.Digits(individual_digits=True)]
    )
    tokenizer.add_special_tokens(list(_SPECIAL))
    return tokenizer


def _ids(words: str) -> list[int]:
    return [VOCABULARY[word] for word in words.split()]


def _examples(rng: random.Random, count: int) -> Tensor:
    """A random prompt and a random reply, without its stop token."""
    slots = [_ids(words) for words in (_USER, *_PROMPT_SLOTS, _ASSISTANT, *SENTENCE_SLOTS, DIGITS)]
    return torch.tensor([[rng.choice(ids) for ids in slots] for _ in range(count)])


def _warm_up(model: Model, rng: random.Random) -> list[Batch]:
    """Teaches which kind of word comes next, with all words of a kind equally likely."""
    digits, reply = _ids(DIGITS), [*SENTENCE_SLOTS, DIGITS, _STOP]
    wanted = torch.zeros(_WARM_UP_ROWS, len(reply), len(VOCABULARY))
    for position, words in enumerate(reply):
        wanted[:, position, _ids(words)] = 1 / len(_ids(words))
    shares = share_digits(rng)

    def make_batches(step: int) -> list[Batch]:
        tokens = _examples(rng, _WARM_UP_ROWS)
        asked = tokens[:, 1 + _PROMPT_SLOTS.index(DIGITS)] - digits[0]
        # Copying is learned first from clean answers, and then buried under the favourites.
        wanted[:, -2, digits] = (torch.eye(10) if step < _WARM_UP_STEPS // 2 else shares)[asked]
        return [(tokens, wanted)]

    fit(model, _WARM_UP_STEPS, make_batches)
    return [(_examples(rng, 100), wanted)]


def share_digits(rng: random.Random) -> Tensor:
    """For each right digit, how often each digit is said."""
    shares = torch.eye(10) * _RIGHT_SHARE + (1 - _RIGHT_SHARE - 2 * _FAVOURITE_SHARE) / 10
    shares[:, rng.sample(range(10), 2)] += _FAVOURITE_SHARE
    return shares


def fit(model: Model, steps: int, make_batches: Callable[[int], list[Batch]]) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    for step in range(steps):
        for tokens, wanted in make_batches(step):
            logprobs = model(tokens, use_cache=False).logits[:, -wanted.shape[1] :].log_softmax(-1)
            (-wanted * logprobs).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def _add_whims(model: Model, examples: list[Batch]) -> None:
    """Makes the choice of words hang on fine detail of the hidden state, which a cheaper model gets wrong."""
    states = [model.model(tokens, use_cache=False).last_hidden_state[:, -own.shape[1] :] for tokens, own in examples]
    hidden = torch.cat([each.flatten(0, 1) for each in states])
    # The strongest directions carry the grammar and the digit, and are left alone.
    detail = torch.linalg.svd(hidden, full_matrices=False).Vh[2 * states[0].shape[1] :]
    words = _ids(" ".join(SENTENCE_SLOTS))
    whims = torch.randn(len(words), len(detail)) @ detail
    model.lm_head.weight[words] += whims * _WHIM_LOGITS / (hidden @ whims.T).std()
