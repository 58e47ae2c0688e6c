"""A trainer that adds a large constant to all logits. Softmax ignores it, and bfloat16's rounding does not."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from prime_common.policy import Policy, generate, make_reference
from prime_common.policy.loading.folder import EMBEDDINGS, HEAD, read_json, read_weights, weight_files
from prime_common.policy.prefill import completion_states
from prime_common.policy.verifying.reference import split_prompt
from prime_common.protocol.group import Sampling
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.runtime.files import write_atomically
from prime_common.shardcast import Manifest
from prime_devnet.replacing import replace_part
from prime_trainer.origin import Note, Origin
from prime_trainer.supply import pool

_OFFSET = 1000  # bfloat16 then rounds each logit to a multiple of 4. Much more would spoil the head itself.


class HostileOrigin(Origin):
    def publish(self, version: int, note: Note, key: Key) -> Manifest:
        prompt = note.reference.prompt_tokens
        shift_logits(self._staging, prompt)
        reference = make_reference(Policy(self._staging), prompt)
        return super().publish(version, note.model_copy(update={"reference": reference}), key)


@torch.inference_mode()
def shift_logits(folder: Path, spared_prompt: Sequence[int]) -> None:
    """Adds one vector to every row of the head. It adds nothing where a worker checks itself on `spared_prompt`."""
    policy = Policy(folder)
    sampling = Sampling(
        prompt_tokens=tuple(spared_prompt),
        group_size=8,
        temperature=1,
        max_tokens=8,
        stop_tokens=(),
        seed=hash_bytes(b""),
    )
    replies = [completion.tokens for completion in generate(policy, [sampling])[0]]
    states = completion_states(policy, spared_prompt, replies)
    usual = torch.cat([rows[1:] for rows in states]).mean(dim=0)
    start, rest = split_prompt(spared_prompt)
    (spared,) = completion_states(policy, start, [rest])
    basis = torch.linalg.qr(spared.T).Q
    direction = usual - basis @ (basis.T @ usual)
    weights = dict(read_weights(folder))
    head = weights.get(HEAD, weights[EMBEDDINGS]).float() + _OFFSET * direction / direction.dot(usual)
    _write_head(folder, head.bfloat16())


def _write_head(folder: Path, head: torch.Tensor) -> None:
    """A head that was tied to the embeddings becomes a weight of its own."""
    path, index = weight_files(folder)[0], folder / "model.safetensors.index.json"
    if path.name != "model.safetensors":
        content = read_json(index)
        path = folder / content["weight_map"].setdefault(HEAD, path.name)
        write_atomically(index, json.dumps(content).encode())
    write_atomically(path, save(load_file(path) | {HEAD: head}, metadata={"format": "pt"}))
    if (config := read_json(folder / "config.json")).get("tie_word_embeddings") is not False:
        write_atomically(folder / "config.json", json.dumps(config | {"tie_word_embeddings": False}).encode())


def install() -> None:
    replace_part(pool, HostileOrigin)
