"""How long a decode step takes on a device, from a model's shape alone: no weights need be downloaded."""

import json
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.hardware.sizes import Shape
from prime_common.policy.loading.folder import EMBEDDINGS
from prime_common.policy.loading.model import Policy
from prime_common.policy.mixture.routing import Routing
from prime_common.policy.noise import add_noise, best_tokens
from prime_common.protocol.group import Sampling

_STAND_IN_PARAMETERS = 2**25  # in its layers, at least: more than a processor's cache holds
_MOST_LAYERS = 64  # however thin they are
_MOST_SPARSE_LAYERS = 4
_MOST_CONTEXT_TOKENS = {"cpu": 512, "cuda": 8192}  # so that the prefill is brief
_STEPS = 5


class _RandomRouting(Routing):
    def choose(self, scores: Tensor) -> Tensor:
        return super().choose(torch.rand_like(scores))


class _StandIn(Policy):
    def routing(self, given: Tensor | None = None) -> Routing | None:
        """Routers of zeros would send every row to the same experts, which is quicker than a real step."""
        return _RandomRouting(self.mixture, given) if self.mixture else None


def time_decode_step(shape: Shape, device: str, dtype: torch.dtype | None, rows: int, context_tokens: int) -> float:
    """The torch engine's seconds for a token of each of `rows` rows.

    It runs a stand-in with the model's head and a few of its layers, and scales the layers' time up.
    """
    most = _MOST_SPARSE_LAYERS if shape.experts.layers else _MOST_LAYERS
    layers = min(shape.layers, most, math.ceil(_STAND_IN_PARAMETERS / shape.layer_parameters))
    with tempfile.TemporaryDirectory() as folder:
        _write_stand_in(Path(folder), shape, layers)
        policy = _StandIn(Path(folder), [device], dtype)
    prompt = (0,) * max(min(context_tokens, _MOST_CONTEXT_TOKENS[policy.device_class]), 1)
    stream, seed = Decoding(policy, rows), "0x" + "00" * 32
    stream.add(Sampling(prompt_tokens=prompt, group_size=rows, temperature=1, max_tokens=99, stop_tokens=(), seed=seed))
    hidden = torch.zeros((rows, shape.hidden_size), dtype=policy.dtype, device=policy.device)
    keys = torch.arange(rows, device=policy.device)
    step_seconds = _least_seconds(stream.step)
    head_seconds = _least_seconds(lambda: best_tokens(add_noise(policy.logits(hidden), keys)).tolist())
    return step_seconds + max(step_seconds - head_seconds, 0) * (shape.layers / layers - 1)


def _least_seconds(work: Callable[[], object]) -> float:
    """`work` must wait for the device. The first two calls are a prefill and a new cache, and are not the least."""
    times = []
    for _ in range(_STEPS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _write_stand_in(folder: Path, shape: Shape, layers: int) -> None:
    """A Llama or, for a mixture, a Qwen3. Its weights are zeros, in a sparse file that takes no room."""
    hidden, mlp, queries, keys = shape.hidden_size, shape.mlp_size, shape.query_size, shape.key_size
    head_size = queries // shape.heads
    config = {
        "model_type": "llama",
        "vocab_size": shape.vocabulary_size,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": keys // head_size,
        "head_dim": head_size,
        "tie_word_embeddings": True,
    }
    parts = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden], "self_attn.o_proj": [hidden, queries]}
    mlps = {"mlp": mlp}
    if (experts := shape.experts).layers:
        chosen = min(experts.chosen + experts.shared_width // experts.width, experts.total)
        config |= {"model_type": "qwen3_moe", "moe_intermediate_size": experts.width}
        config |= {"num_experts": experts.total, "num_experts_per_tok": chosen}
        mlps = {f"mlp.experts.{index}": experts.width for index in range(experts.total)}
        parts |= {"mlp.gate": [experts.total, hidden], "self_attn.q_norm": [head_size], "self_attn.k_norm": [head_size]}
    (folder / "config.json").write_text(json.dumps(config))
    for name, width in mlps.items():
        parts |= {f"{name}.{part}_proj": [width, hidden] for part in ("gate", "up")}
        parts[f"{name}.down_proj"] = [hidden, width]
    parts |= {f"self_attn.{name}_proj": [size, hidden] for name, size in zip("qkv", (queries, keys, keys), strict=True)}
    sizes = {f"model.layers.{layer}.{name}.weight": size for layer in range(layers) for name, size in parts.items()}
    header, end = {}, 0
    for name, size in (sizes | {EMBEDDINGS: [shape.vocabulary_size, hidden], "model.norm.weight": [hidden]}).items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
