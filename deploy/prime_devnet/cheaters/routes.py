"""A mixture that does not use the experts that its routers choose."""

from functools import partial

import torch
from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy import Policy
from prime_common.policy.mixture.routing import Routing
from prime_common.protocol.experts import ExpertFacts
from prime_common.protocol.group import Completion, Sampling


class FewerExperts(Routing):
    """Reports the right experts, and computes only the better half of them."""

    def __call__(self, layer: int, scores: Tensor) -> Tensor:
        experts = super().__call__(layer, scores)
        return experts.gather(1, scores.gather(1, experts).topk(max(1, self.mixture.chosen // 2)).indices)


class OtherExperts(Routing):
    """Takes the runner-up in place of its last choice, and says so. Its proofs and tokens fit its routes."""

    def choose(self, scores: Tensor) -> Tensor:
        experts = super().choose(scores)
        last = experts.gather(-1, scores.gather(-1, experts).argmin(-1, keepdim=True))
        return super().choose(scores.scatter(-1, last, -torch.inf))


def forge_routes(honest: Policy, routing: type[Routing]) -> Policy:
    """Shares the honest policy's weights."""
    if not honest.mixture:
        raise PrimeError("forge-routes needs a mixture of experts. Use --model tiny-moe, or another cheater.")
    forger = honest.variant(honest.dtype)
    forger.routing = partial(routing, honest.mixture)  # type: ignore[method-assign]
    return forger


def fit_routes(group: list[Completion], sampling: Sampling, experts: ExpertFacts) -> list[Completion]:
    """Cuts or fills each completion's routes at their start, so that work for another prompt is well formed."""

    def fit(place: int, completion: Completion) -> Completion:
        count = sampling.positions(place, len(completion.tokens)) * experts.layers
        routes = bytes(range(experts.chosen)) * count + (completion.routes or b"")
        return completion.model_copy(update={"routes": routes[-count * experts.chosen :]})

    return [fit(*each) for each in enumerate(group)]
