"""From a check to a signed verdict."""

import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog

from prime_common.environments import Grader, Prompter, RewardError, penalize_length
from prime_common.errors import PrimeError
from prime_common.levels import Level
from prime_common.protocol.base import Hash
from prime_common.protocol.group import Completion, PolicyVersion
from prime_common.protocol.leases import Terms
from prime_common.protocol.limits import Staleness
from prime_common.protocol.messages import Check, ReportVerdict
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from prime_common.protocol.signing import Key, hash_bytes
from prime_common.protocol.structure import open_submission
from prime_common.protocol.verdict import Verdict, sign_verdict
from prime_common.replayer import Examination, Replayer
from prime_validator import metrics
from prime_validator.evidence.bundles import Evidence, EvidenceStore

log = structlog.get_logger()


@dataclass
class Checker:
    """`fetch` gives the folder of a policy version, by its number and hash."""

    key: Key
    terms: Terms
    fetch: Callable[[int, Hash], Path]
    replayer: Replayer
    grader: Grader
    store: EvidenceStore
    shadow: bool = False
    loaded_version: int | None = None
    _prompter: Prompter | None = None
    _levels: dict[str, Level] = field(default_factory=lambda: defaultdict(Level))  # by task type

    def check(self, check: Check) -> ReportVerdict:
        """Any exception is this validator's own fault, and no verdict."""
        assignment = check.submission.assignment
        submission_hash = check.submission.hash(self.terms.domain)
        try:
            completions = open_submission(self.terms, check.submission, check.receipt)
            folder = self._load(assignment.policy_version, assignment.policy_hash)
            level = self._levels[check.problem.task_type]
            finding = self.replayer.examine(assignment.sampling, completions, level=level, closely=check.closely)
        except InvalidSubmission as error:
            reason, detail = error.reason, error.detail[:500]
            return self._sign(
                Verdict(submission_hash=submission_hash, outcome=Outcome.REJECT, reason=reason, detail=detail)
            )
        metrics.TOKENS.inc(finding.statistics.tokens)
        verdict = Verdict(
            submission_hash=submission_hash,
            statistics=finding.statistics,
            rounding=finding.rounding,
            **finding.judgement._asdict(),
        )
        if verdict.outcome == Outcome.ACCEPT:
            return self._accept(verdict, check, completions, finding)
        if verdict.outcome == Outcome.REJECT:
            return self._sign(verdict)
        if self.shadow:
            # A signed fraud verdict is a vote that anyone could take to the chain.
            verdict = verdict.model_copy(update={"outcome": Outcome.REJECT, "detail": f"shadow: {verdict.detail}"})
        report = self._sign(verdict)
        evidence = Evidence(
            terms=self.terms, submission=check.submission, receipt=check.receipt, verdict=report.verdict
        )
        log.info("kept evidence", bundle=str(self.store.keep(evidence, folder)))
        return report

    def _load(self, version: int, policy_hash: Hash) -> Path:
        folder = self.fetch(version, policy_hash)
        self.replayer.load(folder, policy_hash)
        self._prompter = self._prompter or Prompter(folder)  # training never changes the tokenizer
        self.loaded_version = version
        metrics.POLICY_VERSION.set(version)
        return folder

    def _accept(
        self, verdict: Verdict, check: Check, completions: tuple[Completion, ...], finding: Examination
    ) -> ReportVerdict:
        logprobs = struct.pack(f"<{len(finding.logprobs)}f", *finding.logprobs)
        fields: dict[str, Any] = {"tokens": finding.statistics.tokens, "logprobs_hash": hash_bytes(logprobs)}
        if check.previous and self.terms.rules.limits:
            fields["staleness"] = self._test_staleness(check.previous, finding)
        # Validated, because the signature covers the verdict as others will decode it.
        return self._sign(Verdict.model_validate(dict(verdict) | fields | self._grade(check, completions)), logprobs)

    def _test_staleness(self, previous: PolicyVersion, finding: Examination) -> Staleness | None:
        """No verdict waits for it: the version before may be gone from the relays."""
        try:
            return self.replayer.compare_with(self.fetch(previous.version, previous.hash), previous.hash, finding.group)
        except (PrimeError, OSError) as error:
            log.warning("could not test against the version before", version=previous.version, cause=str(error))
            return None

    def _grade(self, check: Check, completions: tuple[Completion, ...]) -> dict[str, Any]:
        assert self._prompter
        rules, token_ids = self.terms.rules, [completion.tokens for completion in completions]
        replies = self._prompter.replies(check.submission.assignment.sampling, token_ids)
        try:
            scores = self.grader.score(check.problem, replies, token_ids)
        except RewardError as error:
            if rules.grading is None:  # such a pool's other roles may not know `reward_error`
                raise
            log.error("the run's own reward failed", cause=str(error))
            zeros = (0.0,) * len(completions)
            return {"task_rewards": zeros, "rewards": zeros, "reward_error": error.summary}
        return {
            "task_rewards": scores.rewards,
            "rewards": tuple(
                penalize_length(reward, len(tokens), check.target_tokens, rules.length_penalty)
                for reward, tokens in zip(scores.rewards, token_ids, strict=True)
            ),
            "reward_parts": scores.parts or None,
        }

    def _sign(self, verdict: Verdict, logprobs: bytes = b"") -> ReportVerdict:
        return ReportVerdict(verdict=sign_verdict(self.key, self.terms.domain, verdict), logprobs=logprobs)
