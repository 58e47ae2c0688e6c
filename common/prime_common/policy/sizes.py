"""How much memory a model takes, from its config.json alone. It needs neither the weights nor torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from prime_common.errors import PrimeError
from prime_common.policy.families import ALWAYS, FAMILIES, Family
from prime_common.protocol.rules import Rules

GIB = 2**30
# Tokens that a prefill computes at once.
BLOCK_TOKENS = {"cpu": 256, "cuda": 1024}
# Logits that a replay holds at once: 24 MiB on a CPU, which its allocator reuses, and 256 MiB on a GPU.
LOGIT_VALUES = {"cpu": 6 * 2**20, "cuda": 2**26}
CAPPED_QUERIES = 256  # whose scores a trainer holds at once, where attention has a cap
KEPT_FREE_BYTES = GIB  # that a process on the CPU does not give back
# Held beside the tensors: Python with its libraries, or each GPU's context, kernels and workspaces.
RUNTIME_BYTES = {"cpu": GIB // 2 + KEPT_FREE_BYTES, "cuda": 3 * GIB // 2}
# Of a weight or a cached value. A CPU computes in fp32, and a GPU in bf16.
VALUE_BYTES = {"cpu": 4, "cuda": 2}
# The most that is kept between the turns of episodes. Linux kills a process instead of failing its allocation.
KEPT_CPU_BYTES = 2 * GIB
KEPT_GPU_SHARE = 0.25


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    mlp_size: int
    query_size: int  # of all heads together
    key_size: int  # likewise, and the same for the values
    heads: int
    vocabulary_size: int
    tied: bool  # whether the head is the embeddings
    layer_vectors: int  # a layer's parameters in norms and biases

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        family = FAMILIES.get(str(config.get("model_type")), Family("", {}))
        config = {**family.defaults, **config}

        def size(name: str, default: int | None = None) -> int:
            value = default if config.get(name) is None else config[name]
            if type(value) is not int or not 0 < value < 2**31:
                raise PrimeError(f"The model's config.json must give {name} as a positive whole number.")
            return value

        hidden, mlp, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
        head_size = size("head_dim", hidden // heads)
        queries, keys = heads * head_size, size("num_key_value_heads", heads) * head_size
        widths = {"hidden": hidden, "mlp": mlp, "head": head_size, "queries": queries, "keys": keys}
        added = [names for switch, names in family.vectors.items() if switch == ALWAYS or config.get(switch)]
        vectors = 2 * hidden + sum(widths[name] for names in added for name in names.split())
        tied = bool(config.get("tie_word_embeddings"))
        return cls(size("num_hidden_layers"), hidden, mlp, queries, keys, heads, size("vocab_size"), tied, vectors)

    @property
    def layer_parameters(self) -> int:
        return self.hidden_size * (2 * self.query_size + 2 * self.key_size + 3 * self.mlp_size) + self.layer_vectors

    @property
    def head_parameters(self) -> int:
        return self.vocabulary_size * self.hidden_size

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (1 if self.tied else 2) * self.head_parameters + self.hidden_size

    @property
    def layer_activations(self) -> int:
        """The values that one layer computes for a token."""
        return 4 * self.hidden_size + 2 * self.query_size + 2 * self.key_size + 3 * self.mlp_size

    def weight_bytes(self, device_class: str = "cuda") -> int:
        """On a GPU, it is also their size on disk."""
        return self.parameters * VALUE_BYTES[device_class]

    def cache_bytes_per_token(self, device_class: str = "cuda") -> int:
        """A sliding window saves nothing, because the torch engine keeps every key."""
        return 2 * self.layers * self.key_size * VALUE_BYTES[device_class]


def decoding_bytes(shape: Shape, rows: int, device_class: str = "cuda") -> int:
    """What it takes to sample `rows` completions, beside the weights and the cache."""
    prefill = BLOCK_TOKENS[device_class] * shape.layer_activations * VALUE_BYTES[device_class]
    sampling = 4 * 4 * rows * shape.vocabulary_size  # the logits in fp32, and the noise with its two temporaries
    return prefill + sampling


def engine_headroom_bytes(shape: Shape, rows: int, device_class: str = "cuda") -> int:
    """Room to decode, or to take an update, for which vLLM stages a layer three times over."""
    return max(decoding_bytes(shape, rows, device_class), 3 * 2 * max(shape.layer_parameters, shape.head_parameters))


def worker_bytes(
    shape: Shape, prompt_tokens: int, max_tokens: int, rows: int, device_class: str = "cuda", devices: int = 1
) -> int:
    """Over all its devices, to generate `rows` completions of the greatest length at once. A group is the least."""
    cache = rows * (prompt_tokens + max_tokens) * shape.cache_bytes_per_token(device_class)
    held = shape.weight_bytes(device_class) + devices * RUNTIME_BYTES[device_class]
    return held + cache + engine_headroom_bytes(shape, rows, device_class)


def serving_bytes(shape: Shape, rules: Rules, device_class: str, devices: int = 1) -> int:
    """What a worker needs for a group of a run. The rows of a turn are copied, to be kept for the next."""
    rows, context_tokens = rules.group_size, rules.max_context_tokens
    running = worker_bytes(shape, context_tokens, rules.max_tokens, rows, device_class, devices)
    if rules.episode_limits.turns == 1:
        return running
    most = KEPT_CPU_BYTES if device_class == "cpu" else int(running * KEPT_GPU_SHARE / (1 - KEPT_GPU_SHARE))
    return running + min(rows * (context_tokens + rules.max_tokens) * shape.cache_bytes_per_token(device_class), most)


def validator_bytes(
    shape: Shape, prompt_tokens: int, max_tokens: int, group_size: int, device_class: str = "cuda", devices: int = 1
) -> int:
    """Over all its devices, to replay a group of the greatest length in fp32, and then its control in bf16."""
    block = BLOCK_TOKENS[device_class]
    seen = prompt_tokens + max_tokens + block  # the cache holds one completion at a time
    cache = 2 * shape.layers * shape.key_size * seen
    layer = 4 * block * shape.layer_activations
    # A GPU widens each matrix to fp32 as it is used, and the head is the largest.
    widened = 0 if device_class == "cpu" else 4 * shape.head_parameters
    scoring = widened + 5 * 4 * LOGIT_VALUES[device_class]
    scores = 10 * shape.heads * block * seen  # the control's attention: in bf16, then in fp32 before and after softmax
    # The group's final states wait in the host's memory. A completion's are copied twice.
    states = 4 * shape.hidden_size * max_tokens * (3 + (group_size if device_class == "cpu" else 0))
    held = shape.weight_bytes(device_class) + devices * RUNTIME_BYTES[device_class]
    return held + states + max(4 * cache + max(layer, scoring), 2 * cache + max(layer + scores, scoring))
