"""The torch engine as a stream against the same engine given a batch at a time, on replies of very unequal length.

The model and the prompts are real. Each reply is cut at a drawn length, in place of a stop token.
"""

import random
import sys
import time
from collections import deque
from statistics import median
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from prime_common.engines.torch_engine import TorchEngine
from prime_common.policy import Policy
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.generation.roster import StreamRow
from prime_common.policy.noise import completion_key
from prime_common.protocol.group import Sampling
from tests.bench.engine import GROUP_SIZE, QUESTIONS, STORY, TEMPERATURE
from tests.support.models import default_model
from tests.support.timing import report_ratio

GROUPS, SHORTEST, LONGEST = 16, 16, 512


def feed(stream, samplings, batches):
    """Yields the tokens that each step gave out. With `batches`, nothing is added until the stream is empty."""
    unstarted = deque(samplings)
    while unstarted or stream.rows:
        if not (batches and stream.rows):
            while unstarted and stream.rows + GROUP_SIZE <= stream.batch_rows:
                stream.add(unstarted.popleft())
        yield sum(len(completion.tokens) for group in stream.step().values() for completion in group)


def race(runs):
    """The runs take turns of a second, so that a busy spell slows them alike. Gives each one's tokens and seconds."""
    tokens, seconds = dict.fromkeys(runs, 0), dict.fromkeys(runs, 0.0)
    while runs:
        name, start = min(runs, key=seconds.get), time.process_time()
        for made in runs[name]:
            tokens[name] += made
            if time.process_time() > start + 1:
                break
        else:
            del runs[name]
        seconds[name] += time.process_time() - start
    return tokens, seconds


def workload(folder, seed):
    """The samplings, and each row's length by its noise key."""
    tokenizer, rng = AutoTokenizer.from_pretrained(folder), random.Random(seed)
    chats = [[{"role": "user", "content": f"{STORY} {QUESTIONS[index % 2]}"}] for index in range(GROUPS)]
    shared = {"group_size": GROUP_SIZE, "temperature": TEMPERATURE, "max_tokens": LONGEST, "stop_tokens": ()}
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    samplings = [Sampling(prompt_tokens=own, seed=f"0x{index:064x}", **shared) for index, own in enumerate(prompts)]
    keys = [completion_key(sampling.seed, index) for sampling in samplings for index in range(GROUP_SIZE)]
    return samplings, {key: round(SHORTEST * (LONGEST / SHORTEST) ** rng.random() ** 2) for key in keys}


def main(seed=0):
    folder = default_model()
    policy, rows, (samplings, lengths) = Policy(folder), TorchEngine().batch_rows, workload(folder, seed)
    drawn = sorted(lengths.values())
    print(f"{GROUPS} groups of {GROUP_SIZE}, {rows} rows; replies of {drawn[0]} to {drawn[-1]}, median {median(drawn)}")
    runs = {name: feed(Decoding(policy, rows), samplings, name == "batches") for name in ("stream", "batches")}
    with patch.object(StreamRow, "ends_with", lambda row, _: len(row.tokens) + 1 == lengths[row.key]):
        tokens, seconds = race(runs)
    assert tokens["stream"] == tokens["batches"] == sum(drawn)
    for name, spent in seconds.items():
        print(f"{name}: {tokens[name]} tokens, {tokens[name] / spent:.1f} per CPU second")
    return report_ratio("stream / batch at a time", seconds["batches"] / seconds["stream"], at_least=1.3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(not main(*map(int, sys.argv[1:])))
