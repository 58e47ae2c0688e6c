"""No pool: the trainer samples and grades its own batches, from its newest weights."""

import shutil
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from prime_common.environments import Draw, Grader, GraderFault, penalize_lengths
from prime_common.environments.grading import mean_parts
from prime_common.environments.interface import Scores
from prime_common.errors import PrimeError
from prime_common.policy import Policy
from prime_common.policy.verifying.replaying import replay_turns
from prime_common.protocol.episode import Episode, Turn, mean_counts
from prime_common.protocol.experts import pack_routes
from prime_common.protocol.filtering import has_signal, should_give_up
from prime_common.protocol.group import Sampling
from prime_common.protocol.messages import Batch, Evaluation, ExpertRoutes, RolloutGroup, TrainingGroup
from prime_common.protocol.payload import pack_logprobs
from prime_common.protocol.reasons import Outcome
from prime_trainer.evaluating.playing import Game, Player, SampledTurn, leave_out
from prime_trainer.evaluating.sampling import Sampler
from prime_trainer.job import Job
from prime_trainer.learning.learner import Learner
from prime_trainer.origin import Origin
from prime_trainer.supply.interface import Stage
from prime_trainer.supply.local_folder import LocalFolder
from prime_trainer.weights import published_weights

_MAX_LONG_IN_A_ROW = 200


@dataclass(frozen=True)
class _Group:
    draw: Draw
    turns: list[SampledTurn]
    episodes: tuple[Episode, ...]  # a plain completion is an episode of one turn
    scores: Scores

    @property
    def has_signal(self) -> bool:
        return has_signal(self.scores.rewards)

    @property
    def sampling(self) -> Sampling:
        return self.turns[0].sampling


