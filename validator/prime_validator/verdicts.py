"""From a job's checks to signed verdicts."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import structlog

from prime_common.environments import Grader, Prompter, RewardError, penalize_lengths
from prime_common.environments.episodes.opening import EnvironmentCode
from prime_common.environments.interface import Scores
from prime_common.errors import PrimeError
from prime_common.levels import Level
from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion, PolicyVersion
from prime_common.protocol.judging import judge, summarise
from prime_common.protocol.leases import Terms
from prime_common.protocol.limits import Staleness
from prime_common.protocol.messages import Check, ReportVerdict
from prime_common.protocol.payload import pack_logprobs
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.protocol.structure import open_submission
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_common.replayer import Examination, Replayer
from prime_common.shardcast import Follower
from prime_validator import metrics
from prime_validator.episodes import EpisodeGrader, RecordFault
from prime_validator.evidence.bundles import Evidence, EvidenceStore
from prime_validator.schedule import OpenGroup, next_group, spare_stale_tests

log = structlog.get_logger()


@dataclass
class Checker:
    """Close it before its grader."""

    key: Key
    terms: Terms
    weights: Follower
    replayer: Replayer
    grader: Grader
    store: EvidenceStore
    shadow: bool = False
    code: EnvironmentCode = field(default_factory=EnvironmentCode)  # of a run with episodes
    loaded_version: int | None = None
    _prompter: Prompter | None = None
    _episodes: EpisodeGrader | None = None
    # By task type, and apart for samples, whose largest errors are smaller than a whole group's.
    _levels: dict[tuple[str, bool], Level] = field(default_factory=lambda: defaultdict(Level))
    # One thread, since code tests that competed for a core could time out where another validator's pass.
    _grading: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "grading"))

    def close(self) -> None:
        self._grading.shutdown(wait=False, cancel_futures=True)
        if self._episodes:
            self._episodes.close()
        self._grading.shutdown()

    def check(self, check: Check) -> ReportVerdict:
        """Any exception is this validator's own fault, and no verdict."""
        ((_, answer),) = self.check_job([check])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def check_job(self, checks: Sequence[Check]) -> Iterator[tuple[Check, ReportVerdict | Exception]]:
        """Each check with its verdict or with this validator's own fault, as soon as that is known."""
        received = time.monotonic()  # before any wait for weights, since the checks' time runs meanwhile
        groups: list[OpenGroup] = []
        for check in checks:
            try:
                groups.append(self._open(check, received))
            except Exception as error:
                yield check, self._answer_failure(check, error)
        spare_stale_tests(groups)
        to_test: list[OpenGroup] = []
        while groups:
            group = next_group(groups)
            try:
                if places := group.next_replay():
                    if not self._replay_turns(group, groups):
                        self._replay(group, places)
                    continue
            except Exception as error:
                _abandon_grade(group)
                yield group.check, self._answer_failure(group.check, error)
            else:
                if group.previous and not group.refused:
                    to_test.append(group)
                else:
                    yield group.check, self._conclude(group)
            groups.remove(group)
        # These come last and together, because their test puts the version before in the device's memory.
        for group in to_test:
            yield group.check, self._conclude(group)

    def _open(self, check: Check, received: float) -> OpenGroup:
        assignment = check.submission.assignment
        if self.terms.charter and assignment.rules_hash not in (None, self.terms.rules_hash):
            raise PrimeError("Its lease is of another run than its job, and only that run's rules may judge it.")
        completions = open_submission(self.terms, check.submission, check.receipt)
        self.weights.prefetch(assignment.policy_version, assignment.policy_hash)
        if self.terms.rules.episodes:
            scores = self._grade_turn(check, completions, received)
        else:
            scores = self._grade_group(check, completions)
        return OpenGroup(check, completions, scores, check.previous)

    def _grade_group(self, check: Check, completions: Sequence[Completion]) -> Future[Scores]:
        assignment = check.submission.assignment
        if self._prompter is None:  # training never changes the tokenizer
            with self.weights.using(assignment.policy_version, assignment.policy_hash) as folder:
                prompter = Prompter(folder)
            self._prompter = prompter
        prompter = self._prompter
        token_ids = [completion.tokens for completion in completions]
        return self._grading.submit(
            lambda: self.grader.score(check.problem, prompter.replies(assignment.sampling, token_ids), token_ids)
        )

    def _grade_turn(self, check: Check, completions: Sequence[Completion], received: float) -> Future[Scores]:
        if not (check.turn and check.turn.grades):
            nothing: Future[Scores] = Future()
            nothing.set_result(Scores((), (), {}))
            return nothing
        if self._episodes is None:
            assignment = check.submission.assignment
            with self.weights.using(assignment.policy_version, assignment.policy_hash) as folder:
                episodes = EpisodeGrader(self.terms.rules, self.code, folder)
            self._episodes = episodes
        return self._grading.submit(self._episodes.score, check, completions, received)

    def _replay_turns(self, first: OpenGroup, groups: Sequence[OpenGroup]) -> bool:
        """Replays the job's turns of one group in one prefill, if it has several that have not been tried that way.

        Only an accept stands. The rest are replayed alone, as an auditor would, so no turn suffers for another.
        """
        turns = [each for each in groups if each.episode == first.episode and not (each.alone or each.finding)]
        if not first.episode or first not in turns or len(turns) < 2:
            return False
        assignment = first.check.submission.assignment
        self.load(assignment.policy_version, assignment.policy_hash)
        for turn in turns:
            turn.alone = True
        try:
            findings = self.replayer.examine_turns(
                [(turn.check.submission.assignment.sampling, turn.completions) for turn in turns],
                level=self._levels[first.check.problem.task_type, False],
                closely=any(turn.check.closely for turn in turns),
            )
        except Exception as error:  # it shows again in the turn that caused it
            log.warning("turns could not be replayed together", cause=str(error))
            return True
        for turn, finding in zip(turns, findings, strict=True):
            metrics.TOKENS.inc(finding.statistics.tokens)
            turn.finding = finding if finding.judgement.outcome is Outcome.ACCEPT else None
        return True

    def _replay(self, group: OpenGroup, places: Sequence[int]) -> None:
        assignment, sampled = group.check.submission.assignment, len(places) < len(group.completions)
        self.load(assignment.policy_version, assignment.policy_hash)
        level = self._levels[group.check.problem.task_type, sampled]
        closely = group.check.closely or group.refused or group.alone
        group.finding = finding = self.replayer.examine(
            assignment.sampling, group.completions, only=places, level=level, closely=closely
        )
        metrics.TOKENS.inc(finding.statistics.tokens)
        if sampled:
            metrics.SAMPLES.labels("refused" if group.refused else "accepted").inc()

    def load(self, version: int, policy_hash: Hash) -> None:
        self.replayer.follow(self.weights, version, policy_hash)
        self.loaded_version = version
        metrics.POLICY_VERSION.set(version)

    def _answer_failure(self, check: Check, error: Exception) -> ReportVerdict | Exception:
        """Whatever else the error is, a bug included, the worker must not pay for it."""
        if not isinstance(error, InvalidSubmission):
            return error
        fields = {"outcome": Outcome.REJECT, "reason": error.reason, "detail": error.detail[:500]}
        return self._sign(Verdict(submission_hash=check.submission.hash(self.terms.domain), **fields))

    def _conclude(self, group: OpenGroup) -> ReportVerdict | Exception:
        finding = group.finding
        assert finding
        fields = {"submission_hash": group.check.receipt.submission_hash, **finding.judgement._asdict()}
        fields |= {"statistics": finding.statistics, "rounding": finding.rounding}
        try:
            return (self._refuse if group.refused else self._accept)(group, finding, fields)
        except Exception as error:
            return error

    def _refuse(self, group: OpenGroup, finding: Examination, fields: dict[str, Any]) -> ReportVerdict:
        _abandon_grade(group)
        verdict = Verdict(**fields, culprits=self._find_culprits(finding))
        if verdict.outcome == Outcome.REJECT:
            return self._sign(verdict)
        if self.shadow:
            # A signed fraud verdict is a vote that anyone could take to the chain.
            verdict = verdict.model_copy(update={"outcome": Outcome.REJECT, "detail": f"shadow: {verdict.detail}"})
        report, check = self._sign(verdict), group.check
        evidence = Evidence(
            terms=self.terms, submission=check.submission, receipt=check.receipt, verdict=report.verdict
        )
        assignment = check.submission.assignment
        with self.weights.using(assignment.policy_version, assignment.policy_hash) as folder:
            log.info("kept evidence", bundle=str(self.store.keep(evidence, folder)))
        return report

    def _find_culprits(self, finding: Examination) -> tuple[int, ...] | None:
        """No honest validator accepts a sample that holds one of these."""
        rules, prompt_tokens = self.terms.rules, finding.statistics.prompt_tokens
        if not rules.limits:
            return None
        alone = (judge(summarise(prompt_tokens, [each]), rules, finding.rounding) for each in finding.group.replays)
        return tuple(place for place, judgement in enumerate(alone) if judgement.outcome is Outcome.FRAUD) or None

    def _accept(self, group: OpenGroup, finding: Examination, fields: dict[str, Any]) -> ReportVerdict:
        replays = dict(zip(finding.group.completions, finding.group.replays, strict=True))
        values = [
            value
            for place, completion in enumerate(group.completions)
            for value in (replays[place].logprobs if place in replays else [math.nan] * len(completion.tokens))
        ]
        logprobs = pack_logprobs(values)
        fields |= {"tokens": len(values), "logprobs_hash": hash_bytes(logprobs), "sample": group.sample}
        fields |= self._read_rewards(group)
        if group.previous and self.terms.rules.limits:
            fields["staleness"] = self._test_staleness(group.previous, finding, group.check.receipt.signature)
        return self._sign(Verdict(**fields), logprobs)

    def _test_staleness(self, previous: PolicyVersion, finding: Examination, seed: str) -> Staleness | None:
        """No verdict waits for it: the version before may be gone from the relays."""
        try:
            self.load(previous.version, previous.hash)
            return self.replayer.compare(finding.group, seed)
        except (PrimeError, OSError) as error:
            log.warning("could not test against the version before", version=previous.version, cause=str(error))
            return None

    def _read_rewards(self, group: OpenGroup) -> dict[str, Any]:
        rules = self.terms.rules
        zeros = (0.0,) * rules.group_size
        try:
            scores = group.scores.result()
        except RecordFault as fault:
            log.error("a group of episodes cannot be graded", cause=str(fault.__cause__ or fault))
            return {"task_rewards": zeros, "rewards": zeros, "environment_error": str(fault)}
        except RewardError as error:
            if rules.grading is None:  # such a pool's other roles may not know `reward_error`
                raise
            log.error("the run's own reward failed", cause=str(error))
            return {"task_rewards": zeros, "rewards": zeros, "reward_error": error.summary}
        return {
            "task_rewards": scores.rewards,
            "rewards": penalize_lengths(
                scores.rewards, group.rewarded, group.check.target_tokens, rules.length_penalty
            ),
            "reward_parts": scores.parts or None,
        }

    def _sign(self, verdict: Verdict, logprobs: bytes = b"") -> ReportVerdict:
        return ReportVerdict(verdict=sign_verdict(self.key, self.terms.domain, verdict), logprobs=logprobs)


def _abandon_grade(group: OpenGroup) -> None:
    def note_failure(scores: Future[Scores]) -> None:
        if error := scores.exception():
            log.info("grading failed on a group that was not accepted", cause=str(error)[:300])

    if not group.scores.cancel():
        group.scores.add_done_callback(note_failure)
