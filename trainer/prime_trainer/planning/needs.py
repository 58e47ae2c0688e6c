"""Each role's memory, the disk and the escrow, for a run's settings on given hardware."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from prime_common.policy.hardware.sizes import Shape, decoding_bytes, validator_bytes, worker_bytes
from prime_common.protocol.episode import EpisodeRules
from prime_common.protocol.experts import ExpertFacts
from prime_common.runtime.run import RunSettings
from prime_common.shardcast.publishing.store import FULL_EVERY
from prime_trainer.islands.settings import IslandSettings
from prime_trainer.planning.memory import StepMemory, step_memory
from prime_trainer.settings import TrainerSettings

USABLE_SHARE = 0.9  # of a device's memory. The rest is for the allocator's gaps and the plan's own error.
_PAID_REPLAYS = 4  # the most for one group, with the default quorum of 2
_RECORD_BYTES_PER_TOKEN = 20  # the token, its share of a proof, its log-probability and its text
_LEASE_BYTES_PER_TOKEN = 7  # as JSON
_OUTER_BYTES_PER_PARAMETER = 16  # in fp32: the agreed weights, the change, its errors and a peer's weights


@dataclass(frozen=True)
class RunPlan:
    """Every figure takes each prompt and each reply to have the greatest length."""

    shape: Shape
    run: RunSettings
    settings: TrainerSettings
    ranks: int
    device_class: str  # the trainer's
    device_bytes: int  # of one rank's GPU, or its share of the RAM
    episodes: EpisodeRules | None = None
    islands: IslandSettings | None = None  # with them, all else describes one island

    @property
    def whole(self) -> RunSettings:
        """The run as memory sees it: all of an episode is one reply, since its cache is kept between turns."""
        return self.run.model_copy(update={"max_tokens": self.episodes.max_tokens}) if self.episodes else self.run

    @property
    def usable_bytes(self) -> float:
        return USABLE_SHARE * self.device_bytes

    @property
    def step(self) -> StepMemory:
        return step_memory(self.shape, self.whole, self.settings, self.ranks, self.device_class)

    @property
    def trainer_bytes(self) -> int:
        return max(self.step.total, self.evaluation_bytes)

    @property
    def evaluation_bytes(self) -> int:
        """Each rank samples from a whole copy of the weights, one problem at a time if it must."""
        shape, settings, kind = self.shape, self.settings, self.device_class
        if settings.eval_apart:  # the ranks still load the base model once, for the workers' reference
            return shape.weight_bytes(kind) // self.ranks + self.step.runtime
        tokens = self.run.max_prompt_tokens + max(
            self.whole.max_tokens, 0 if self.episodes else settings.eval_max_tokens
        )
        cache = settings.eval_samples * tokens * shape.cache_bytes_per_token(kind)
        held = shape.weight_bytes(kind) + self.step.runtime + (self._resting_bytes if settings.eval_every else 0)
        return held + cache + decoding_bytes(shape, settings.eval_samples, kind)

    @property
    def local_bytes(self) -> int:
        """A run in one process also keeps the weights that it samples from, and samples between its steps."""
        alone = replace(self, ranks=1, settings=self.settings.model_copy(update={"eval_apart": False}))
        sampling = worker_bytes(self.shape, *self._group, self.device_class) + alone._resting_bytes
        return max(alone.trainer_bytes + self.shape.weight_bytes(self.device_class), sampling)

    @property
    def fits(self) -> bool:
        """Of the trainer alone, since workers and validators bring their own machines."""
        return self.trainer_bytes <= self.usable_bytes

    @property
    def node_class(self) -> str:
        """What workers and validators compute on: the trainer's kind of device, if the run permits it."""
        permitted = self.run.device_classes
        return self.device_class if self.device_class in permitted else "cuda" if "cuda" in permitted else "cpu"

    def worker(self) -> tuple[int, int | None]:
        return self._spread(partial(worker_bytes, self.shape, *self._group, self.node_class))

    def validator(self) -> tuple[int, int | None]:
        return self._spread(partial(validator_bytes, self.shape, *self._group, self.node_class))

    @property
    def disk_bytes(self) -> int:
        """The trainer's and the orchestrator's together."""
        # The base model, the one being published, its blocks for the next delta, the final one, and the origin's.
        copies = 4 + min(3, 1 + self.run.steps // FULL_EVERY)
        records = _RECORD_BYTES_PER_TOKEN * self.tokens + _LEASE_BYTES_PER_TOKEN * self._context_tokens
        records += self._route_bytes
        return self.checkpoint_bytes + 2 * copies * self.shape.stored_parameters + records

    @property
    def checkpoint_bytes(self) -> int:
        """Two are kept while a third is written. Each has the weights, AdamW's moments and any outer momentum."""
        count = min(3, -(-self.run.steps // self.settings.checkpoint_every))
        return count * (12 * self.shape.parameters + self._momentum_bytes)

    @property
    def island_host_bytes(self) -> int:
        """The RAM in which an island's first rank takes the outer step."""
        return _OUTER_BYTES_PER_PARAMETER * self.shape.parameters + 2 * self._momentum_bytes

    @property
    def length_setting(self) -> tuple[str, int, int]:
        """What `shortened` changes: its name, its value, and a value that it must stay above."""
        if self.episodes:
            return "[data.episodes] max_tokens", self.episodes.max_tokens, self.run.max_tokens - 1
        return "[run] max_tokens", self.run.max_tokens, 0

    def shortened(self, tokens: int) -> "RunPlan":
        if self.episodes:
            return replace(self, episodes=self.episodes.model_copy(update={"max_tokens": tokens}))
        return replace(self, run=self.run.model_copy(update={"max_tokens": tokens}))

    @property
    def tokens(self) -> int:
        """Those that are sampled. An environment's tokens are not paid."""
        run, turns = self.run, self.episodes.max_turns if self.episodes else 1
        return run.steps * run.groups_per_step * run.group_size * min(turns * run.max_tokens, self.whole.max_tokens)

    @property
    def escrow(self) -> int:
        """What the leases of the groups that are trained on reserve, in base units."""
        return self.tokens * (self.run.price_per_token + _PAID_REPLAYS * self.run.validator_price)

    @property
    def _momentum_bytes(self) -> int:
        return 4 * self.shape.parameters if self.islands and self.islands.outer_momentum else 0

    @property
    def _route_bytes(self) -> int:
        """A mixture's. A payload has the routes of its context too, with those of its prompt only once."""
        run, experts = self.run, self.shape.experts
        if not experts.layers:
            return 0
        positions = self.tokens + run.steps * run.groups_per_step * run.max_prompt_tokens + self._context_tokens
        return ExpertFacts(layers=experts.layers, count=experts.total, chosen=experts.chosen).row_bytes(positions)

    @property
    def _context_tokens(self) -> int:
        """Each later turn's lease repeats the prompt and every episode so far."""
        run, later_turns = self.run, self.episodes.max_turns - 1 if self.episodes else 0
        lease = run.max_prompt_tokens + run.group_size * (self.whole.max_tokens - run.max_tokens)
        return run.steps * run.groups_per_step * later_turns * lease

    @property
    def _resting_bytes(self) -> int:
        """The trainer's state between steps, when there are no gradients."""
        return self.step.state - 4 * self.shape.parameters // self.ranks

    @property
    def _group(self) -> tuple[int, int, int]:
        return self.run.max_prompt_tokens, self.whole.max_tokens, self.run.group_size

    def _spread(self, need: Callable[[int], int]) -> tuple[int, int | None]:
        """The bytes in all, and how many GPUs like the trainer's hold them: a power of two, as vLLM splits heads."""
        if self.node_class == self.device_class == "cuda":
            for count in (1, 2, 4, 8):
                if need(count) <= count * self.usable_bytes:
                    return need(count), count
        return need(1), None
