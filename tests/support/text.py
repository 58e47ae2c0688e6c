"""Small pre-training runs with the byte tokenizer, and their batches as text again."""

import json

import tomli_w
from tokenizers import Tokenizer

from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.supervised.text import open_text
from prime_trainer.supervised.text.model import write_first_model

END = 256
TINY = {"model_type": "llama", "vocab_size": 264, "hidden_size": 32, "intermediate_size": 48}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def write_run(folder, sources="data", model=TINY, seed=0, **pretrain):
    """`model` is a config.json's content, or a name. A setting of None is left out."""
    folder.mkdir(exist_ok=True)
    if isinstance(model, dict):
        (folder / "config.json").write_text(json.dumps(model))
    settings = {"sources": sources, "tokenizer": "bytes", "sequence_tokens": 32, "batch_size": 8}
    settings = {name: value for name, value in (settings | pretrain).items() if value is not None}
    run = {"model": "config.json" if isinstance(model, dict) else model, "seed": seed}
    (config := folder / "run.toml").write_text(tomli_w.dumps({"run": run, "pretrain": settings}))
    return config, load_section(config, "run", RunSettings)


def open_run(folder, sources="data", stop=None, **settings):
    config, run = write_run(folder, sources, **{"held_out_sequences": 0} | settings)
    write_first_model(config, run)
    return open_text(config, run, stop)


def json_lines(texts, column="text"):
    return "".join(json.dumps({column: text}) + "\n" for text in texts).encode()


def tokens_of(samples):
    return [[*sample.prompt, *sample.completion] for sample in samples]


def read_steps(batches, steps):
    """Each step's sequences and its cursor."""
    found, cursor = [], None
    for step in range(1, steps + 1):
        samples, cursor = batches.batch(step, cursor)
        found.append((tokens_of(samples), cursor))
    return found


def spell(folder, sequences):
    """The whole documents in sequences that follow each other."""
    tokenizer = Tokenizer.from_file(str(folder / "run/base-model/tokenizer.json"))
    documents = [[]]
    for token in (token for sequence in sequences for token in sequence):
        documents.append([]) if token == END else documents[-1].append(token)
    return tokenizer.decode_batch(documents[:-1])


def read_documents(folder, batches, steps):
    return spell(folder, [sequence for sequences, _ in read_steps(batches, steps) for sequence in sequences])
