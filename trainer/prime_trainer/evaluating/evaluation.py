"""Samples a model on problems and grades the replies, for accuracy, pass@k and solve rates."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, product
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from prime_common.engines import Engine, choose_engine
from prime_common.environments import Grader, GraderFault
from prime_common.environments.grading import mean_parts
from prime_common.environments.prompter import find_question
from prime_common.policy import Policy, choose_devices
from prime_common.policy.generation.decoding import Decoding
from prime_common.policy.generation.stream import Stream
from prime_common.protocol.base import Document
from prime_common.protocol.episode import mean_counts
from prime_common.protocol.group import Completion, Problem, Sampling
from prime_common.protocol.messages import Evaluation
from prime_trainer.evaluating.playing import Game, Player, leave_out
from prime_trainer.evaluating.sampling import Sampler
from prime_trainer.job import Job
from prime_trainer.records.rollouts import spell_episode

_GRADING_THREADS = 8
_MOST_WAITING = 1024  # finished groups, behind a slow grader or a long reply
_GREEDY_TEMPERATURE = 1e-9
_Due = tuple[int, int | None]  # a problem's index and a budget
_Case = tuple[int, int | None, Sampling]  # a problem's index, a budget, and what to sample


class SavedEvaluation(Document):
    format: Literal[1] = 1
    evaluation: Evaluation


@dataclass(frozen=True)
class Trial:
    """One problem at one budget. The tuples have an entry per reply."""

    index: int  # of the problem
    target_tokens: int | None
    rewards: tuple[float, ...]
    lenient_rewards: tuple[float, ...]
    lengths: tuple[int, ...]
    parts: dict[str, tuple[float | None, ...]]  # of each own reward function
    prompt: str
    completions: tuple[str, ...]
    counts: tuple[dict[str, int], ...] = ()  # of each episode
    messages: tuple[list[dict[str, str]], ...] = ()  # each episode's, after the prompt

    def records(self) -> Iterator[dict[str, Any]]:
        for index, (completion, reward) in enumerate(zip(self.completions, self.rewards, strict=True)):
            yield {
                "prompt": self.prompt,
                "completion": completion,
                "reward": reward,
                "reward_parts": {name: values[index] for name, values in self.parts.items()} or None,
                "tokens": self.lengths[index],
                **(self.counts[index] | {"messages": self.messages[index]} if self.counts else {}),
            }


class Examiner:
    """The training reward sees a reply cut at `[run] max_tokens`. The lenient one sees it up to `eval_max_tokens`."""

    def __init__(self, folder: Path, devices: Sequence[str], job: Job, engine: Engine | None = None) -> None:
        """It samples with an `engine` that holds the folder's model, or else with a `policy` of its own."""
        self._job, self._engine, self._folder = job, engine, folder
        self._sampler = Sampler(folder, devices, job)
        self._skipped: dict[str, set[int]] = {}

    @property
    def policy(self) -> Policy:
        return self._sampler.policy

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def examine(
        self,
        problems: Sequence[Problem],
        budgets: Sequence[int] = (),
        stop: threading.Event | None = None,
        is_due: Callable[[int, int | None], bool] = lambda index, target_tokens: True,
    ) -> Iterator[Trial]:
        """In order. Leaves out, and counts, what training could not use either. Raises Cancelled on `stop`.

        The problems are as a file holds them: this adds the run's system prompt and examples.
        """
        self._skipped = {"too_long": set(), "ungraded": set()}
        targets: Sequence[int | None] = budgets or [None]
        due = ((index, target) for target, index in product(targets, range(len(problems))) if is_due(index, target))
        settings = self._job.settings
        # An engine cannot turn the noise off, so this drowns it.
        changes = {"temperature": _GREEDY_TEMPERATURE} if self._engine and settings.eval_greedy else {}
        if self._job.data.has_episodes:
            yield from self._play(problems, due, stop, changes.get("temperature"))
            return
        cases = self._plan(problems, due)
        started: dict[int, _Case] = {}  # by ticket, oldest first
        graded: dict[int, Future[Trial | None]] = {}
        with Grader(self._job.rewards) as grader, ThreadPoolExecutor(_GRADING_THREADS) as graders:
            grader.check_ready(problem.task_type for problem in problems)
            stream = self._open_stream()
            while True:
                while stream.rows < stream.batch_rows and len(graded) < _MOST_WAITING and (case := next(cases, None)):
                    started[stream.add(case[2].model_copy(update=changes))] = case
                if not started:
                    return
                for ticket, group in stream.step(stop).items() if stream.rows else ():
                    graded[ticket] = graders.submit(self._grade, grader, problems, started[ticket], group)
                while (oldest := next(iter(started), -1)) in graded and (graded[oldest].done() or not stream.rows):
                    del started[oldest]
                    if trial := graded.pop(oldest).result():
                        yield trial

    def count_skipped(self) -> dict[str, int]:
        return {cause: len(indices) for cause, indices in self._skipped.items()}

    def _open_stream(self) -> Stream:
        settings = self._job.settings
        return self._engine or Decoding(
            self.policy, settings.eval_batch_rows, proofs=False, greedy=settings.eval_greedy
        )

    def _play(
        self, problems: Sequence[Problem], due: Iterator[_Due], stop: threading.Event | None, temperature: float | None
    ) -> Iterator[Trial]:
        samples = self._job.settings.eval_samples
        with closing(Player(self._job, self._folder)) as player:
            stream = self._open_stream()
            while wave := list(islice(due, max(1, stream.batch_rows // samples))):
                games: dict[_Due, Game] = {}
                for index, target in wave:
                    try:
                        if game := player.begin(self._job.data.frame(problems[index]), target, "evaluation", samples):
                            games[index, target] = game
                        else:
                            self._skipped["too_long"].add(index)
                    except GraderFault as fault:
                        leave_out(fault)
                        self._skipped["ungraded"].add(index)
                player.play(list(games.values()), stream, stop, temperature)
                for (index, target), game in games.items():
                    if game.scores:
                        yield self._describe_game(index, target, problems[index], game)
                    else:
                        self._skipped["ungraded"].add(index)

    def _describe_game(self, index: int, target: int | None, problem: Problem, game: Game) -> Trial:
        assert game.scores
        (rewards, lenient, parts), sampling, episodes = game.scores, game.turns[0].sampling, game.episodes
        prompter = self._sampler.prompter
        messages = tuple(
            spell_episode(each, sampling.prompt_tokens, prompter, sampling.stop_tokens) for each in episodes
        )
        lengths, counts = tuple(len(each.sampled) for each in episodes), tuple(each.count() for each in episodes)
        prompt, answers = self._spell_prompt(problem, target), tuple(own[-1]["content"] for own in messages)
        return Trial(index, target, rewards, lenient, lengths, parts, prompt, answers, counts, messages)

    def _spell_prompt(self, problem: Problem, target: int | None) -> str:
        messages = self._sampler.prompter.messages(problem, target)
        return messages[find_question(messages)].content

    def _plan(self, problems: Sequence[Problem], due: Iterator[_Due]) -> Iterator[_Case]:
        settings, max_tokens = self._job.settings, _longest_reply(self._job)
        for index, target in due:
            problem = self._job.data.frame(problems[index])
            # The same noise for every version, so that a difference is the weights' doing.
            if sampling := self._sampler.plan(problem, target, "evaluation", settings.eval_samples, max_tokens):
                yield index, target, sampling
            else:
                self._skipped["too_long"].add(index)

    def _grade(self, grader: Grader, problems: Sequence[Problem], case: _Case, group: list[Completion]) -> Trial | None:
        (index, target, sampling), prompter = case, self._sampler.prompter
        problem, whole = problems[index], [completion.tokens for completion in group]
        cut = [tokens[: self._job.run.max_tokens] for tokens in whole]
        replies = prompter.replies(sampling, cut)
        try:
            scores = grader.score(problem, replies, cut)
            uncut = scores if cut == whole else grader.score(problem, prompter.replies(sampling, whole), whole)
        except GraderFault as fault:
            leave_out(fault)
            self._skipped["ungraded"].add(index)
            return None
        prompt, texts = self._spell_prompt(problem, target), tuple(reply.text for reply in replies)
        return Trial(index, target, scores.rewards, uncut.lenient, tuple(map(len, cut)), scores.parts, prompt, texts)


def open_examiner(folder: Path, job: Job) -> Examiner:
    """On the fastest engine, for a process that does not train."""
    settings = job.settings
    gpus = () if settings.device == "cpu" else settings.eval_gpus or ((0,) if settings.device == "cuda" else None)
    engine = choose_engine(
        settings.eval_engine, gpus, max_sequence_tokens=job.run.max_prompt_tokens + _longest_reply(job)
    )
    if engine.name == "torch":  # the same decoding, without its proofs
        return Examiner(folder, choose_devices(gpus), job)
    engine.batch_rows = settings.eval_batch_rows
    engine.load(folder)
    return Examiner(folder, (), job, engine)


def _longest_reply(job: Job) -> int:
    """Own reward functions have no lenient form."""
    if job.data.has_episodes:
        return job.episode_limits.tokens
    return max(job.run.max_tokens, 0 if job.rewards else job.settings.eval_max_tokens)


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these replies, drawn without replacement, include a fully right one."""
    return 1 - comb(sum(reward < 1 for reward in rewards), k) / comb(len(rewards), k)


def summarize_trials(trials: Sequence[Trial]) -> dict[str, Any]:
    """Overall figures, and the same for each budget. There must be a trial."""
    by_budget: dict[int, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.target_tokens is not None:
            by_budget[trial.target_tokens].append(trial)
    budgets = [{"target_tokens": target, **_summarize(own)} for target, own in sorted(by_budget.items())]
    return {"problems": len({trial.index for trial in trials}), **_summarize(trials), "budgets": budgets}


def _summarize(trials: Sequence[Trial]) -> dict[str, Any]:
    samples = len(trials[0].rewards)
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    parts = mean_parts(trial.parts for trial in trials)
    means = mean_counts(counts for trial in trials for counts in trial.counts)
    return {
        **({"reward_parts": parts} if parts else {}),
        **({"episode_means": means} if means else {}),
        "accuracy": fmean(fmean(trial.rewards) for trial in trials),
        "lenient_accuracy": fmean(fmean(trial.lenient_rewards) for trial in trials),
        "pass_at": {str(k): fmean(pass_at(k, trial.rewards) for trial in trials) for k in sizes},
        "mean_tokens": fmean(fmean(trial.lengths) for trial in trials),
    }
