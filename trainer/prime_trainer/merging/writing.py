"""A model folder that is written as its tensors are computed, and appears whole or not at all."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from prime_common.policy.loading.base_model import model_files
from prime_common.runtime.config import decode_text
from prime_common.runtime.files import own_folder, sync_folder, write_atomically
from prime_trainer.merging.parent import TYPES, Parent
from prime_trainer.tensor_places import TensorPlace

Blocks = Callable[[str], Iterable[Tensor]]  # a tensor's values in order, by its name


def write_like(template: Parent, blocks: Blocks, out: Path) -> None:
    """The template's config, tokenizer, types and sharding, with other values."""
    shards: dict[Path, dict[str, TensorPlace]] = defaultdict(dict)
    for name, place in template.places.items():
        shards[place.path][name] = place
    files: dict[str, str] = {}
    with _draft_of(out) as draft:
        for number, (_, places) in enumerate(sorted(shards.items()), 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
            _write_shard(draft / file, places, blocks)
            files |= dict.fromkeys(places, file)
        if len(shards) > 1:
            size = sum(place.size for place in template.places.values())
            index = {"metadata": {"total_size": size}, "weight_map": files}
            write_atomically(draft / "model.safetensors.index.json", json.dumps(index, indent=2).encode())
        for path in model_files(template.folder):
            if path.name.endswith("config.json"):  # people edit these, and transformers reads only plain UTF-8
                write_atomically(draft / path.name, decode_text(path.read_bytes()).encode())
            elif ".safetensors" not in path.name:
                write_atomically(draft / path.name, path.read_bytes())


@contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next merge clears away what a killed one left."""
    with own_folder(out.with_name(f".{out.name}.merging")) as scratch:
        try:
            shutil.rmtree(draft := scratch / "model", ignore_errors=True)
            draft.mkdir()
            yield draft
            draft.rename(out)  # which fails if anything has been put there meanwhile
            sync_folder(out.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _write_shard(path: Path, places: Mapping[str, TensorPlace], blocks: Blocks) -> None:
    """The safetensors library writes only from tensors that are all in memory."""
    names = sorted(places, key=lambda name: (-TYPES[places[name].dtype].itemsize, name))  # so that each is aligned
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        place = places[name]
        entries[name] = {"dtype": place.dtype, "shape": place.shape, "data_offsets": [end, end := end + place.size]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            for block in blocks(name):
                file.write(block.view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
