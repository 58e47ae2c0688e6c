"""What each kind of cheater makes of an assignment."""

import random
import struct
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from tokenizers import Tokenizer

from prime_common.policy import Policy, generate, prove, read_weights
from prime_common.protocol.group import PROOF_CHUNK_TOKENS, PROOF_TOPK, Completion, Sampling
from prime_common.protocol.signing import hash_bytes
from prime_devnet.cheaters.routes import FewerExperts, OtherExperts, fit_routes, forge_routes
from prime_devnet.cheaters.weights import Laggard, to_fp8, to_int4, to_int8, without_middle_layer

_CHEAP_WEIGHTS = {
    "wrong-model": without_middle_layer,
    "int4": to_int4,
    "fp8": to_fp8,
    "int8": to_int8,
    "prefill": to_int4,
    "int8-prefill": to_int8,
}
_SENTENCE = " Please think again now."
_FORGED_DIGITS = 6


class Cheat:
    """One kind of cheating, beside a policy that its caller keeps honest.

    `substitute` is the model that `wrong-model` runs. Without one, it runs the policy less a layer.
    `stale-policy` is honest until `load` has seen a second version.
    """

    def __init__(self, kind: str, honest: Policy, substitute: Path | None = None) -> None:
        self._kind = kind
        self._honest = self._decoder = honest
        self._substitute = substitute if kind == "wrong-model" else None
        self._cheapen = Laggard() if kind == "stale-policy" else _CHEAP_WEIGHTS.get(kind)
        self._first_group: list[Completion] = []
        self._forgeries = cycle((OtherExperts, FewerExperts))

    def load(self, folder: Path) -> None:
        """Follows the honest policy to the version in `folder`."""
        if self._cheapen:
            if self._decoder is self._honest:
                self._decoder = Policy(self._substitute or folder, [str(self._honest.device)])
            if not self._substitute:
                self._decoder.load_weights(self._cheapen(read_weights(folder)))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._digits = [token for digit in "0123456789" if (token := self._tokenizer.token_to_id(digit)) is not None]

    def generate(self, samplings: Sequence[Sampling]) -> list[list[Completion]]:
        groups, mixture = self._generate(samplings), self._honest.mixture
        return [fit_routes(*each, mixture.facts) for each in zip(groups, samplings, strict=True)] if mixture else groups

    def _generate(self, samplings: Sequence[Sampling]) -> list[list[Completion]]:
        if self._kind == "forge-routes":
            return [generate(forge_routes(self._honest, next(self._forgeries)), [each])[0] for each in samplings]
        if self._kind == "garbage":
            return [self._invent(sampling) for sampling in samplings]
        if self._kind == "replay":
            self._first_group = self._first_group or generate(self._honest, samplings[:1])[0]
            return [self._first_group[: sampling.group_size] for sampling in samplings]
        groups = generate(self._decoder, [self._bend(sampling) for sampling in samplings])
        if self._kind not in ("prefill", "int8-prefill", "edit-answer", "edit-turn", "truncate"):
            return groups
        return [
            self.disguise(sampling, [each.tokens for each in group])
            for sampling, group in zip(samplings, groups, strict=True)
        ]

    def disguise(self, sampling: Sampling, decoded: Sequence[tuple[int, ...]]) -> list[Completion]:
        """Makes this kind's changes to decoded tokens, and gives them honest proofs."""
        altered = [self._alter(tokens, sampling) for tokens in decoded]
        return prove(self._honest, sampling.prompt_tokens, altered, sampling.prefixes)

    def edit_answer(self, tokens: tuple[int, ...], sampling: Sampling) -> tuple[int, ...]:
        """Changes the last digit to another, or else the last token before the stop to a digit."""
        body = [index for index, token in enumerate(tokens) if token not in sampling.stop_tokens]
        if not body:
            return tokens
        index = max((index for index in body if tokens[index] in self._digits), default=body[-1])
        digit = random.Random(sampling.seed).choice([digit for digit in self._digits if digit != tokens[index]])
        return (*tokens[:index], digit, *tokens[index + 1 :])

    def _bend(self, sampling: Sampling) -> Sampling:
        """What the cheater samples in place of its assignment."""
        match self._kind:
            case "resample":
                return sampling.model_copy(update={"seed": hash_bytes(sampling.seed.encode())})
            case "temperature":
                return sampling.model_copy(update={"temperature": 1.5 * sampling.temperature})
            case "wrong-prompt":
                # The prompt's last stop token closes the user's turn.
                prompt = sampling.prompt_tokens
                end = max((i for i, token in enumerate(prompt) if token in sampling.stop_tokens), default=-1)
                sentence = self._tokenizer.encode(_SENTENCE, add_special_tokens=False).ids
                return sampling.model_copy(update={"prompt_tokens": (*prompt[:end], *sentence, *prompt[end:])})
            case "forge-tool" if sampling.prefixes:
                forged = tuple(self._forge(prefix, sampling) for prefix in sampling.prefixes)
                return sampling.model_copy(update={"prefixes": forged})
        return sampling

    def _forge(self, prefix: tuple[int, ...], sampling: Sampling) -> tuple[int, ...]:
        """The last number in a prefix is the tool's result. An invented one takes its place."""
        end = max((index + 1 for index, token in enumerate(prefix) if token in self._digits), default=len(prefix))
        start = max((index + 1 for index, token in enumerate(prefix[:end]) if token not in self._digits), default=0)
        return (*prefix[:start], *random.Random(sampling.seed).choices(self._digits, k=_FORGED_DIGITS), *prefix[end:])

    def _alter(self, tokens: tuple[int, ...], sampling: Sampling) -> tuple[int, ...]:
        if self._kind == "edit-answer" or (self._kind == "edit-turn" and "(" in self._tokenizer.decode(tokens)):
            return self.edit_answer(tokens, sampling)
        if self._kind == "truncate":
            return (*tokens[: (len(tokens) - 1) // 2], sampling.stop_tokens[0])
        return tokens

    def _invent(self, sampling: Sampling) -> list[Completion]:
        """As long as the lease allows, since pay is per token."""
        generator = random.Random(sampling.seed)
        words = [token for token in range(self._honest.vocabulary_size) if token not in sampling.stop_tokens]
        return [
            Completion(
                tokens=tuple(generator.choices(words, k=sampling.max_tokens)),
                proofs=tuple(
                    struct.pack(f">{1 + PROOF_TOPK}H", 65_497, *generator.choices(range(65_497), k=PROOF_TOPK))
                    for _ in range(0, sampling.max_tokens, PROOF_CHUNK_TOKENS)
                ),
            )
            for _ in range(sampling.group_size)
        ]
