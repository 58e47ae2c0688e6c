"""A trainee's weights as everyone else gets them."""

from collections.abc import Iterator

from torch import Tensor

from prime_common.errors import PrimeError
from prime_common.policy.loading.folder import is_fixed
from prime_trainer.learning.network import whole
from prime_trainer.learning.trainee import Trainee


def published_weights(trainee: Trainee) -> Iterator[tuple[str, Tensor]]:
    """Whole bf16 tensors, one at a time. A tied weight comes under each of its names. Every rank must take them all."""
    for name, weight in trainee.network.model.named_parameters(remove_duplicate=False):
        rounded = whole(weight.detach().bfloat16())
        if not rounded.sum().isfinite():
            raise PrimeError(f"{name} is not finite, so it is not published. Lower [trainer] learning_rate.")
        yield name, rounded
    yield from ((name, bias) for name, bias in trainee.network.model.named_buffers() if is_fixed(name))
