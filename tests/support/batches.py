"""A small model and a batch for the learner, and the settings under which TRL's numbers for them are recorded."""

import json
import math
import random
import struct
from pathlib import Path
from statistics import fmean

import torch
import transformers

from prime_common.policy.families import FAMILIES
from prime_common.protocol.messages import TrainingGroup
from prime_trainer.learning.learner import Learner
from prime_trainer.learning.network import whole
from prime_trainer.learning.ranks import Ranks
from prime_trainer.settings import TrainerSettings

ALONE = Ranks(torch.device("cpu"))
TEMPERATURE = 0.7

TRL_NUMBERS = Path(__file__).with_name("trl_losses.json")
MAX_TOKENS, PARTS, LEARNING_RATE = 9, 2, 0.03
ADAM_EPSILON = 1e-4  # with the usual one, Adam's first step magnifies the rounding error of a gradient near zero
PROBE = "model.layers.0.input_layernorm.weight"  # its gradient has passed through the whole model
# TRL does not put the staleness weight on its KL term, so the cases that have that term hold the weight at 1.
_EXTRAS = {"kl_coefficient": 0.3, "entropy_coefficient": 0.05, "max_staleness_weight": 1}
CASES = {
    "grpo": {"kl_coefficient": 0},
    "dapo": {"loss": "dapo"},
    "dr_grpo": {"loss": "dr_grpo"},
    "gspo": {"loss": "gspo"},
    "cispo": {"loss": "cispo"},
    "dr_grpo with extras": {"loss": "dr_grpo", **_EXTRAS},
    "gspo with extras": {"loss": "gspo", "clip_epsilon": 0.5, "clip_epsilon_high": 0.9, **_EXTRAS},
}


def make_model(folder, kind):
    torch.manual_seed(0)
    architecture, options = getattr(transformers, FAMILIES[kind].architecture), FAMILIES[kind].debug_options
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = architecture.config_class(vocab_size=24, num_hidden_layers=2, initializer_range=0.2, **sizes, **options)
    architecture(config).bfloat16().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def make_groups(count=4, logprob_range=(-6, -2)):
    """Few distinct tokens, so that samples share prefixes, repeat, and end inside one another."""
    draw, groups = random.Random(1), []
    for index in range(count):
        completions = tuple(tuple(draw.choices((3, 4), k=draw.randint(1, 6))) for _ in range(4))
        logprobs = [draw.uniform(*logprob_range) for completion in completions for _ in completion]
        groups.append(
            TrainingGroup(
                submission_hash=f"0x{index:064x}",
                policy_version=0,
                prompt_tokens=(5, 6, *draw.choices((3, 7), k=index)),
                completions=completions,
                logprobs=struct.pack(f"<{len(logprobs)}f", *logprobs),
                task_rewards=(1, 0, 0, 1),
                rewards=(1, 0, -0.1 * index, 0.9),
            )
        )
    return groups


def longest_groups(run, vocabulary_size):
    """A step's groups, of random prompts and replies that all have the greatest length."""
    draw, tokens = random.Random(0), range(vocabulary_size)
    rewards = tuple(place % 2 for place in range(run.group_size))
    return tuple(
        TrainingGroup(
            submission_hash=f"0x{index:064x}",
            policy_version=0,
            prompt_tokens=tuple(draw.choices(tokens, k=run.max_prompt_tokens)),
            completions=tuple(tuple(draw.choices(tokens, k=run.max_tokens)) for _ in rewards),
            logprobs=struct.pack("<f", -math.log(vocabulary_size)) * (run.group_size * run.max_tokens),
            task_rewards=rewards,
            rewards=rewards,
        )
        for index in range(run.groups_per_step)
    )


def case_groups(case):
    """TRL adds 1e-4 to a group's spread where we add 1e-6. Large rewards make both negligible."""
    groups = make_groups(6, (-30, -30)) if "extras" in case else make_groups(6)
    scale = 1 if "dr_grpo" in case else 1000
    return [group.model_copy(update={"rewards": tuple(scale * each for each in group.rewards)}) for group in groups]


def assert_trls_numbers(folder, case, row_tokens, ranks):
    recipe = {"learning_rate": LEARNING_RATE, "warmup_steps": 0, "optimizer_steps": PARTS, "row_tokens": row_tokens}
    settings = TrainerSettings(gradient_checkpointing=False, **recipe, **CASES[case])
    learner, gradients = Learner(folder, settings, TEMPERATURE, 0, ranks, max_tokens=MAX_TOKENS), []
    learner._optimizer.param_groups[0]["eps"] = ADAM_EPSILON
    metrics = learner.learn(
        case_groups(case), lambda: gradients.append(whole(learner.network.weights()[PROBE].grad).clone())
    )
    steps = json.loads(TRL_NUMBERS.read_text())[case]
    for gradient, step in zip(gradients, steps, strict=True):
        assert torch.dist(gradient, expected := torch.tensor(step["gradient"])) < 2e-4 * expected.norm(), case
    loss = fmean([step["loss"] for step in steps], [step["tokens"] for step in steps])
    assert math.isclose(metrics["loss"], loss, rel_tol=2e-4), case
    assert math.isclose(metrics["gradient_norm"], fmean(step["gradient_norm"] for step in steps), rel_tol=2e-4), case
    assert 0 < metrics["clipped_share"] < steps[1]["tokens"] / metrics["tokens"], case


def assert_trls_numbers_as_rank(rank, folder, meeting_file):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=2)
    for case in CASES:
        assert_trls_numbers(folder, case, 16, Ranks(ALONE.device, rank, 2))
    torch.distributed.destroy_process_group()
