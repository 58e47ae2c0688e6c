"""The option that several commands share."""

from typing import Annotated

import typer

from prime_common.errors import PrimeError

Gpus = Annotated[
    str | None,
    typer.Option(
        envvar="PRIME_GPUS", metavar="0,1", help="Split the model over these GPUs. Default: GPU 0, or the CPU."
    ),
]


def gpu_numbers(gpus: str | None) -> list[int] | None:
    numbers = [part.strip() for part in (gpus or "").split(",") if part.strip()]
    if not all(number.isdecimal() and len(number) < 5 for number in numbers):
        raise PrimeError("--gpus takes GPU numbers with commas between them, as in --gpus 0,1.")
    return [int(number) for number in numbers] or None
