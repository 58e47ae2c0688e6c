"""Which rewards an accepting verdict may carry. Anything else could overflow a batch, or swamp its gradient."""

from prime_common.protocol.rules import Rules
from prime_common.protocol.verdict import Verdict

# Above any weighted sum of reward functions that the settings allow, and within fp32.
_LARGEST_OWN_REWARD = 1e38


def find_reward_fault(verdict: Verdict, rules: Rules, target_tokens: int | None, grades: bool = True) -> str | None:
    """`grades` is false for every turn of a group of episodes but the one that ended it."""
    parts, size = (verdict.reward_parts or {}).values(), rules.group_size if grades else 0
    if any(len(values) != size for values in (verdict.task_rewards, verdict.rewards, *parts)):
        return "its rewards do not fit the group"
    if (verdict.reward_parts is not None or verdict.reward_error is not None) and not (rules.grading and grades):
        return "this run has no reward of its own" if grades else "this turn has no reward"
    if verdict.environment_error is not None and not (rules.episodes and grades):
        return "no environment was run for it"
    if verdict.grading_error is not None and (any(verdict.task_rewards) or parts):
        return "it has rewards, although the reward failed"
    # Episodes without tools are those of a verifiers environment.
    unbounded = rules.grading and (rules.grading.rewards or (rules.episodes and not rules.grading.tools))
    low, high = (-_LARGEST_OWN_REWARD, _LARGEST_OWN_REWARD) if unbounded else (0, 1)
    if not all(low <= (value or 0) <= high for values in (verdict.task_rewards, *parts) for value in values):
        return "a reward is out of range"
    penalty = rules.length_penalty * max(target_tokens or 0, rules.episode_limits.tokens)
    if not all(task - penalty <= own <= task for task, own in zip(verdict.task_rewards, verdict.rewards, strict=True)):
        return "a length penalty is out of range"
    return None
