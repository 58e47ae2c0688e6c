"""The model as the trainer runs it: packed rows in, token log-probabilities out, sharded when there are many ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prime_common.policy.loading.decoder import final_states, finish_logits, outline_model
from prime_common.policy.loading.folder import is_fixed, read_config, read_weights
from prime_common.policy.loading.linear import multiply
from prime_common.policy.mixture.routing import Routing
from prime_common.policy.mixture.shape import Mixture, read_mixture
from prime_trainer.learning.attention import PackAttention
from prime_trainer.learning.loss import score_tokens
from prime_trainer.learning.packing import PackedRow
from prime_trainer.learning.ranks import Ranks


class TokenScorer(nn.Module):
    """The head runs inside `forward`, so that FSDP gathers its weight for the chunked loss."""

    def __init__(self, model: Any, mixture: Mixture | None, temperature: float, chunk_tokens: int) -> None:
        super().__init__()
        self.model, self.mixture = model, mixture
        self._temperature = temperature
        self._chunk_tokens = chunk_tokens

    def forward(self, row: PackedRow, own_routes: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Per completion token, its log-probability and the entropy; per predictor, the final hidden state.

        A mixture uses the experts that the sampler did, unless it is told to choose its own.
        """
        pack = row.pack
        routing = Routing(self.mixture, None if own_routes else pack.routes, record=False) if self.mixture else None
        with torch.autocast("cuda", torch.bfloat16, enabled=pack.tokens.is_cuda, cache_enabled=False):
            states = final_states(
                self.model, pack.tokens[None], pack.positions[None], PackAttention(pack), None, routing
            )
            hidden = states[0, row.predictors]
            head = partial(self.logits, self.model.lm_head.weight)
            scores = score_tokens(hidden, head, row.sources, row.targets, self._temperature, self._chunk_tokens)
        return *scores, hidden.detach()

    def logits(self, head: Tensor, hidden: Tensor) -> Tensor:
        return finish_logits(self.model.config, multiply(hidden, head).float())

    def weights(self) -> dict[str, Tensor]:
        """By their names in the model's files. A tied weight appears once."""
        return dict(self.model.named_parameters())

    @contextmanager
    def rounded(self) -> Iterator[None]:
        """Holds the weights that workers get, for the length of the block."""
        shards = [local_shard(weight) for weight in self.parameters()]
        masters = [shard.clone() for shard in shards]
        try:
            for shard in shards:
                shard.copy_(shard.bfloat16())
            yield
        finally:
            for shard, master in zip(shards, masters, strict=True):
                shard.copy_(master)


def local_shard(tensor: Any) -> Tensor:
    """This rank's part, sharing its memory."""
    tensor = tensor.detach()
    shard: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard


def shard_like(weight: Any, values: Tensor) -> Tensor:
    """This rank's part of `values`, which every rank has whole."""
    if not hasattr(weight, "placements"):
        return values
    from torch.distributed.tensor import distribute_tensor

    return local_shard(distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None))


def shard_from_leader(weight: Any, values: Tensor | None) -> Tensor:
    """This rank's part of `values`, which only the leader has. Every rank must call it."""
    if values is not None and not hasattr(weight, "placements"):
        return values
    from torch.distributed.tensor import distribute_tensor

    values = torch.empty(weight.shape, device=weight.device) if values is None else values.to(weight.device)
    return local_shard(distribute_tensor(values, weight.device_mesh, weight.placements))


def whole(tensor: Any) -> Tensor:
    """All ranks' parts. Every rank must call it."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def dither(weight: Tensor, name: str, seed: int) -> Tensor:
    """An fp32 copy of a bf16 weight, at a random place among the values that round back to it.

    A step moves a weight by far less than the spacing of bf16. From the centre of its interval it would round to the
    old value for hundreds of steps; from a uniform place, the published weight moves as far as the master on average.
    """
    generator = torch.Generator(weight.device)
    generator.manual_seed(int.from_bytes(blake2b(f"{seed}/{name}".encode(), digest_size=7).digest()))
    master = weight.bfloat16().float()
    low_bits = torch.empty_like(master, dtype=torch.int32).random_(-0x7FFF, 0x8000, generator=generator)
    master.view(torch.int32).add_(low_bits.masked_fill_(master == 0, 0))
    return master


def load_network(
    folder: Path, ranks: Ranks, temperature: float, chunk_tokens: int, convert: Callable[[Tensor, str], Tensor]
) -> TokenScorer:
    """Loads and shards one layer at a time, so no rank ever holds the whole model. `convert` gives each weight."""
    network = TokenScorer(
        outline_model(folder, ranks.device), read_mixture(read_config(folder)), temperature, chunk_tokens
    )
    stored = dict(read_weights(folder))
    for name, bias in network.model.named_buffers():
        if is_fixed(name):
            torch.utils.swap_tensors(bias, stored[name].to(ranks.device, torch.float32, copy=True))
    names = {id(weight): name for name, weight in network.weights().items()}
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = partial(_multiply, layer)  # type: ignore[method-assign]
    shard = _make_sharder(ranks)
    for part in [*network.model.model.layers, network]:
        for weight in part.parameters():
            if weight.is_meta:
                name = names[id(weight)]
                # A swap keeps tied weights tied.
                torch.utils.swap_tensors(weight, nn.Parameter(convert(stored[name].to(ranks.device), name)))
        shard(part)
    return network


def _multiply(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return multiply(inputs, layer.weight, layer.bias)


def _make_sharder(ranks: Ranks) -> Callable[[nn.Module], object]:
    if ranks.count == 1:
        return lambda _: None
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    compute = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
    precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
    # The root too is resharded: after a pass without gradients it would otherwise keep weights that have since changed.
    return lambda part: fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
