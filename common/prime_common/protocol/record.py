"""Whether the record of a group of episodes is one that its last turn can be graded on."""

from collections.abc import Sequence

from prime_common.protocol.episode import Episode, EpisodeGroup
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.rules import Rules


def find_record_fault(
    group: EpisodeGroup, number: int, sampling: Sampling, completions: Sequence[Completion], rules: Rules
) -> str | None:
    """`sampling` and `completions` are those that a node signed as turn `number`, from 0."""
    if (group.seed, group.prompt_tokens) != (sampling.episode, sampling.prompt_tokens):
        return "is of another group"
    if len(group.episodes) != rules.group_size or group.running:
        return "is not of a whole group that has ended"
    if not all(_is_within(episode, rules) for episode in group.episodes):
        return "is outside the run's limits"
    last = [
        (
            group.prompt_tokens + Episode(turns=episode.turns[:number]).tokens,
            [turn.sampled for turn in episode.turns[number:]],
        )
        for episode in group.episodes
        if len(episode.turns) > number
    ]
    if last != [(sampling.context(row), [completion.tokens]) for row, completion in enumerate(completions)]:
        return "does not end with this turn"
    return None


def _is_within(episode: Episode, rules: Rules) -> bool:
    limits, tokens = rules.episode_limits, episode.tokens
    return (
        1 <= len(episode.turns) <= limits.turns
        and all(1 <= len(turn.sampled) <= limits.turn_tokens for turn in episode.turns)
        and len(tokens) <= limits.tokens
        and max(tokens) < rules.model.vocabulary_size
    )
