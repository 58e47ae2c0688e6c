"""The most memory that one rank holds in a training step whose prompts and replies all have the greatest length.

Each term counts tensors that `learning/` keeps alive. `tests.bench.plan_memory` compares the sum with real steps.
"""

from typing import NamedTuple

from prime_common.policy.hardware.sizes import CAPPED_QUERIES, RUNTIME_BYTES, VALUE_BYTES, Shape
from prime_common.runtime.run import RunSettings
from prime_trainer.learning.attention import DENSE_NODES
from prime_trainer.settings import TrainerSettings


class StepMemory(NamedTuple):
    """In bytes."""

    state: int  # this rank's share of the weights, the gradients, AdamW's moments and the KL term's frozen copy
    kept: int  # what a row's forward pass leaves for its backward pass
    working: int  # what the backward pass adds at its fullest moment
    runtime: int

    @property
    def total(self) -> int:
        return sum(self)


def longest_row(run: RunSettings, settings: TrainerSettings) -> int:
    """A sample above `row_tokens` gets a row of its own, and no row holds more than an optimiser step's groups."""
    groups = -(-run.groups_per_step // settings.optimizer_steps)
    everything = groups * (run.max_prompt_tokens + run.group_size * run.max_tokens)
    return max(run.max_prompt_tokens + run.max_tokens, min(settings.row_tokens, everything))


def _attended_tokens(run: RunSettings, row_tokens: int) -> int:
    """In a long row, attention sees each sample with its own copy of the prompt."""
    if row_tokens <= DENSE_NODES:
        return row_tokens
    groups, rest = divmod(row_tokens, run.max_prompt_tokens + run.group_size * run.max_tokens)
    copies = groups * (run.group_size - 1) + max((rest - run.max_prompt_tokens - 1) // run.max_tokens, 0)
    return row_tokens + copies * run.max_prompt_tokens


def step_memory(shape: Shape, run: RunSettings, settings: TrainerSettings, ranks: int, device_class: str) -> StepMemory:
    tokens, value = longest_row(run, settings), VALUE_BYTES[device_class]
    hidden, layer, head = shape.hidden_size, shape.layer_parameters, shape.head_parameters
    # Several ranks gather weights in the type that they compute in. One GPU keeps fp32, and rounds for each product.
    stream = value if ranks > 1 else 4
    rounded = 2 if stream > value else 0

    attended = _attended_tokens(run, tokens)
    attention = value * (attended * 2 * (shape.query_size + shape.key_size) + tokens * shape.query_size)
    # Each of two norms keeps its input in fp32 and its result. Then the products' inputs, and the MLP's four stages.
    norms = 2 * (4 + stream) + (5 * rounded or 2 * value)
    # A router keeps its input in fp32, and each expert its input and its output.
    routed = (4 * hidden if shape.experts.layers else 0) + 2 * shape.routed_size * value
    per_token = hidden * norms + 8 * shape.extra_normed + 4 * shape.inner_size * value + routed
    saved = tokens * per_token + attention + rounded * layer
    kept = shape.layers * (tokens * hidden * stream if settings.gradient_checkpointing else saved)

    # The backward pass begins at the head, a chunk of logits at a time, and then takes the layers one by one.
    logits = (7 if shape.capped_logits else 6) * 4 * min(tokens, settings.loss_chunk_tokens) * shape.vocabulary_size
    at_head = tokens * hidden * (4 + 3 * stream) + (stream + rounded) * head + max(logits, (stream + rounded) * head)
    gradients = tokens * (2 * (shape.inner_size + shape.routed_size) * value + hidden * stream)
    if shape.capped_scores:  # a block's, as tanh and softmax keep them, and their gradients
        gradients += 5 * 4 * shape.heads * CAPPED_QUERIES * (run.max_prompt_tokens + run.max_tokens)
    at_layer = gradients + (saved if settings.gradient_checkpointing else 0)
    if ranks == 1:
        # A tied head's gradient waits for that of the embeddings.
        working = max(at_head, at_layer + (4 * head if shape.tied else 0))
    else:
        ends = head if shape.tied else 2 * head  # gathered for the whole pass
        # A layer is gathered, and the next one on its way. Its gradient is copied to fp32 to be summed over the ranks.
        at_layer += value * head + (2 * value + 4) * layer
        at_end = 4 * ends + 4 * layer - kept
        working = value * ends + max(at_head + value * layer, at_layer, at_end)

    state = shape.parameters * (16 + (value if settings.kl_coefficient else 0)) // ranks
    return StepMemory(state, kept, working, RUNTIME_BYTES[device_class])
