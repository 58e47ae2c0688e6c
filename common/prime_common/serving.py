"""A worker's memory under a run's rules, which model code cannot import."""

from prime_common.policy.hardware.sizes import KEPT_CPU_BYTES, KEPT_GPU_SHARE, Shape, worker_bytes
from prime_common.protocol.rules import Rules


def serving_bytes(shape: Shape, rules: Rules, device_class: str, devices: int = 1) -> int:
    """What a worker needs for a group of a run. The rows of a turn are copied, to be kept for the next."""
    rows, context_tokens = rules.group_size, rules.max_context_tokens
    running = worker_bytes(shape, context_tokens, rules.max_tokens, rows, device_class, devices)
    if rules.episode_limits.turns == 1:
        return running
    most = KEPT_CPU_BYTES if device_class == "cpu" else int(running * KEPT_GPU_SHARE / (1 - KEPT_GPU_SHARE))
    return running + min(rows * (context_tokens + rules.max_tokens) * shape.cache_bytes_per_token(device_class), most)
