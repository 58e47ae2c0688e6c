"""A model's weights on their devices, replaced in place at each policy version."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from prime_common.errors import PrimeError
from prime_common.policy.attention import Attend, Kernel
from prime_common.policy.hardware.devices import keep_freed_memory, reporting_memory
from prime_common.policy.loading.decoder import final_states, finish_logits, outline_model
from prime_common.policy.loading.folder import (
    EMBEDDINGS,
    HEAD,
    check_weights,
    is_derived,
    is_fixed,
    read_config,
    read_weights,
    stored_tensors,
)
from prime_common.policy.loading.linear import StackedLinear, multiply_widely, pack_linears
from prime_common.policy.loading.patching import WeightUpdate, Words, add_to_bits, read_bits
from prime_common.policy.mixture.routing import Routing
from prime_common.policy.mixture.shape import read_mixture
from prime_common.protocol.experts import ExpertFacts

_UNFINISHED = "The last change of weights did not finish. Load the policy again."


class Policy:
    """A decoder for inference. Not thread-safe.

    Weights are always rounded to bf16. By default a CPU computes in fp32, which it multiplies several times faster,
    and a GPU in bf16. To compute in fp32, a GPU widens one matrix at a time. Several devices each take a run of layers.
    `attention` is "sdpa" or "eager".

    `reload` takes new weights from a folder. `load_weights` takes them from memory, such as a trainer's:
    `policy.load_weights(learner.network.weights().items())`. `patch` changes only those that differ.
    """

    def __init__(
        self,
        folder: Path,
        devices: Sequence[str] = ("cpu",),
        dtype: torch.dtype | None = None,
        attention: str = "sdpa",
    ) -> None:
        self.devices = [torch.device(device) for device in devices]
        self._attention = attention
        self.device = self.devices[0]  # holds the inputs, the final hidden states and the logits
        self.device_class = self.device.type
        self.dtype = dtype or (torch.float32 if self.device_class == "cpu" else torch.bfloat16)
        self._config: dict[str, Any] | None = None
        self._shapes: dict[str, torch.Size] = {}
        self._whole = False
        self.revision = 0  # grows whenever the weights may have changed
        self.reload(folder)
        if self.device_class == "cpu":
            keep_freed_memory()

    def reload(self, folder: Path) -> None:
        """Takes the folder's weights. A faulty folder of the same model is refused before any weight changes."""
        folder = Path(folder)
        config = read_config(folder)
        with reporting_memory(f"loading {folder}", "Free some memory, or spread the model over more GPUs with --gpus."):
            if config == self._config:
                check_weights(folder, self._shapes)
            else:
                held = self.dtype if self.device_class == "cpu" else torch.bfloat16
                model = outline_model(folder, self.device, self._attention, held)
                self._config, self._whole = None, False
                self._place(model.eval().requires_grad_(False))
                self._config, self.mixture = config, read_mixture(config)
            self.load_weights(read_weights(folder))

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replaces every weight. If this fails midway, the policy refuses to run until a later call succeeds."""
        self._whole, self.revision = False, self.revision + 1
        pending, parameters = dict(self._shapes), stored_tensors(self._model)
        for name, weight in weights:
            if is_derived(name) or (name == HEAD and HEAD not in self._shapes):
                continue
            if weight.shape != pending.pop(name, None):
                raise PrimeError(f"The model has no place for the weight {name} of shape {list(weight.shape)}.")
            if name in self._packed:
                self._packed[name].set_weight(weight.to(self.device, torch.bfloat16))
            if name in parameters:
                parameters[name].copy_(weight if is_fixed(name) else weight.to(torch.bfloat16))
        if pending:
            raise PrimeError(f"The new weights lack {next(iter(pending))}.")
        self._whole = True

    def patch(self, update: WeightUpdate) -> None:
        """Unless the update's own check passes, the policy refuses to run until all its weights are replaced."""
        if not self._whole:
            raise PrimeError(_UNFINISHED)
        self._whole, self.revision = False, self.revision + 1
        parameters = stored_tensors(self._model)

        def read(name: str) -> Iterator[Words]:
            """Incomplete unless the model holds that weight, and any two copies of it agree."""
            name = EMBEDDINGS if name == HEAD and HEAD not in self._shapes else name
            copies = [read_bits(self._packed[name].read_weight())] if name in self._packed else []
            copies += [read_bits(parameters[name])] if name in parameters else []
            for piece, *others in zip(*copies, strict=True):
                if all(np.array_equal(piece, other) for other in others):
                    yield piece

        with reporting_memory("patching the weights", "Free some memory, or add GPUs with --gpus."):
            for name, places, steps in update.changes():
                # A tied head's copy has no place of its own. On CUDA, a place out of range would break the device.
                if name not in self._shapes or places.max(initial=0) >= self._shapes[name].numel():
                    continue
                if name in self._packed:
                    self._packed[name].add_to_bits(places, steps)
                if name in parameters:
                    add_to_bits(parameters[name], places, steps)
            update.check(read)
        self._whole = True

    def variant(self, dtype: torch.dtype, attention: str = "sdpa") -> "Policy":
        """The same weights, computed in another way. It takes no memory. Make it anew after they change."""
        variant = copy.copy(self)
        variant.dtype, variant._attention = dtype, attention
        return variant

    @property
    def experts(self) -> ExpertFacts | None:
        return self.mixture.facts if self.mixture else None

    def routing(self, given: Tensor | None = None) -> Routing | None:
        """For one `forward` of a mixture, to learn or to dictate its experts."""
        return Routing(self.mixture, given) if self.mixture else None

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, routing: Routing | None = None) -> Tensor:
        """The final hidden states, after the last norm, for [batch, tokens] inputs."""
        if not self._whole:
            raise PrimeError(_UNFINISHED)

        def own_kernel(queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
            return attend(queries, keys, values, kernel._replace(eager=self._attention == "eager"))

        final = final_states(self._model, tokens, positions, own_kernel, self.dtype, routing)
        if not final.isfinite().all():
            raise PrimeError("The model's output is not finite. Check the weights and the device.")
        return final

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, and the caller's to overwrite."""
        return finish_logits(self._model.config, self._model.lm_head(hidden)).float()

    def check_tokens(self, tokens: Sequence[int]) -> None:
        """On CUDA an id out of range would break the device for the rest of the process."""
        if not tokens or min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            raise PrimeError(f"A sequence is empty, or has a token outside the model's {self.vocabulary_size} ids.")

    def _place(self, model: Any) -> None:
        self._model, decoder = model, model.model
        self._shapes = {name: weight.shape for name, weight in stored_tensors(model).items()}
        self.vocabulary_size: int = model.config.vocab_size
        self.hidden_size: int = model.config.hidden_size
        places = dict(zip(decoder.layers, _spread(model, self.devices), strict=True)) | {decoder.norm: self.device}
        tied = HEAD not in self._shapes
        # A packed head is a second copy of tied embeddings, which pays only where it spares bf16 products.
        keep = model.lm_head if tied and self.dtype == torch.float32 else None
        self._packed = pack_linears(model, keep) if self.device_class == "cpu" else {}
        # Each layer follows its input's type, which is what lets variants share the weights.
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.forward = partial(multiply_widely, module)  # type: ignore[method-assign]
            elif not isinstance(module, nn.Embedding | StackedLinear):
                for vector in module.parameters(recurse=False):
                    vector.data = vector.data.to(torch.bfloat16)
        for part, device in places.items():
            part.to_empty(device=device)
            if len(self.devices) > 1:
                part.register_forward_pre_hook(partial(_move_inputs, device), with_kwargs=True)
        decoder.embed_tokens.to_empty(device=self.device)
        if tied and HEAD in self._packed:
            self._packed[EMBEDDINGS] = self._packed.pop(HEAD)
        elif tied:
            model.lm_head.weight = decoder.embed_tokens.weight
        else:
            model.lm_head.to_empty(device=self.device)


def _move_inputs(device: torch.device, _module: Any, inputs: Any, named: dict[str, Any]) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (inputs, named))


def _spread(model: Any, devices: Sequence[torch.device]) -> list[torch.device]:
    """Each layer's device, for about equal bytes on all. The first also holds the embeddings and the head."""
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in model.model.layers]
    total = sum(parameter.numel() for parameter in model.parameters())
    placed, chosen = total - sum(sizes), []
    for size in sizes:
        chosen.append(devices[(placed + size // 2) * len(devices) // total])
        placed += size
    return chosen
