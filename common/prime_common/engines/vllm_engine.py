"""The GPU engine: vLLM's scheduler, cache and kernels, with our noise and proofs."""

import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

# vLLM reads these as it is imported. It reports to nobody, keeps its sockets on loopback and stays off stdout.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_STREAM="ext://sys.stderr")
# Its scheduler stays in this process, so that a killed worker leaves nothing behind that holds the GPU.
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn")
# Weights are written straight into the tensors that run. Its load plan, which a patch follows, needs that.
os.environ.setdefault("VLLM_RELOAD_MODE", "direct")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from prime_common.engines.engine import Engine
from prime_common.engines.vllm_hooks import REQUEST, Capture, Noise
from prime_common.engines.vllm_models import check_vllm_model
from prime_common.engines.vllm_patching import Patching, in_batches, join_pieces
from prime_common.errors import Cancelled, PrimeError
from prime_common.policy.errors import OutOfMemory
from prime_common.policy.families import FAMILIES
from prime_common.policy.generation.roster import StreamRoster, StreamRow
from prime_common.policy.generation.stream import Ended, refuse_if_busy
from prime_common.policy.hardware.sizes import RUNTIME_BYTES, Shape, engine_headroom_bytes
from prime_common.policy.loading.folder import EMBEDDINGS, HEAD, is_derived, read_config, read_weights
from prime_common.policy.loading.patching import WeightUpdate, Words
from prime_common.policy.mixture.shape import Mixture, read_mixture
from prime_common.protocol.group import Sampling
from prime_common.runtime.files import stamp_files

_MEMORY_SIGNS = ("memoryerror", "out of memory", "allocate memory", "free memory", "available memory", "cache memory")
_MOST_ROWS = 1024
_BYTES_PER_FAILURE = 2**30
_LEAST_MEMORY_SHARE = 0.1
_CPU_MEMORY_SHARE = 0.5  # only tests run it there


class NoiseProcessor(Noise, LogitsProcessor):  # type: ignore[misc]
    """vLLM takes only subclasses of its own interface."""


class Extension(Capture, Patching):
    """vLLM mixes only one class into its workers."""


