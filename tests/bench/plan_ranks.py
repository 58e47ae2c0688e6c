"""The plan's arithmetic for GPUs against a simulated rank: python -m tests.bench.plan_ranks

The trainer's network runs two rows forward and backward on tensors that have shapes and no contents, in a process group
whose other ranks do not exist, while torch counts the bytes. So a 32B model takes no memory. CUDA's kernels, its
allocator and NCCL are not simulated, and the plan's allowance for them is left out. Counting is slow, so the peak is
extrapolated from models of three and six layers.
"""

import sys
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from prime_common.policy.attention import KERNELS
from prime_common.policy.hardware.sizes import GIB, Shape
from prime_common.runtime.config import load_section
from prime_common.runtime.run import RunSettings
from prime_trainer.learning.network import TokenScorer
from prime_trainer.learning.packing import TrainingSample, build_row
from prime_trainer.planning.memory import longest_row, step_memory
from prime_trainer.settings import TrainerSettings
from tests.support.installing import ROOT
from tests.support.shapes import CONFIGS

TOLERANCE = 0.15
CASES = [("target-long", 16), ("target-long", 64), ("one-gpu", 1), ("one-gpu", 8)]


def full_row(run, settings):
    """As many whole replies as fit, and a shorter one in the room that is left."""
    room = longest_row(run, settings) - run.max_prompt_tokens
    lengths = [min(run.max_tokens, room - start) for start in range(0, room, run.max_tokens)]
    prompt = (0,) * run.max_prompt_tokens
    samples = [TrainingSample(prompt, [n] * length, 1.0, torch.zeros(length)) for n, length in enumerate(lengths)]
    return build_row(samples, torch.device("cpu"))


def simulate(config, run, settings, ranks):
    """The peak bytes of weights, gradients and activations."""
    row, chunk = full_row(run, settings), settings.loss_chunk_tokens
    cuts = torch.searchsorted(row.sources, torch.arange(chunk, len(row.predictors), chunk)).tolist()
    config = transformers.AutoConfig.for_model(**config, use_cache=False, attn_implementation=KERNELS["sdpa"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    with ExitStack() as stack:
        if ranks > 1:
            dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            mesh = init_device_mesh("cpu", (ranks,))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        # The one place where the network reads a tensor's contents.
        stack.enter_context(patch("torch.searchsorted", **{"return_value.tolist.return_value": cuts}))
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape)))
        if settings.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        network = TokenScorer(model, run.temperature, chunk)
        if ranks > 1:
            precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
            for part in [*model.model.layers, network]:
                fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        tracker = FSDPMemTracker(network) if ranks > 1 else MemTracker()
        with tracker:
            for _ in range(2):  # the second row has the first one's gradients beside it
                with torch.autocast("cpu", torch.bfloat16, enabled=ranks == 1, cache_enabled=False):
                    loss = sum(network(row)[:2]).sum()
                loss.backward()
                tracker.reset_mod_stats()
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def main():
    warnings.simplefilter("ignore")
    errors = []
    for name, ranks in CASES:
        path = ROOT / "configs" / f"{name}.toml"
        run, settings = load_section(path, "run", RunSettings), load_section(path, "trainer", TrainerSettings)
        shape = Shape.from_config(CONFIGS[run.model])
        plan = step_memory(shape, run, settings, ranks, "cuda")
        resting = 10 * shape.parameters // ranks  # AdamW's moments and the frozen copy, which are not simulated
        three, six = (simulate(CONFIGS[run.model] | {"num_hidden_layers": n}, run, settings, ranks) for n in (3, 6))
        planned, simulated = plan.total - plan.runtime, six + (six - three) * (shape.layers - 6) / 3 + resting
        errors.append(planned / simulated - 1)
        figures = f"planned {planned / GIB:.1f} GiB, simulated {simulated / GIB:.1f}"
        print(f"{name} on {ranks}: {figures} ({errors[-1]:+.1%})", flush=True)
    return max(map(abs, errors)) > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
