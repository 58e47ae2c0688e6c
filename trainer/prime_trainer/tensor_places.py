"""Where tensors lie in safetensors files, to read or write them without holding a whole file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class TensorPlace(NamedTuple):
    path: Path
    offset: int
    size: int
    dtype: str
    shape: list[int]

    def write(self, data: bytes | memoryview) -> None:
        with self.path.open("r+b") as file:
            file.seek(self.offset)
            file.write(data)


def locate_tensors(files: Iterable[Path]) -> dict[str, TensorPlace]:
    places = {}
    for path in files:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
        for name, entry in header.items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                places[name] = TensorPlace(path, 8 + header_bytes + start, end - start, entry["dtype"], entry["shape"])
    return places
