"""The daemon: asks for a job, replays it, and reports."""

import gc
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from prime_common.environments import Grader
from prime_common.environments.episodes.opening import EnvironmentCode
from prime_common.environments.pinning import check_plug_ins
from prime_common.environments.rewards.code import RewardCode
from prime_common.environments.tools.calling import describe_tools
from prime_common.environments.tools.code import ToolCode
from prime_common.errors import Cancelled, PrimeError, TooNew
from prime_common.p2p.client import Link, Refused
from prime_common.protocol.base import Hash
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.judging import slashing_faults
from prime_common.protocol.leases import MAX_PACE_SECONDS, Terms
from prime_common.protocol.messages import Check, GetRules, RefusalCode, ReportVerdict, RequestJob, ReturnCheck
from prime_common.protocol.rules import Grading
from prime_common.protocol.signing import Key
from prime_common.replayer import Replayer
from prime_common.runtime.files import own_folder
from prime_common.runtime.metrics import WEI_PER_ETH, watch_disk
from prime_common.runtime.retrying import wait_for
from prime_common.shardcast import Follower, Unavailable, fetch_document
from prime_contracts.client import Chain
from prime_contracts.errors import ChainUnavailable
from prime_contracts.following import PoolFollower
from prime_contracts.pool_terms import read_terms, with_keys
from prime_contracts.records import Pool
from prime_validator import metrics
from prime_validator.evidence.accusing import accuse, release_checkpoints
from prime_validator.evidence.bundles import EvidenceStore
from prime_validator.pulse import pulse
from prime_validator.sidecars import find_sidecars
from prime_validator.verdicts import Checker

log = structlog.get_logger()

_CHECKS_PER_JOB = 4
_NEXT_RUN_SECONDS = 0.5
_TIDY_SECONDS = 600


def validate(
    key: Key,
    chain: Chain,
    pool_id: int | None,
    state_dir: Path,
    devices: Sequence[str],
    stop: threading.Event,
    shadow: bool = False,
) -> None:
    """Runs until `stop` is set, through one run of the pool after another."""
    with ExitStack() as stack, suppress(Cancelled):
        stack.enter_context(own_folder(state_dir))
        watch_disk(state_dir)
        pool = wait_for("the chain", lambda: _admitted_pool(chain, key, pool_id), ChainUnavailable, stop)
        latest = chain.follow_pool(pool)
        link = stack.enter_context(Link(key, latest.orchestrator, lambda: latest().endpoints))
        _Validator(key, chain, latest, link, state_dir, devices, stop, shadow).follow_runs()


@dataclass
class _Validator:
    key: Key
    chain: Chain
    latest: PoolFollower
    link: Link
    state_dir: Path
    devices: Sequence[str]
    stop: threading.Event
    shadow: bool

    def follow_runs(self) -> None:
        """It serves the run that the orchestrator does, which may still be settling one before the chain's newest."""
        while True:
            self._serve(wait_for("the pool's run", self._read_terms, Unavailable, self.stop))
            gc.collect()  # the last run's model must leave the device before the next one's is loaded
            self.stop.wait(_NEXT_RUN_SECONDS)

    def _read_terms(self) -> Terms:
        if (reply := self.link.call_until(GetRules(), self.stop)) is None:
            raise Cancelled
        pool, documents = self.latest(), {each.hash(): each.encode() for each in (reply.rules, reply.charter) if each}
        if pool.run_hash not in documents:
            raise PrimeError(f"The orchestrator's rules are not those of pool {pool.id} on chain. Tell its operator.")
        try:
            return read_terms(self.chain, pool, reply.rules.hash(), documents.__getitem__)
        except PrimeError as error:
            if pool.steward is None or isinstance(error, TooNew):
                raise
            raise Unavailable(str(error)) from None  # the pool's next run may be a sound one

    def _serve(self, terms: Terms) -> None:
        """Until it is stopped, or the orchestrator serves another run. Nothing but the evidence outlasts the run."""
        rules, stop = terms.rules, self.stop
        if rules.slash_bps and (faults := slashing_faults(rules)):
            log.warning("this run's rules allow no fraud verdict", causes=faults)

        def relays() -> list[str]:
            return terms.weight_relays(self.latest().relays)

        with ExitStack() as stack:
            # Where the environment is not replayed, the rewards are the operator's, and none of its code runs here.
            grading = None if rules.episodes and not rules.episodes.replayed else rules.grading
            code = _fetch_code(grading, relays, stop)._replace(sidecars=find_sidecars(rules, self.state_dir))
            grader = stack.enter_context(Grader(code.rewards))
            grader.check_ready(grading.plug_ins if grading else ())
            ahead = stack.enter_context(ThreadPoolExecutor(1, "fetch-ahead"))
            # Closing it ends a download, which the executor would otherwise wait for.
            weights = Follower(self._clear_cache(terms), relays, rules.publisher, rules.max_lag + 2, stop)
            stack.enter_context(weights)
            store = EvidenceStore(self.state_dir / "evidence")
            checker = Checker(self.key, terms, weights, Replayer(rules, self.devices), grader, store, self.shadow, code)
            stack.callback(checker.close)
            stack.enter_context(pulse(self.link))
            setup = {"address": self.key.address, "devices": list(self.devices), "shadow": self.shadow}
            log.info("validating", pool=terms.pool_id, rules=rules.hash(), **setup)
            _Loop(self.key, self.chain, self.latest, self.link, checker, store, weights, ahead, stop, self.shadow).run()

    def _clear_cache(self, terms: Terms) -> Path:
        """A folder for this run's weights, whose versions have the same numbers as those of any other."""
        if terms.rules_hash is None:
            return self.state_dir / "weights"
        folder = self.state_dir / "runs" / terms.rules_hash
        for other in set(folder.parent.glob("0x*")) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        return folder


