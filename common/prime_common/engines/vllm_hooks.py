"""What runs inside vLLM's workers: the seeded noise, and the capture of hidden states and routes.

All rely on the internals of the pinned release's model runner. For a dense model, none waits for the device until a row
ends.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prime_common.engines.vllm_routes import RouteRecorder, Stretch
from prime_common.policy.generation.recorder import ProofRecorder, RecordingError, to_device
from prime_common.policy.mixture.shape import Mixture
from prime_common.policy.noise import add_noise, row_keys
from prime_common.toploc.proofs import Top

# The key in a request's `extra_args` of [completion number, noise key, prompt length, temperature].
REQUEST = "prime"
_NO_COMPLETION = _NO_EXPERT = -1


class Noise:
    """A logits processor. vLLM then decodes greedily. Its arrays are indexed by vLLM's request slot."""

    def __init__(self, _config: Any, requests: Any) -> None:
        self._device = requests.device
        self.completions = np.full(requests.max_num_reqs, _NO_COMPLETION, np.int64)
        self.prompt_lengths = np.zeros(requests.max_num_reqs, np.int64)
        self._keys = np.zeros(requests.max_num_reqs, np.int64)
        self._temperatures = np.ones(requests.max_num_reqs, np.float32)
        self.apply_staged_writes()

    def add_request(self, slot: int, parameters: Any) -> bool:
        """Called again after a preemption. vLLM's own warm-up requests carry nothing of ours."""
        values = (parameters.extra_args or {}).get(REQUEST, (_NO_COMPLETION, 0, 0, 1))
        self.completions[slot], self._keys[slot], self.prompt_lengths[slot], self._temperatures[slot] = values
        return bool(self.completions[slot] != _NO_COMPLETION)

    def apply_staged_writes(self) -> None:
        arrays = self._keys, self.prompt_lengths, self._temperatures
        self._on_device = [to_device(array, self._device) for array in arrays]

    def apply(self, logits: Tensor, step: Any) -> Tensor:
        keys, prompt_lengths, temperatures = (array[step.expanded_idx_mapping] for array in self._on_device)
        return add_noise(logits.div_(temperatures[:, None]), row_keys(keys, step.pos + 1 - prompt_lengths))


class _Routes(RouteRecorder):
    """Reads the buffer that vLLM's routers write to. They were bound to it before any CUDA graph was captured."""

    def __init__(self, runner: Any, mixture: Mixture) -> None:
        self._tables = runner.block_tables
        super().__init__(mixture.count, self._tables.block_sizes[0])
        self._buffer = runner.aux_output_connector._capturer.device_buffer  # [tokens, all layers, chosen]
        self._layers = torch.tensor(mixture.sparse_layers, device=self._buffer.device)
        with torch.inference_mode():
            self._buffer.fill_(_NO_EXPERT)

    def read_step(self, batch: Any, completions: list[int]) -> None:
        edges = batch.query_start_loc_np[: batch.num_reqs + 1].tolist()
        written = self._buffer[: edges[-1]]
        routes = written[:, self._layers].sort().values.to(torch.int16).cpu().numpy()
        written.fill_(_NO_EXPERT)  # so that a layer that writes nothing is seen
        starts, pages = batch.num_computed_tokens_np.tolist(), self._tables.input_block_tables[0]
        stretches = [
            Stretch(completion, starts[i], slice(edges[i], edges[i + 1]), pages[i].tolist)
            for i, completion in enumerate(completions)
        ]
        self.record(stretches, routes, self._tables.slot_mappings[0, : edges[-1]].cpu().numpy())


class Capture:
    """Mixed into vLLM's worker class, and called through `collective_rpc`. Only the first rank records."""

    model_runner: Any
    rank: int

    def prime_install(self, mixture: Mixture | None) -> None:
        runner, self._prime_recorder = self.model_runner, ProofRecorder()
        self._prime_routes = _Routes(runner, mixture) if mixture and self.rank == 0 else None
        (noise,) = (processor for processor in runner.sampler.logits_processors if isinstance(processor, Noise))
        sample = runner.sample

        def recording_sample(hidden: Tensor, batch: Any, *rest: Any, **named: Any) -> Any:
            if self.rank == 0:
                # Without speculative decoding, the "upper bound" is the exact length.
                slots, lengths = batch.idx_mapping_np, batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
                completions, positions = noise.completions[slots], lengths - noise.prompt_lengths[slots]
                # A prefill in chunks, of a prompt or after a preemption, samples nothing until its last chunk.
                sampling = np.flatnonzero((lengths >= batch.prefill_len_np) & (completions != _NO_COMPLETION))
                states = hidden[batch.logits_indices[to_device(sampling, hidden.device)]]
                self._prime_recorder.record(completions[sampling], positions[sampling], states)
            sampled = sample(hidden, batch, *rest, **named)
            # This waits for the device, so it comes after the step's last work was sent there.
            if self._prime_routes:
                self._prime_routes.read_step(batch, completions.tolist())
            return sampled

        runner.sample = recording_sample

    def prime_finish(self, lengths: dict[int, int]) -> list[tuple[list[Top], bytes]] | str:
        """These completions' top values and routes, or why not. An exception would take down a worker process."""
        proofs, routes = self._prime_recorder, self._prime_routes
        try:
            return [(proofs.tops(each, lengths[each]), routes.routes(each) if routes else b"") for each in lengths]
        except RecordingError as error:
            return str(error)
        finally:
            self.prime_forget([*lengths])

    def prime_strays(self) -> list[int]:
        return sorted(self._prime_routes.strays) if self._prime_routes else []

    def prime_forget(self, completions: list[int]) -> None:
        self._prime_recorder.forget(completions)
        if self._prime_routes:
            self._prime_routes.forget(completions)
