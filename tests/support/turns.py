"""Groups of episodes against an environment that answers with random tokens."""

import random

from prime_common.policy.generation.stream import generate_all


def on(stream):
    return lambda sampling: generate_all(stream, [sampling])[0]


def play(generate, first, turns, answer=lambda rng: rng.choices(range(8, 40), k=rng.randrange(12)), leaving=0.2):
    """Each turn's sampling and group. `generate` takes a sampling. Rows that said the same get the same answer."""
    rng, played = random.Random(first.seed), []
    sampling = first.model_copy(update={"episode": first.seed})
    for _ in range(turns):
        played.append((sampling, group := generate(sampling)))
        said = [sampling.context(i)[len(first.prompt_tokens) :] + each.tokens for i, each in enumerate(group)]
        staying = [tokens for tokens in said if rng.random() >= leaving] or said[:1]
        prefixes = tuple((*tokens, *answer(random.Random(str(tokens)))) for tokens in staying)
        seed = f"0x{rng.getrandbits(256):064x}"
        sampling = sampling.model_copy(update={"prefixes": prefixes, "group_size": len(prefixes), "seed": seed})
    return played


def tokens_of(played):
    return [[completion.tokens for completion in group] for _, group in played]