def _fetch_code(grading: Grading | None, relays: Callable[[], Sequence[str]], stop: threading.Event) -> EnvironmentCode:
    """Exactly the code that the rules name."""
    if grading is None:
        return EnvironmentCode()
    check_plug_ins(grading)

    def fetch(what: str, name: Hash) -> bytes:
        return wait_for(what, lambda: fetch_document(relays(), name), Unavailable, stop)

    tools = rewards = None
    if grading.rewards:
        rewards = RewardCode.decode(fetch("the reward functions", grading.rewards), "The pool's reward code")
    if grading.tools:
        tools = ToolCode.decode(fetch("the tools", grading.tools), "The pool's tool code")
        describe_tools(tools)  # a missing sandbox or package shows now, and not at every check
    code = EnvironmentCode(tools, rewards)
    code.check(grading.model_copy(update={"verifiers": None}))  # which no relay serves
    return code


def _admitted_pool(chain: Chain, key: Key, pool_id: int | None) -> Pool:
    pool = chain.choose_pool(pool_id)
    standing = chain.validator(pool.id, key.address)
    if standing is None or not standing.can_vote(pool):
        raise PrimeError(
            f"{key.address} is not an admitted and bonded validator of pool {pool.id}. "
            "See: prime-contracts validator --help"
        )
    return pool


@dataclass
class _Loop:
    key: Key
    chain: Chain
    latest: PoolFollower
    link: Link
    checker: Checker
    store: EvidenceStore
    weights: Follower
    ahead: ThreadPoolExecutor
    stop: threading.Event
    shadow: bool
    _fetching: Future[bool] | None = None
    _fetched: PolicyVersion | None = None
    _tidy_at: float = 0

    def run(self) -> None:
        while job := self.link.call_until(
            RequestJob(capacity=_CHECKS_PER_JOB, loaded_version=self.checker.loaded_version, pulses=True), self.stop
        ):
            metrics.JOBS.inc()
            if job.accusation and not self.shadow:
                accuse(self.chain, self.key, self.store, job.accusation)
            if job.rules_hash != self.checker.terms.rules_hash:
                return  # its checks are offered again
            self.checker.terms = with_keys(self.checker.terms, self.latest.last)
            self._fetch_ahead(job.policy)
            self._check(job.checks)
            self._tidy()
            if not job.checks:
                self._load_ahead(job.policy)
                self.stop.wait(min(max(job.retry_seconds, 0.05), MAX_PACE_SECONDS))

    def _check(self, checks: Sequence[Check]) -> None:
        started = time.monotonic()
        for check, report in self.checker.check_job(checks):
            self._send(self._answer(check, report, time.monotonic() - started))
            if self.stop.is_set():
                return
            started = time.monotonic()

    def _answer(self, check: Check, report: ReportVerdict | Exception, seconds: float) -> ReportVerdict | ReturnCheck:
        submission_hash = check.submission.hash(self.chain.domain)
        if isinstance(report, Exception):
            unexpected = None if isinstance(report, PrimeError | OSError) else report
            log.warning("returning a check", submission=submission_hash, cause=str(report), exc_info=unexpected)
            metrics.RETURNED.inc()
            return ReturnCheck(submission_hash=submission_hash, cause=(str(report) or type(report).__name__)[:500])
        verdict = report.verdict.verdict
        metrics.CHECK_SECONDS.observe(seconds)
        metrics.VERDICTS.labels(verdict.outcome, verdict.reason or "").inc()
        log.info(
            "verdict",
            outcome=verdict.outcome.value,
            detail=verdict.detail,
            sample=verdict.sample,
            node=check.submission.assignment.node,
            submission=submission_hash,
            seconds=round(seconds, 2),
        )
        return report

    def _send(self, answer: ReportVerdict | ReturnCheck) -> None:
        try:
            self.link.call_until(answer, self.stop)
        except Refused as refused:
            if refused.code == RefusalCode.UPGRADE:
                raise
            # Usually the check took too long and has gone to another validator.
            log.warning("the orchestrator did not take an answer", cause=refused.detail)
            self.stop.wait(1)

    def _fetch_ahead(self, policy: PolicyVersion | None) -> None:
        if policy and policy != self._fetched and (self._fetching is None or self._fetching.done()):
            self._fetched = policy
            self._fetching = self.ahead.submit(self._fetch, policy)

    def _load_ahead(self, policy: PolicyVersion | None) -> None:
        """The first load is the only slow one, and a run's first batch would wait for it."""
        is_here = policy == self._fetched and self._fetching and self._fetching.done() and self._fetching.result()
        if policy and is_here and self.checker.loaded_version is None:
            with suppress(PrimeError, OSError):  # the first check loads it again, and names the cause
                self.checker.load(policy.version, policy.hash)

    def _fetch(self, policy: PolicyVersion) -> bool:
        try:
            self.weights.prefetch(policy.version, policy.hash)
        except Exception as error:  # harmless: the first check of that version fetches it again
            expected = isinstance(error, PrimeError | OSError)
            log.warning("could not fetch ahead", version=policy.version, cause=str(error), exc_info=not expected)
            return False
        return True

    def _tidy(self) -> None:
        if time.monotonic() < self._tidy_at:
            return
        self._tidy_at = time.monotonic() + _TIDY_SECONDS
        try:
            release_checkpoints(self.chain, self.store)
            metrics.GAS.set(self.chain.gas_balance(self.key.address) / WEI_PER_ETH)
        except (PrimeError, OSError) as error:
            log.warning("could not free old checkpoints or read the gas balance", cause=str(error))
