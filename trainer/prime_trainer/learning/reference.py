"""The workers' reference, computed by all ranks together, so that none holds the whole model."""

from pathlib import Path

import torch

from prime_common.errors import PrimeError
from prime_common.policy.verifying.reference import encode_reference, split_prompt
from prime_common.protocol.group import Reference
from prime_trainer.learning.network import TokenScorer, load_network, whole
from prime_trainer.learning.packing import TrainingSample, build_row
from prime_trainer.learning.ranks import Ranks


@torch.no_grad()
def network_reference(network: TokenScorer, prompt: tuple[int, ...], device: torch.device) -> Reference | None:
    """None if the output is not finite."""
    start, rest = split_prompt(prompt)
    states = network(build_row([TrainingSample(start, rest, 0.0, torch.zeros(len(rest)))], device))[2].float()
    logits = network.logits(whole(network.model.lm_head.weight).float(), states)
    return encode_reference(prompt, states, logits, network.mixture is not None) if logits.isfinite().all() else None


def folder_reference(folder: Path, prompt: tuple[int, ...], ranks: Ranks) -> Reference:
    dtype = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
    network = load_network(folder, ranks, 1, len(prompt), lambda weight, _: weight.to(dtype, copy=True))
    if (reference := network_reference(network, prompt, ranks.device)) is None:
        raise PrimeError(f"The output of the model in {folder} is not finite. Check its weights and the devices.")
    return reference
