"""Keeps an optimiser step off the experts that no token used."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from prime_common.policy.mixture.layers import SparseLayer
from prime_trainer.learning.network import local_shard


@contextmanager
def sparing_idle_experts(network: nn.Module) -> Iterator[None]:
    """Decay and momentum would move them, and every worker would download the change. Their moments still fade."""
    spared = []
    for layer in network.modules():
        if isinstance(layer, SparseLayer):
            # This rank's part of each, as [experts, values]. It is empty where there are more ranks than experts.
            weights, gradients = (
                [part.flatten(1) if part.dim() == 3 else part.view(1, -1) for part in map(local_shard, tensors)]
                for tensors in (layer.expert_weights(), [weight.grad for weight in layer.expert_weights()])
            )
            used = torch.cat([gradient.any(1) for gradient in gradients]).tolist()
            experts = (expert for weight in weights for expert in weight)
            spared += [(expert, expert.clone()) for expert, busy in zip(experts, used, strict=True) if not busy]
    yield
    for expert, before in spared:
        expert.copy_(before)
