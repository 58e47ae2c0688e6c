"""How much memory a model takes, from its config.json alone. It needs neither the weights nor torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from prime_common.errors import PrimeError
from prime_common.policy.families import ALWAYS, FAMILIES, Family, read_positions
from prime_common.policy.mixture.shape import read_mixture

GIB = 2**30
MAX_LAYERS = 1024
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


class Experts(NamedTuple):
    layers: int = 0  # that have them
    total: int = 0  # in each of those
    chosen: int = 0  # for each token
    width: int = 0  # an expert's inner size
    shared_width: int = 0  # that of the one which every token also passes through


_DENSE = Experts()


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    mlp_size: int  # of a layer without experts
    query_size: int  # of all heads together
    key_size: int  # likewise, and the same for the values
    heads: int
    vocabulary_size: int
    tied: bool  # whether the head is the embeddings
    layer_vectors: int  # a layer's parameters in norms and biases
    experts: Experts = _DENSE
    extra_normed: int = 0  # the values of a token that a layer normalises, beyond its usual two norms
    capped_scores: bool = False  # attention then holds all its scores, as no fused kernel caps them
    capped_logits: bool = False
    draft_layers: int = 0  # in the files only
    positions: int | None = None  # the longest sequence that it is made for, if its config says

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        family = FAMILIES.get(str(config.get("model_type")), Family("", {}))
        config = {**family.defaults, **config}

        def size(name: str, default: int | None = None, most: int = 2**31 - 1) -> int:
            value = default if config.get(name) is None else config[name]
            if type(value) is not int or not 0 < value <= most:
                raise PrimeError(f"The model's config.json must give {name} as a whole number from 1 to {most:,}.")
            return value

        hidden, mlp, heads = size("hidden_size"), size("intermediate_size"), size("num_attention_heads")
        layers, head_size = size("num_hidden_layers", most=MAX_LAYERS), size("head_dim", hidden // heads)
        queries, keys = heads * head_size, size("num_key_value_heads", heads) * head_size
        normed = {"norm": hidden, "head_norms": queries + keys, "whole_norms": queries + keys}
        widths = normed | {"head_norms": 2 * head_size, "hidden": hidden, "mlp": mlp, "queries": queries, "keys": keys}
        added = " ".join(names for switch, names in family.vectors.items() if switch == ALWAYS or config.get(switch))
        experts = _DENSE
        if family.experts and (mixture := read_mixture(config)):
            width = size(family.experts.width_key)
            shared = width * size("n_shared_experts", 1) if mixture.shared_width else 0
            experts = Experts(mixture.layers, mixture.count, mixture.chosen, width, shared)
        return cls(
            *(layers, hidden, mlp, queries, keys, heads, size("vocab_size"), bool(config.get("tie_word_embeddings"))),
            layer_vectors=2 * hidden + sum(widths[name] for name in added.split()),
            experts=experts,
            extra_normed=sum(normed.get(name, 0) for name in added.split()),
            capped_scores=bool(config.get("attn_logit_softcapping")),
            capped_logits=bool(family.logit_cap and config.get(family.logit_cap)),
            draft_layers=size("num_nextn_predict_layers") if config.get("num_nextn_predict_layers") else 0,
            positions=read_positions(config),
        )

    @property
    def layer_parameters(self) -> int:
        """Of the largest layer."""
        return max(size for size, layers in self._layer_sizes(self.experts.total) if layers)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary_size * self.hidden_size

    @property
    def parameters(self) -> int:
        return self._parameters(self.experts.total)

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token passes by."""
        return self._parameters(self.experts.chosen)

    @property
    def stored_parameters(self) -> int:
        """A draft layer has embeddings, a head and a projection of its own."""
        draft = self.layer_parameters + 2 * self.head_parameters + 2 * self.hidden_size**2
        return self.parameters + self.draft_layers * draft

    @property
    def inner_size(self) -> int:
        """The width of all the MLPs that a token passes through in a layer, where that is greatest."""
        dense = self.mlp_size if self.experts.layers < self.layers else 0
        return max(dense, self.experts.chosen * self.experts.width + self.experts.shared_width)

    @property
    def routed_size(self) -> int:
        """A token's state, once for each of its experts."""
        return self.experts.chosen * self.hidden_size

    @property
    def layer_activations(self) -> int:
        """The values that one layer computes for a token."""
        return 4 * self.hidden_size + 2 * self.query_size + 2 * self.key_size + 3 * (self.inner_size + self.routed_size)

    def _layer_sizes(self, counted: int) -> list[tuple[int, int]]:
        """Each kind of layer's parameters, with that many experts in a sparse one, and how many there are."""
        experts, attention = self.experts, 2 * self.query_size + 2 * self.key_size
        sparse = experts.total + 3 * (counted * experts.width + experts.shared_width)
        mlps = (sparse, experts.layers), (3 * self.mlp_size, self.layers - experts.layers)
        return [(self.hidden_size * (attention + mlp) + self.layer_vectors, layers) for mlp, layers in mlps]

    def _parameters(self, counted: int) -> int:
        inner = sum(size * layers for size, layers in self._layer_sizes(counted))
        return inner + (1 if self.tied else 2) * self.head_parameters + self.hidden_size

    def weight_bytes(self, device_class: str = "cuda") -> int:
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
    scores = _score_bytes(shape, prompt_tokens + max_tokens, device_class) if shape.capped_scores else 0
    return held + cache + scores + engine_headroom_bytes(shape, rows, device_class)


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
    scores = _score_bytes(shape, seen, device_class)  # the control's, and under a cap the replay's too
    # The group's final states wait in the host's memory. A completion's are copied twice.
    states = 4 * shape.hidden_size * max_tokens * (3 + (group_size if device_class == "cpu" else 0))
    if device_class == "cpu":  # and so do its routers' scores, which are copied once
        states += 2 * 4 * shape.experts.layers * shape.experts.total * (prompt_tokens + group_size * max_tokens)
    held = shape.weight_bytes(device_class) + devices * RUNTIME_BYTES[device_class]
    replay = 4 * cache + max(layer + (scores if shape.capped_scores else 0), scoring)
    return held + states + max(replay, 2 * cache + max(layer + scores, scoring))


def _score_bytes(shape: Shape, seen_tokens: int, device_class: str) -> int:
    """A block's attention without a fused kernel: in bf16 and twice in fp32, or under a cap three times in fp32."""
    return (12 if shape.capped_scores else 10) * shape.heads * BLOCK_TOKENS[device_class] * seen_tokens