class VllmEngine(Engine):
    """Several devices run one model in tensor parallel. `options` replace arguments of vLLM's `EngineArgs`.

    vLLM preempts rows itself when its cache is full. `batch_rows` is read when it starts.
    """

    name = "vllm"
    batch_rows = 256

    def __init__(
        self, devices: Sequence[str], max_sequence_tokens: int | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        self._devices = [torch.device(device) for device in devices]
        self.device_class = self._devices[0].type
        self._max_sequence_tokens = max_sequence_tokens
        self._options = dict(options or {})
        self._engine: Any = None
        self.can_patch = True
        # Gives a folder of the weights in use, to start again from. None while they are of no known version.
        self._source: Callable[[], AbstractContextManager[Path]] | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the stored weights that have a place in the model
        self._outline: object = None  # the config and the weights' shapes
        self._mixture: Mixture | None = None
        self._roster, self._places = StreamRoster(), count()  # the places are in vLLM's queue
        self._failures = 0  # allocations that failed. After each, vLLM starts again with a smaller cache.
        self._recovering = False  # no row has ended since the last of them

    @property
    def rows(self) -> int:
        return len(self._roster.unfinished)

    @property
    def waiting_rows(self) -> int:
        if self._engine is None:
            return self.rows
        running: int = self._scheduler.get_request_counts()[0]
        return self.rows - running

    @property
    def memory_failures(self) -> int:
        return self._failures

    @property
    def _scheduler(self) -> Any:
        return self._engine.engine_core.engine_core.scheduler

    def load(self, folder: Path) -> None:
        refuse_if_busy(self)
        folder = Path(folder).resolve()  # vLLM would look up any other name on a hub
        config = read_config(folder)
        check_vllm_model(config, "Use --engine torch.", self._max_sequence_tokens)
        outline = config, {name: weight.shape for name, weight in read_weights(folder)}
        self._source = None
        with self._stopping_on_failure(f"loading {folder}"):
            # A reload only warns about a missing weight, where a start refuses it.
            if self._engine is not None and outline == self._outline:
                self._engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
                self._forget_prefixes()
            else:
                self._start(folder)
        self._outline, self._source = outline, partial(_unchanged, folder, stamp_files(folder.iterdir()))

    def patch(self, update: WeightUpdate) -> None:
        """Unless the update's own check passes, the engine refuses to run until it has loaded a folder."""
        refuse_if_busy(self)
        self._resume()
        self._source = None
        # A tied head's copy has no place of its own.
        for changes in in_batches(change for change in update.changes() if change[0] in self._shapes):
            with self._stopping_on_failure("patching the weights"):
                self._engine.collective_rpc("prime_add", args=(changes,))
        update.check(self._read_weight)
        with self._stopping_on_failure("patching the weights"):
            self._forget_prefixes()
        self._source = update.folder

    def add(self, sampling: Sampling) -> int:
        self._resume()
        self._check(sampling)
        rows = self._roster.add(sampling)
        try:
            with self._stopping_on_failure("taking a group"):
                self._request(rows)
        except PrimeError:
            self._roster.drop(rows[0].ticket)
            raise
        return rows[0].ticket

    def drop(self, ticket: int) -> None:
        if (numbers := self._roster.drop(ticket)) and self._engine is not None:
            with self._stopping_on_failure("dropping a group"):
                self._abort(numbers)

    def release(self, episode: str) -> None:
        """An ended row's pages are already free. vLLM finds them by their tokens until it needs them for others."""

    def step(self, cancel: threading.Event | None = None) -> Ended:
        if cancel is not None and cancel.is_set():
            raise Cancelled("Generation was cancelled.")
        self._resume()
        try:
            with self._stopping_on_failure(f"generating {self.rows} completions"):
                rows = self._advance() if self.rows else []
        except OutOfMemory:
            if self._recovering:
                raise
            self._failures, self._recovering = self._failures + 1, True
            return {}
        self._recovering &= not rows
        return self._roster.finish(rows)

    def close(self) -> None:
        self._source, self._roster = None, StreamRoster()
        self._stop()

    def _start(self, folder: Path) -> None:
        self._stop()
        config = read_config(folder)
        self._mixture = read_mixture(config)
        self._engine = LLMEngine.from_engine_args(EngineArgs(**self._arguments(folder, config)))
        self._engine.collective_rpc("prime_install", args=(self._mixture,))
        self._scheduler.aux_output_connector = None  # vLLM's own report of routes, which ours replaces
        self._shapes = {
            name: tuple(weight.shape)
            for name, weight in read_weights(folder)
            if not is_derived(name) and not (name == HEAD and config.get("tie_word_embeddings"))
        }
        reasons = self._engine.collective_rpc("prime_plan", args=(self._shapes,)) if self.can_patch else ()
        if reason := next(filter(None, reasons), None):
            warnings.warn(f"vLLM cannot be patched, so each version is written whole: {reason:.300}", stacklevel=1)
            self.can_patch = False
            self._engine.collective_rpc("reload_weights")

    def _read_weight(self, name: str) -> list[Words]:
        name = EMBEDDINGS if name == HEAD and HEAD not in self._shapes else name
        if name not in self._shapes:
            return []
        with self._stopping_on_failure("reading the weights back"):
            ranks = self._engine.collective_rpc("prime_read", args=(name,))
        return [join_pieces(self._shapes[name], [piece for pieces in ranks for piece in pieces])]

    def _forget_prefixes(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("its prefix cache still holds the old weights' keys")

    def _resume(self) -> None:
        """After a failure, finished rows are kept, and the others start again from their prompts."""
        if self._source is None:
            raise PrimeError("The engine has no model. Load one first.")
        if self._engine is None:
            try:
                with self._source() as folder, self._stopping_on_failure(f"loading {folder}"):
                    self._start(folder)
                    self._request(self._roster.unfinished.values())
            except BaseException:
                self._stop()
                raise

    def _memory_share(self, config: Mapping[str, Any]) -> float:
        """vLLM takes only a share. What it must leave is in bytes: CUDA's own, the noise, the proofs and a reload."""
        if self.device_class != "cuda":
            return _CPU_MEMORY_SHARE
        total = min(torch.cuda.get_device_properties(device).total_memory for device in self._devices)
        headroom = RUNTIME_BYTES["cuda"] + engine_headroom_bytes(
            Shape.from_config(config), min(self.batch_rows, _MOST_ROWS)
        )
        return float(max(1 - (headroom + self._failures * _BYTES_PER_FAILURE) / total, _LEAST_MEMORY_SHARE))

    def _arguments(self, folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {
            "model": str(folder),
            "hf_overrides": {"architectures": [FAMILIES[config["model_type"]].architecture]},
            "model_impl": "vllm",
            "config_format": "hf",
            "load_format": "safetensors",
            "trust_remote_code": False,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # a model's own sampling defaults must not apply
            "dtype": "bfloat16",
            "max_model_len": self._max_sequence_tokens,
            "max_num_seqs": min(self.batch_rows, _MOST_ROWS),
            "gpu_memory_utilization": self._memory_share(config),
            "device_ids": [device.index for device in self._devices if device.type == "cuda"] or None,
            "tensor_parallel_size": len(self._devices),
            "enable_prefix_caching": True,
            "async_scheduling": False,  # a step still in flight would outlive its rows, and block a reload
            "logits_processors": [f"{__name__}:{NoiseProcessor.__name__}"],
            "worker_extension_cls": f"{__name__}.{Extension.__name__}",
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
        }
        if self._mixture:
            arguments |= {
                "aux_output_config": {"enable_return_routed_experts": True, "max_bytes": 1},
                "scheduling_policy": "priority",  # a row that starts again keeps its place
                # The other GPU kernels rearrange the experts' weights at each update, or choose the experts inside.
                "moe_backend": "triton" if self.device_class == "cuda" else "auto",
            }
        return arguments | self._options

    def _check(self, sampling: Sampling) -> None:
        """vLLM would cut an overlong completion short, which a validator refuses."""
        model, contexts = self._engine.model_config, sampling.contexts()
        if max(map(len, contexts)) + sampling.max_tokens > model.max_model_len:
            raise PrimeError(f"A prompt and its completion exceed the engine's {model.max_model_len} tokens.")
        if max(map(max, contexts)) >= model.get_vocab_size():
            raise PrimeError(f"A prompt has a token outside the model's {model.get_vocab_size()} ids.")

    def _request(self, rows: Iterable[StreamRow], place: int | None = None, use_cache: bool = True) -> None:
        for row in rows:
            sampling = row.sampling
            parameters = SamplingParams(
                temperature=0,
                max_tokens=sampling.max_tokens,
                stop_token_ids=list(sampling.stop_tokens),
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
                skip_reading_prefix_cache=not use_cache,
                extra_args={REQUEST: [row.number, row.key, len(row.context), sampling.temperature]},
            )
            priority = (next(self._places) if place is None else place) if self._mixture else 0
            self._engine.add_request(str(row.number), tokens_input(list(row.context)), parameters, priority=priority)

    def _abort(self, numbers: list[int]) -> None:
        self._engine.abort_request([str(number) for number in numbers])
        self._engine.collective_rpc("prime_forget", args=(numbers,))

    def _start_again(self) -> set[int]:
        """Gives the rows of a mixture of which no routes would be true, and which so start again from their prompts.

        vLLM cannot be given routes. It would compute a preempted row's tokens with others than it sampled them with.
        """
        requests = self._scheduler.requests.values()
        places = {
            each.sampling_params.extra_args[REQUEST][0]: each.priority for each in requests if each.num_preemptions
        }
        strays = self._engine.collective_rpc("prime_strays")[0]
        if numbers := [*places, *strays]:
            self._abort(numbers)
        # A stray goes last, so that rows run in the order of their places. Out of that order, vLLM can preempt a row
        # whose pages it has already listed as computed.
        for number in numbers:
            self._request([self._roster.unfinished[number]], places.get(number), use_cache=number in places)
        return set(numbers)

    def _advance(self) -> list[StreamRow]:
        """One step of vLLM's. Gives the rows that ended in it."""
        rows = []
        outputs = self._engine.step()
        again = self._start_again() if self._mixture else set()
        for output in (each for each in outputs if int(each.request_id) not in again):
            (result,) = output.outputs
            if result.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"a completion ended with {result.finish_reason!r}")
            rows.append(self._roster.unfinished[int(output.request_id)])
            rows[-1].tokens = list(result.token_ids)
        if rows:
            kept = self._engine.collective_rpc("prime_finish", args=({row.number: len(row.tokens) for row in rows},))[0]
            if isinstance(kept, str):
                raise RuntimeError(kept)
            width = self._mixture.position_bytes if self._mixture else 0
            for row, (tops, routes) in zip(rows, kept, strict=True):
                if len(routes) != (row.length - 1) * width:
                    raise RuntimeError("the routes do not line up with the tokens")
                row.tops, row.routes = tops, bytearray(routes)
        return rows

    @contextmanager
    def _stopping_on_failure(self, activity: str) -> Iterator[None]:
        """After a failure vLLM's state is unknown, so the next call starts it afresh."""
        try:
            yield
        except Exception as error:  # vLLM raises many kinds, and a worker process's errors arrive as text
            cause = f"{type(error).__name__}: {error}"
            error.__traceback__ = None  # its frames hold the model
            self._stop()
            if any(sign in cause.lower() for sign in _MEMORY_SIGNS):
                fix = "Free the GPUs, or add more with --gpus."
                raise OutOfMemory(f"vLLM ran out of memory while {activity}: {cause!r:.400}. {fix}") from None
            raise PrimeError(f"vLLM failed while {activity}: {cause!r:.400}. Try --engine torch.") from None

    def _stop(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.engine_core.shutdown()
        del engine
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def _unchanged(folder: Path, stamp: object) -> Iterator[Path]:
    """A cache may have evicted the folder, or a disk damaged it, since its weights were checked."""

    def check() -> None:
        with suppress(OSError):
            if stamp_files(folder.iterdir()) == stamp:
                return
        raise PrimeError(f"vLLM must start again, and {folder} has changed or gone. Load a model anew.")

    check()
    yield folder
    check()
