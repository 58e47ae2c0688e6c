"""Which engine runs on this machine."""

from collections.abc import Collection, Sequence
from importlib import metadata

from prime_common.engines.engine import Engine, Precision
from prime_common.errors import PrimeError

ENGINES = ("torch", "vllm")
# The hooks reach into vLLM's model runner. Under another release they could make proofs that cost the worker its stake.
VLLM_VERSION = "0.35.0"


def choose_engine(
    name: str,
    gpus: Sequence[int] | None = None,
    *,
    permitted: Collection[str] = ENGINES,
    max_sequence_tokens: int | None = None,
    precision: Precision | None = None,
) -> Engine:
    """`auto` takes vLLM if it can run here and the pool permits it. No model is loaded yet.

    `max_sequence_tokens` is the longest prompt plus the longest completion, which vLLM must have room for.
    `precision` is what the engine computes in. By default that is bfloat16 on a GPU and float32 on a CPU.
    """
    if name not in ("auto", *ENGINES):
        raise PrimeError(f"There is no engine {name!r}. Use --engine auto, vllm or torch.")
    from prime_common.policy import choose_devices

    devices = choose_devices(gpus)
    obstacle = _vllm_obstacle(devices, precision)
    if name == "auto":
        name = "vllm" if "vllm" in permitted and (obstacle is None or "torch" not in permitted) else "torch"
    if name not in permitted:
        raise PrimeError(f"The pool permits only the engines {list(permitted)}. Change --engine, or the pool.")
    if name == "torch":
        from prime_common.engines.torch_engine import TorchEngine

        return TorchEngine(devices, precision)
    if obstacle:
        raise PrimeError(f"{obstacle}{' Or use --engine torch.' if 'torch' in permitted else ''}")
    from prime_common.engines.vllm_engine import VllmEngine

    return VllmEngine(devices, max_sequence_tokens)


def _vllm_obstacle(devices: Sequence[str], precision: Precision | None) -> str | None:
    if precision == "float32":
        return "vLLM computes only in bfloat16. Remove the `precision` setting (PRIME_WORKER_PRECISION)."
    if devices[0] == "cpu":
        return "vLLM needs an NVIDIA GPU, and PyTorch sees none. Check the driver, and that PyTorch is a CUDA build."
    fix = 'In the project\'s folder, run: pip install ".[vllm]".'
    try:
        installed = metadata.version("vllm").split("+")[0]
    except metadata.PackageNotFoundError:
        return f"vLLM is not installed. {fix}"
    return None if installed == VLLM_VERSION else f"vLLM {installed} is installed, not {VLLM_VERSION}. {fix}"
