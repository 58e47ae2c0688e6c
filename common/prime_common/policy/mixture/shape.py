"""What a config.json says about a model's experts. This imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prime_common.errors import PrimeError
from prime_common.policy.families import FAMILIES
from prime_common.protocol.experts import MAX_EXPERTS, ExpertFacts


@dataclass(frozen=True)
class Mixture:
    sparse_layers: tuple[int, ...]
    count: int  # in each of those layers
    chosen: int  # for each token
    width: int  # an expert's inner size
    shared_width: int  # that of the expert which every token also passes through, or 0
    groups: int  # A token's experts all come from its best `chosen_groups` of these.
    chosen_groups: int
    normalised: bool  # whether the chosen experts' weights are made to sum to 1
    scale: float  # multiplies those weights

    @property
    def layers(self) -> int:
        return len(self.sparse_layers)

    @property
    def facts(self) -> ExpertFacts:
        return ExpertFacts(layers=self.layers, count=self.count, chosen=self.chosen)

    @property
    def position_bytes(self) -> int:
        """The size of one token's routes."""
        return self.layers * self.chosen


def read_mixture(config: Mapping[str, Any]) -> Mixture | None:
    """None for a dense model."""
    if (layout := FAMILIES[config["model_type"]].experts) is None:
        return None
    options = {name: usual if config.get(name) is None else config[name] for name, usual in layout.options.items()}

    def number(*names: str, least: int = 1, default: int | None = None) -> int:
        source = config if default is None else options
        value = next((source[name] for name in names if name in source), default)
        if not isinstance(value, int) or value < least:
            raise PrimeError(f"The model's config.json must give {names[0]} as a whole number of at least {least}.")
        return value

    layers = range(number("first_k_dense_replace", least=0, default=0), number("num_hidden_layers"))
    step, dense = number("decoder_sparse_step", default=1), options.get("mlp_only_layers", [])
    scale, width = options.get("routed_scaling_factor", 1), number(layout.width_key)
    if not isinstance(dense, list) or not isinstance(scale, int | float):
        raise PrimeError(
            "In the model's config.json, mlp_only_layers must be a list and routed_scaling_factor a number."
        )
    mixture = Mixture(
        sparse_layers=tuple(layer for layer in layers if (layer + 1) % step == 0 and layer not in dense),
        count=number("num_local_experts", "num_experts", "n_routed_experts"),
        chosen=number("num_experts_per_tok"),
        width=width,
        shared_width=width * number("n_shared_experts", default=0, least=0),
        groups=number("n_group", default=1),
        chosen_groups=number("topk_group", default=1),
        normalised=bool(options.get("norm_topk_prob", True)),
        scale=scale,
    )
    _check(mixture)
    return mixture if mixture.sparse_layers else None


def _check(mixture: Mixture) -> None:
    if mixture.count > MAX_EXPERTS:
        raise PrimeError(f"The model has {mixture.count} experts a layer. Use one with at most {MAX_EXPERTS}.")
    size, rest = divmod(mixture.count, mixture.groups)
    uneven = mixture.groups > 1 and (rest or size < 2)
    if uneven or mixture.chosen_groups > mixture.groups or mixture.chosen > size * mixture.chosen_groups:
        raise PrimeError(
            f"The model's config.json cannot choose {mixture.chosen} of {mixture.count} experts from "
            f"{mixture.chosen_groups} of {mixture.groups} groups. Fetch the model again."
        )
