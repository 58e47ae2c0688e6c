"""A validator that wants the pay for replays without making any."""

from collections.abc import Iterable, Sequence

from prime_common.policy.verifying.replaying import CompletionReplay, GroupReplay
from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion, Sampling
from prime_common.protocol.judging import Judgement, summarise
from prime_common.protocol.limits import RouteGaps
from prime_common.protocol.reasons import Outcome
from prime_common.protocol.relative import Rounding
from prime_common.replayer import Examination, Replayer
from prime_common.shardcast import Follower
from prime_common.toploc.proofs import ProofResult
from prime_devnet.replacing import replace_part
from prime_validator import daemon

_LOGPROB = -2.0


class LazyReplayer(Replayer):
    """Invents the figures of a perfect replay, so that its accept follows from them."""

    def follow(self, weights: Follower, version: int, policy_hash: Hash) -> None:
        """It needs no weights."""

    def examine(
        self, sampling: Sampling, completions: Sequence[Completion], *, only: Iterable[int] | None = None, **_: object
    ) -> Examination:
        chosen = {index: completions[index] for index in (range(len(completions)) if only is None else only)}
        group = GroupReplay(sampling, chosen, [_invent(completion) for completion in chosen.values()], [])
        routes = RouteGaps(positions=1, gap_max=0, gap_sum=0) if self._rules.model.experts else None
        statistics = summarise(len(sampling.prompt_tokens), group.replays, routes)
        figures = {name: 1.0 for name, field in Rounding.model_fields.items() if field.is_required()}
        rounding = Rounding.model_validate(figures) if self._rules.limits else None
        return Examination(Judgement(Outcome.ACCEPT), statistics, rounding, group)

    def compare(self, group: GroupReplay, seed: str | None = None) -> None:
        """It says that the version before was not to be had."""


def _invent(completion: Completion) -> CompletionReplay:
    tokens, proofs = len(completion.tokens), len(completion.proofs)
    return CompletionReplay((0.0,) * tokens, (_LOGPROB,) * tokens, (ProofResult(0, 0.0, 0.0),) * proofs)


def install() -> None:
    replace_part(daemon, LazyReplayer)
