"""Samples a model in this process, as a worker's torch engine would."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from prime_common.environments import Prompter
from prime_common.policy import Policy
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.generation.stream import generate_all
from prime_common.protocol.group import Completion, Problem, Sampling
from prime_common.protocol.signing import hash_bytes
from prime_trainer.base_model import choose_stop_tokens
from prime_trainer.job import Job


class Sampler:
    def __init__(self, folder: Path, devices: Sequence[str], job: Job) -> None:
        self._run, self._folder, self._devices = job.run, folder, devices
        self._stop_tokens = choose_stop_tokens(job.run, folder)
        self._batch_rows = job.settings.eval_batch_rows
        self.prompter = Prompter.for_data(folder, job.data)

    @cached_property
    def policy(self) -> Policy:
        return Policy(self._folder, self._devices)

    def plan(
        self, problem: Problem, target_tokens: int | None, purpose: str, group_size: int, max_tokens: int
    ) -> Sampling | None:
        """None if the prompt is too long. The same `purpose` and prompt always get the same noise."""
        prompt = self.prompter.encode(problem, target_tokens)
        if len(prompt) > self._run.max_prompt_tokens:
            return None
        return Sampling(
            prompt_tokens=prompt,
            group_size=group_size,
            temperature=self._run.temperature,
            max_tokens=max_tokens,
            stop_tokens=self._stop_tokens,
            seed=hash_bytes(f"{purpose}/{self._run.seed}/{prompt}".encode()),
        )

    def sample(self, samplings: Sequence[Sampling], stop: threading.Event) -> list[list[Completion]]:
        """Each sampling's group, with the proofs that a replay needs. Raises Cancelled on `stop`."""
        return generate_all(self.open_stream(), samplings, stop)

    def open_stream(self) -> Decoding:
        return Decoding(self.policy, self._batch_rows)
