"""The plan of `sft` or `pretrain`, which have a trainer and no other role."""

from dataclasses import dataclass, replace

from prime_common.runtime.run import RunSettings
from prime_trainer.planning.needs import RunPlan


@dataclass(frozen=True, kw_only=True)
class NextTokenPlan(RunPlan):
    """Every figure takes each sequence to have the greatest length, and one island to take the whole batch."""

    section: str
    length_key: str  # the setting in that section which gives `sequence_tokens`
    sequence_tokens: int
    batch_size: int

    @property
    def whole(self) -> RunSettings:
        """To memory, a sequence is a group of one reply to a prompt of one token."""
        sizes = {"max_prompt_tokens": 1, "max_tokens": self.sequence_tokens - 1, "group_size": 1}
        return self.run.model_copy(update=sizes | {"groups_per_step": -(-self.batch_size // self.ranks)})

    @property
    def evaluation_bytes(self) -> int:
        """The held-out loss takes only a step's forward pass."""
        return 0

    @property
    def disk_bytes(self) -> int:
        """The base model and the final one, which is written beside any earlier one."""
        return self.checkpoint_bytes + 2 * 3 * self.shape.stored_parameters

    @property
    def tokens(self) -> int:
        return self.run.steps * self.batch_size * self.sequence_tokens

    @property
    def escrow(self) -> int:
        return 0

    @property
    def length_setting(self) -> tuple[str, int, int]:
        return f"[{self.section}] {self.length_key}", self.sequence_tokens, 1

    def shortened(self, tokens: int) -> RunPlan:
        return replace(self, sequence_tokens=tokens)
