"""Runs in vLLM's own environment: `prime-worker` with the vLLM engine on a CPU, which the product itself refuses."""

import os
import site

# After vLLM's own packages, so that it supplies only what they lack: the chain and peer libraries.
site.addsitedir(os.environ["PRIME_TEST_SITE_PACKAGES"])


def make_engine(*_, max_sequence_tokens, **__):
    from prime_common.engines.vllm_engine import VllmEngine
    from tests.vllm.drive import CPU_OPTIONS

    roomy = {"max_num_seqs": 64, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 96}
    return VllmEngine(["cpu"], max_sequence_tokens, CPU_OPTIONS | roomy)


if __name__ == "__main__":
    from prime_node.cli import run_with

    run_with(engine_factory=make_engine)
