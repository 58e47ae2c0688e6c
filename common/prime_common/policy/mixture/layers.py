"""Sparse layers whose weights have the names that the family's files give them.

transformers renames and fuses experts as it loads them. These take the place of its own, so that a mixture is loaded,
patched, sharded and published like any other model.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from prime_common.policy.families import FAMILIES, ExpertLayout
from prime_common.policy.loading.linear import StackedLinear
from prime_common.policy.mixture.routing import Routing
from prime_common.policy.mixture.shape import Mixture, read_mixture


class ExpertRouter(nn.Module):
    def __init__(self, mixture: Mixture, hidden_size: int, biased: bool) -> None:
        super().__init__()
        self._mixture = mixture
        self.weight = nn.Parameter(torch.empty(mixture.count, hidden_size))
        # It steers the choice and not the weights, so it has no gradient. bf16 would blur its small differences.
        self.e_score_correction_bias = nn.Buffer(torch.empty(mixture.count)) if biased else None

    def forward(self, states: Tensor, route: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, as [tokens, chosen]."""
        with torch.autocast(states.device.type, enabled=False):
            logits = nn.functional.linear(states.float(), self.weight.float())
        if self.e_score_correction_bias is None:
            logits = logits.to(states.dtype).float()  # as every engine rounds them
            experts = route(logits.detach())
            if self._mixture.normalised:
                return experts, logits.gather(1, experts).softmax(1)
            return experts, logits.softmax(1).gather(1, experts)
        shares = logits.sigmoid()
        experts = route(shares.detach() + self.e_score_correction_bias)
        weights = shares.gather(1, experts)
        if self._mixture.normalised:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return experts, weights * self._mixture.scale


class Expert(nn.Module):
    def __init__(self, names: Sequence[str], hidden_size: int, width: int, activation: str) -> None:
        super().__init__()
        self._names, self._activation = names, ACT2FN[activation]
        for name, sizes in zip(names, [(hidden_size, width), (hidden_size, width), (width, hidden_size)], strict=True):
            self.add_module(name, nn.Linear(*sizes, bias=False))

    def forward(self, states: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self._names)
        outputs: Tensor = down(self._activation(gate(states)) * up(states))
        return outputs


class SparseLayer(nn.Module):
    """Takes the place of a dense layer's MLP. Mixtral's jitter is left out: it would train another policy."""

    def __init__(self, layout: ExpertLayout, mixture: Mixture, settings: Any, number: int) -> None:
        super().__init__()
        self.routing: Routing | None = None  # that of the pass which is about to run it
        self._mixture, self._number, self._stacked = mixture, number, not layout.projections
        size, activation = settings.hidden_size, settings.hidden_act
        router = ExpertRouter(mixture, size, layout.biased)
        if self._stacked:
            self.router = nn.ModuleDict({"layer": router})
            self.input_linear = StackedLinear(mixture.count, size, 2 * mixture.width)
            self.output_linear = StackedLinear(mixture.count, mixture.width, size)
            self._activation = ACT2FN[activation]
        else:
            self.gate = router
            make = partial(Expert, layout.projections, size, activation=activation)
            self.experts = nn.ModuleList(make(mixture.width) for _ in range(mixture.count))
            if mixture.shared_width:
                self.shared_experts = make(mixture.shared_width)

    def forward(self, inputs: Tensor) -> Tensor:
        routing, self.routing = self.routing or Routing(self._mixture, record=False), None
        states, router = inputs.flatten(0, -2), self.router["layer"] if self._stacked else self.gate
        experts, weights = router(states, partial(routing, self._number))
        order = experts.flatten().argsort(stable=True)
        counts = experts.flatten().bincount(minlength=self._mixture.count).tolist()
        outputs = self._run(states.index_select(0, order // experts.shape[1]), counts)
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, experts.shape)
        mixed: Tensor = (outputs * weights[..., None].to(outputs.dtype)).sum(1).to(inputs.dtype).view_as(inputs)
        if self._mixture.shared_width:
            mixed = mixed + self.shared_experts(inputs)
        return mixed

    def _run(self, states: Tensor, counts: list[int]) -> Tensor:
        """Expert i takes the next `counts[i]` states."""
        if self._stacked:
            gates, ups = self.input_linear(states, counts).chunk(2, dim=1)
            outputs: Tensor = self.output_linear(self._activation(gates) * ups, counts)
            return outputs
        # Ranks must reduce the same gradients, so in training an expert runs even on no tokens.
        parts = zip(self.experts, states.split(counts), counts, strict=True)
        return torch.cat([expert(part) for expert, part, count in parts if count or torch.is_grad_enabled()])

    def expert_weights(self) -> list[Tensor]:
        """Each is one expert's matrix, or a stack with a matrix for each."""
        if self._stacked:
            return [self.input_linear.weight, self.output_linear.weight]
        return [*self.experts.parameters()]


def install_experts(model: Any, config: Mapping[str, Any]) -> None:
    """Gives a mixture, still without memory, its sparse layers. The model then takes a `routing` argument."""
    layout, mixture = FAMILIES[config["model_type"]].experts, read_mixture(config)
    if layout is None or mixture is None:
        return
    for index, layer in enumerate(model.model.layers):
        sparse = None
        if index in mixture.sparse_layers:
            with torch.device("meta"):
                sparse = SparseLayer(layout, mixture, model.config, mixture.sparse_layers.index(index))
            for weight in sparse.parameters():
                weight.data = weight.data.to(model.lm_head.weight.dtype)
            if layout.block != "mlp" and hasattr(layer, "mlp"):
                del layer.mlp
                vars(layer)["mlp"] = sparse  # for transformers to call, but no part of any weight's name
            setattr(layer, layout.block, sparse)
        layer.self_attn.register_forward_pre_hook(partial(_hand_over, sparse), with_kwargs=True)


def _hand_over(sparse: SparseLayer | None, _attention: nn.Module, inputs: Any, named: dict[str, Any]) -> Any:
    """A layer passes its arguments only to its attention. That runs again if a backward pass recomputes it."""
    if sparse is not None:
        sparse.routing = named.get("routing")
    return inputs, {name: value for name, value in named.items() if name != "routing"}
