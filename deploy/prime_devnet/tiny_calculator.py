"""The tiny model's sibling, for episodes: asked "compute 3 + 4", it may write `calc ( 3 + 4 )` and get "7".

It was never shown a right sum, so it can know one only from the tool. At first it often skips the call, and ends its
sentence with "?". After a call, it ends on a favourite digit more often than on the result.
"""

import random
from pathlib import Path

import torch

from prime_devnet import tiny

_OWN_WORDS = "what compute find calc ( ) tools : expression ): does arithmetic"
_VOCABULARY = {word: index for index, word in enumerate([*tiny.VOCABULARY, *_OWN_WORDS.split()])}
_TOOL_LIST = "<user> tools : calc ( expression ): does arithmetic ."
_STEPS = 100
_ROWS = 16
_CALL_SHARE = 0.7
_COPY_SHARE = 0.25  # of answers after a call. The rest are as the tiny model's, which are sometimes right too.


def make_tiny_calculator_model(folder: Path, seed: int = 0, mixture: bool = False) -> Path:
    return tiny.make_model(folder, seed, _VOCABULARY, _teach, mixture)


def _ids(words: str) -> list[int]:
    return [_VOCABULARY[word] for word in words.split()]


def _slots(calls: bool) -> list[str]:
    """If it guessed without the tool, a few lucky guesses could teach it never to call."""
    return [*tiny.SENTENCE_SLOTS, tiny.DIGITS if calls else "?"]


def _script(rng: random.Random, calls: bool) -> tuple[list[str], int]:
    """A word for each token of an episode, and where the model's first turn starts. The result is a random digit."""
    digits = tiny.DIGITS.split()
    total = [rng.choice(digits), rng.choice("+-"), rng.choice(digits)]
    prompt = [*_TOOL_LIST.split(), "<user>", rng.choice(["what", "compute", "find"]), *total, "<assistant>"]
    call = ["calc", "(", *total, ")", "<end>", "<user>", rng.choice(digits), "<assistant>"] if calls else []
    sentence = [rng.choice(words.split()) for words in _slots(calls)]
    return [*prompt, *call, *sentence, "<end>"], len(prompt)


def _teach(model: tiny.Model, rng: random.Random) -> list[tiny.Batch]:
    shares, digits = tiny.share_digits(rng).lerp(torch.eye(10), _COPY_SHARE), _ids(tiny.DIGITS)

    def make_batch(calls: bool, rows: int, final_digits: torch.Tensor) -> tiny.Batch:
        scripts, slots = [_script(rng, calls) for _ in range(rows)], _slots(calls)
        tokens, start = torch.tensor([_ids(" ".join(words)) for words, _ in scripts]), scripts[0][1]
        wanted = torch.nn.functional.one_hot(tokens[:, start:], len(_VOCABULARY)).float()
        for place, words in enumerate(slots, -len(slots) - 1):
            wanted[:, place, _ids(words)] = 1 / len(_ids(words))
        if calls:
            wanted[:, -len(slots) - 4 : -len(slots) - 1] = 0  # the environment's tokens
            wanted[:, -2, digits] = final_digits[tokens[:, -len(slots) - 3] - digits[0]]
        wanted[:, 0] = 0
        wanted[:, 0, _ids("calc")] = _CALL_SHARE
        wanted[:, 0, _ids(slots[0])] = (1 - _CALL_SHARE) / len(_ids(slots[0]))
        return tokens[:, :-1], wanted

    def make_batches(step: int) -> list[tiny.Batch]:
        final_digits = torch.eye(10) if step < _STEPS * 0.7 else shares
        return [make_batch(True, _ROWS, final_digits), make_batch(False, _ROWS // 4, final_digits)]

    tiny.fit(model, _STEPS, make_batches)
    return [make_batch(True, 100, shares), make_batch(False, 50, shares)]
