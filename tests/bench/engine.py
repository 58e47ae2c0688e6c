"""The torch engine against transformers.generate, and the share of its time that noise and proofs take."""

import sys
import time
from contextlib import ExitStack
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_common.engines.torch_engine import TorchEngine
from prime_common.policy.generation import decoding, roster
from prime_common.policy.generation.recorder import ProofRecorder
from prime_common.protocol.group import Sampling
from tests.support.models import default_model
from tests.support.timing import report_ratio

GROUP_SIZE, MAX_TOKENS, TEMPERATURE = 8, 64, 0.8
STORY = (
    "A baker opens her shop at six. She bakes forty loaves of rye bread and twenty loaves of white bread, and sells "
    "half of them before noon. Then a school orders the rest for a picnic by the river, where the children feed "
    "the crusts to the ducks."
)
QUESTIONS = ("In one or two sentences, who buys the bread?", "Say briefly what happens at the river.")
NOISE_AND_PROOFS = {
    decoding: ("row_keys", "add_noise"),
    roster: ("completion_key", "encode_proofs"),
    ProofRecorder: ("record", "tops"),
}


def run_engine(engine, samplings):
    """Times noise and proofs inside the run: two separate runs differ by more than the share in question."""
    spent = []

    def timed(function):
        def call(*arguments):
            start = time.process_time()
            result = function(*arguments)
            spent.append(time.process_time() - start)
            return result

        return call

    with ExitStack() as stack:
        for owner, names in NOISE_AND_PROOFS.items():
            for name in names:
                stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        start = time.process_time()
        groups = engine.generate(samplings)
        seconds = time.process_time() - start
    return [len(completion.tokens) for group in groups for completion in group], seconds, sum(spent)


def run_transformers(model, tokenizer, prompts):
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    start = time.process_time()
    output = model.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        temperature=TEMPERATURE,
        max_new_tokens=MAX_TOKENS,
        num_return_sequences=GROUP_SIZE,
    )
    seconds, stop = time.process_time() - start, tokenizer.eos_token_id
    replies = output[:, inputs["input_ids"].shape[1] :].tolist()
    return [reply.index(stop) + 1 if stop in reply else len(reply) for reply in replies], seconds


def throughput(name, lengths, seconds):
    rate = sum(lengths) / seconds
    print(f"{name}: {sum(lengths)} tokens, replies of {min(lengths)} to {max(lengths)}, {rate:.1f} per CPU second")
    return rate


def main():
    folder = default_model()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": f"{STORY} {question}"}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    print(f"groups of {GROUP_SIZE}, prompts of {[len(prompt) for prompt in prompts]} tokens")
    shared = {"group_size": GROUP_SIZE, "temperature": TEMPERATURE, "stop_tokens": (tokenizer.eos_token_id,)}
    samplings = [
        Sampling(prompt_tokens=prompt, max_tokens=MAX_TOKENS, seed=f"0x{index:064x}", **shared)
        for index, prompt in enumerate(prompts)
    ]
    engine = TorchEngine()
    engine.load(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    engine.generate([samplings[0].model_copy(update={"max_tokens": 2})])
    model.generate(torch.tensor([prompts[0]]), max_new_tokens=2)

    lengths, seconds, overhead = run_engine(engine, samplings)
    ours = throughput("torch engine", lengths, seconds)
    theirs = throughput("transformers.generate", *run_transformers(model, tokenizer, prompts))
    return [
        report_ratio("engine / transformers.generate", ours / theirs, at_least=1.5),
        report_ratio("share of noise and proofs", overhead / seconds, at_most=0.05),
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(not all(main()))