class LocalSupply:
    def __init__(self, job: Job, folder: LocalFolder, grader: Grader, device: str, stop: threading.Event) -> None:
        self._job = job
        self._folder = folder
        self._grader = grader
        self._stop = stop
        self._sampler = Sampler(job.run.base_model_path, (device,), job)
        self._player = Player(job, job.run.base_model_path) if job.data.has_episodes else None
        self._seen: list[_Group] = []
        self._next_draw = 0
        self.run_hash = folder.state.run_hash
        self.version = folder.state.version

    def begin(self, checkpoint_step: int, base_policy: Callable[[], Policy]) -> None:
        return

    def catch_up(self) -> None:
        pass

    def next_batch(self, learner: Learner) -> Batch:
        """Samples until enough groups have mixed rewards. A step that is repeated after a kill gets the same ones."""
        wanted = self._job.run.groups_per_step
        self._sampler.policy.load_weights(published_weights(learner))
        self._next_draw, self._seen, tried = self._folder.draws_before(learner.step + 1), [], 0
        while (found := sum(group.has_signal for group in self._seen)) < wanted:
            if should_give_up(found, tried - found, wanted, self._job.give_up_factor):
                return Batch(stop_reason=self._explain(learner.step + 1, found, tried))
            self._seen += self._play(self._player, wanted - found) if self._player else self._sample(wanted - found)
            tried += wanted - found
        self._folder.note_draws(learner.step + 1, self._next_draw)
        counts = (episode.count() for group in self._seen for episode in group.episodes)
        return Batch(
            groups=tuple(self._training_group(group, learner.step) for group in self._seen if group.has_signal),
            task_reward=self._mean_reward(),
            reward_parts=mean_parts(group.scores.parts for group in self._seen),
            episode_means=mean_counts(counts) if self._player else None,
        )

    def rollouts(self, step: int) -> Iterable[RolloutGroup]:
        for group in self._seen:
            yield RolloutGroup(
                policy_version=step - 1,
                problem_id=group.draw.problem.id,
                messages=tuple(self._sampler.prompter.messages(*group.draw)),
                prompt_tokens=group.sampling.prompt_tokens,
                completions=tuple(episode.turns[-1].sampled for episode in group.episodes),
                episodes=group.episodes if self._player else None,
                outcome=Outcome.ACCEPT,
                use="trained" if group.has_signal else "no-signal",
                task_rewards=group.scores.rewards,
                reward_parts=group.scores.parts,
            )

    def publish(self, learner: Learner, began: float, checkpoint_step: int) -> None:
        return

    def wait_until_stored(self) -> None:
        return

    def wait_until_announced(self) -> None:
        return

    def close(self) -> None:
        if self._player:
            self._player.close()

    def announce(self, checkpoint_step: int) -> None:
        return

    def export(self, folder: Path, learner: Learner | None) -> None:
        # After a fall back, the run may end before it has passed the final model that it already has.
        if learner and (learner.step > self.version or not folder.is_dir()):
            staged = Origin(self._job.run).stage(published_weights(learner))
            shutil.rmtree(folder, ignore_errors=True)
            staged.rename(folder)
            self.version = learner.step
            self._folder.note_version(learner.step)

    def report(self, stage: Stage, version: int, evaluation: Evaluation) -> None:
        return

    def _sample(self, count: int) -> Iterable[_Group]:
        draws, samplings = zip(*(self._draw() for _ in range(count)), strict=True)
        groups = self._sampler.sample(samplings, self._stop)
        for draw, sampling, completions in zip(draws, samplings, groups, strict=True):
            tokens = [completion.tokens for completion in completions]
            try:
                scores = self._grader.score(draw.problem, self._sampler.prompter.replies(sampling, tokens), tokens)
            except GraderFault as fault:
                leave_out(fault)
            else:
                episodes = tuple(Episode(turns=(Turn(sampled=each),)) for each in tokens)
                yield _Group(draw, [SampledTurn(sampling, completions, range(len(tokens)))], episodes, scores)

    def _play(self, player: Player, count: int) -> list[_Group]:
        begun = [each for _ in range(count) if (each := self._begin_game(player))]
        player.play([game for _, game in begun], self._sampler.open_stream(), self._stop)
        return [_Group(draw, game.turns, game.episodes, game.scores) for draw, game in begun if game.scores]

    def _begin_game(self, player: Player) -> tuple[Draw, Game] | None:
        """Only the environment knows how long its prompt is."""
        for number in range(self._next_draw, self._next_draw + _MAX_LONG_IN_A_ROW):
            draw, self._next_draw = self._job.dataset.draw(number), number + 1
            try:
                if game := player.begin(*draw, f"training/{number}", self._job.run.group_size):
                    return draw, game
            except GraderFault as fault:
                leave_out(fault)
                return None
        raise PrimeError(f"{_MAX_LONG_IN_A_ROW} prompts in a row are too long. Raise [run] max_prompt_tokens.")

    def _draw(self) -> tuple[Draw, Sampling]:
        run = self._job.run
        number = self._job.dataset.first_fit(self._next_draw, self._sampler.prompter, run.max_prompt_tokens)
        draw, self._next_draw = self._job.dataset.draw(number), number + 1
        sampling = self._sampler.plan(*draw, f"training/{number}", run.group_size, run.max_tokens)
        assert sampling, "its prompt fits"
        return draw, sampling

    def _training_group(self, group: _Group, version: int) -> TrainingGroup:
        turns = [(turn.sampling, dict(enumerate(turn.completions))) for turn in group.turns]
        logprobs: list[list[float]] = [[] for _ in group.episodes]
        for number, replayed in enumerate(replay_turns(self._sampler.policy, turns)):
            for owner, replay in zip(group.turns[number].owners, replayed.replays, strict=True):
                logprobs[owner] += [*replay.logprobs, *[0.0] * len(group.episodes[owner].turns[number].response)]
        sampled = [episode.sampled for episode in group.episodes]
        rewards, target_tokens = group.scores.rewards, group.draw.target_tokens
        return TrainingGroup(
            submission_hash=group.sampling.seed,
            policy_version=version,
            prompt_tokens=group.sampling.prompt_tokens,
            completions=tuple(episode.tokens for episode in group.episodes),
            mask=bytes(own for episode in group.episodes for own in episode.mask) if self._player else None,
            logprobs=pack_logprobs([value for own in logprobs for value in own]),
            task_rewards=rewards,
            rewards=penalize_lengths(rewards, sampled, target_tokens, self._job.run.length_penalty),
            target_tokens=target_tokens,
            routes=self._routes(group),
        )

    def _routes(self, group: _Group) -> ExpertRoutes | None:
        """Those of an episode's last turn cover all of it."""
        if (mixture := self._sampler.policy.mixture) is None:
            return None
        last = {owner: each for turn in group.turns for owner, each in zip(turn.owners, turn.completions, strict=True)}
        rows = pack_routes((last[owner].routes or b"" for owner in sorted(last)), mixture.facts)
        return ExpertRoutes(experts=mixture.facts, rows=tuple(rows))

    def _mean_reward(self) -> float:
        return fmean(fmean(group.scores.rewards) for group in self._seen) if self._seen else 0

    def _explain(self, step: int, found: int, tried: int) -> str:
        return (
            f"Step {step} cannot fill its batch: {found} of {tried} groups had mixed rewards, and it needs "
            f"{self._job.run.groups_per_step} (mean task reward {self._mean_reward():.2f}). The problems are too hard "
            "or too easy for this model and reward. See what it wrote: prime-trainer rollouts"
            + (". A reward gets each CSV cell as text, so 7 is '7'." if self._job.rewards else "")
        )
