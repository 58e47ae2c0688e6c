"""For tests only: slow stand-ins for the compiled CPU kernels, which vLLM's wheel does not ship.

The scheduler, the paged cache's bookkeeping, the model with its routers, the sampler and the weight loader remain
vLLM's own.
"""

import hashlib

import torch
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker


def store(keys, values, key_pages, value_pages, slots, *_, **__):
    """Pages are [page, head, token, size]."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            page, offset = divmod(slot, key_pages.shape[2])
            key_pages[page, :, offset], value_pages[page, :, offset] = keys[token], values[token]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    """Causal attention, in fp32."""
    window, cap = options["sliding_window"], options["softcap"]
    page_tokens, sharing = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        first, last = query_start_loc[request : request + 2].tolist()
        positions = torch.arange(length)
        pages, offsets = block_table[request, positions // page_tokens].long(), positions % page_tokens
        keys = key_cache[pages, :, offsets].float().repeat_interleave(sharing, dim=1)
        values = value_cache[pages, :, offsets].float().repeat_interleave(sharing, dim=1)
        scores = torch.einsum("qhd,khd->hqk", query[first:last].float(), keys) * scale
        scores = (scores / cap).tanh() * cap if cap else scores
        back = positions[first - last :, None] - positions
        scores.masked_fill_((back < 0) | (back >= (window if window > 0 else length)), -torch.inf)
        output[first:last] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def mix(output, inputs, gates_and_ups, downs, _bias, _other_bias, weights, experts, *_):
    """Each product is rounded to bf16, as in the GPU's kernel."""
    gates, ups = torch.einsum("tkih,th->tki", gates_and_ups[experts].float(), inputs.float()).bfloat16().chunk(2, -1)
    inner = torch.nn.functional.silu(gates) * ups
    parts = torch.einsum("tkhi,tki->tkh", downs[experts].float(), inner.float()) * weights[..., None]
    output.copy_(parts.bfloat16().sum(dim=1))


def find_slots(query_starts, positions, block_table, slots, page_tokens):
    for request, (first, last) in enumerate(zip(query_starts[:-1].tolist(), query_starts[1:].tolist(), strict=True)):
        own = positions[first:last]
        slots[first:last] = block_table[request, own // page_tokens] * page_tokens + own % page_tokens


cpu_attn.ops.cpu_attn_reshape_and_cache = store
cpu_attn.ops.cpu_attention_with_kv_cache = attend
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.zeros(0)
cpu_moe.cpu_fused_moe = mix
cpu_moe.cpu_prepack_moe_weight = lambda weight, _isa: weight
torch.ops._C.compute_slot_mapping_kernel_impl = find_slots
torch.ops._C.init_cpu_memory_env = lambda _nodes: None


class Worker(CPUWorker):
    """vLLM imports this module to find the class, in every worker process."""

    def describe_weights(self):
        """This rank's digest of all its weights, and their addresses."""
        weights = [weight.detach() for weight in self.model_runner.get_model().parameters()]
        digest = hashlib.sha256(b"".join(weight.view(torch.uint8).numpy().tobytes() for weight in weights))
        return digest.hexdigest(), [weight.data_ptr() for weight in weights]

    def lose_routes(self):
        """Of the pages in the prefix cache."""
        if self._prime_routes:
            self._prime_routes._pages.clear()

    def damage_a_norm(self, rank):
        if self.rank == rank:
            self.model_runner.get_model().model.norm.weight.data[0] += 1
