"""The daemon's answer to a case: appeal at once, then replay the submission for the owner to see."""

import threading
from collections.abc import Sequence
from typing import Literal

import structlog

from prime_common import policy
from prime_common.errors import PrimeError
from prime_common.p2p.client import Link
from prime_common.protocol.judging import Judgement
from prime_common.protocol.messages import RelayAppeal
from prime_common.protocol.payload import decode_payload
from prime_common.protocol.reasons import InvalidSubmission, Outcome
from prime_common.protocol.rules import Rules
from prime_common.protocol.signing import Key
from prime_common.protocol.work import Submission
from prime_common.runtime.files import write_atomically
from prime_common.text import printable
from prime_contracts.client import Chain
from prime_contracts.records import Case, CaseStatus
from prime_node.defence.findings import Finding, read_finding
from prime_node.state.folder import StateFolder
from prime_node.work.weights import Weights

log = structlog.get_logger()


def replay_submission(submission: Submission, rules: Rules, weights: Weights, gpus: Sequence[int] | None) -> Judgement:
    """Judges the submission with the validators' own code."""
    from prime_common.replayer import Replayer  # imports torch

    assignment = submission.assignment
    replayer = Replayer(rules, policy.choose_devices(gpus))
    try:
        completions = decode_payload(submission.payload, assignment.sampling, rules.model)
        with weights.using(assignment.policy_version, assignment.policy_hash) as folder:
            replayer.load(folder, assignment.policy_hash)
            return replayer.examine(assignment.sampling, completions).judgement
    except InvalidSubmission as invalid:
        return Judgement(Outcome.REJECT, invalid.reason, invalid.detail)


class Defence:
    """Appeals every case, whatever a replay says: an operator can publish weights on which honest work looks false.

    That includes a submission of which the node has no record. Its key may be stolen, but its ledger may as well have
    been lost or pruned, and a lost appeal costs only the bond.

    `begin` and `conclude` run on the engine's thread, and `press` beside it.
    """

    def __init__(self, chain: Chain, link: Link, key: Key, state: StateFolder, auto_appeal: bool) -> None:
        self._chain, self._link, self._key, self._state = chain, link, key, state
        self._auto_appeal = auto_appeal
        self._finding: Finding | None = None
        self._lock = threading.Lock()

    def wants_replay(self, case: Case) -> bool:
        # A replay can run out of memory and end the process, so it waits until the appeal is on chain.
        waits = case.status is CaseStatus.OPEN and self._auto_appeal
        return not waits and self._find(case).replay in (None, "running")

    def begin(self, case: Case) -> bool:
        """True if the caller should now replay the case's submission."""
        if not self.wants_replay(case):
            return False
        with self._lock:
            finding = self._find(case)
            if finding.replay is None:
                self._save(finding.model_copy(update={"replay": "running"}))
                return True
        if finding.replay == "running":
            # That replay may have crashed the process, and another try could crash it again.
            self.conclude(case, "An earlier replay ended with its process.")
        return False

    def conclude(self, case: Case, outcome: Judgement | str) -> None:
        """Takes the replay's judgement, or the reason why there is none. The first conclusion stands."""
        replay: Literal["disagrees", "agrees", "impossible"]
        if isinstance(outcome, str):
            replay, detail = "impossible", printable(outcome[:500])
        else:
            replay = "agrees" if outcome.outcome is Outcome.FRAUD else "disagrees"
            detail = f"The node's own verdict is {outcome.outcome}. {outcome.detail}".strip()
        with self._lock:
            finding = self._find(case)
            if finding.replay in (None, "running"):
                log.warning("case replayed", case=case.id, replay=replay, detail=detail)
                self._save(finding.model_copy(update={"replay": replay, "detail": detail}))

    def press(self, case: Case) -> None:
        """Signs and sends the appeal. Repeat it until the chain shows the appeal."""
        if not self._auto_appeal or case.status is not CaseStatus.OPEN or case.deadline <= self._chain.time():
            return
        signature = self._find(case).signature or self._chain.sign_appeal(self._key, case.id)
        with self._lock:
            if (finding := self._find(case)).signature is None:
                self._save(finding := finding.model_copy(update={"signature": signature}))
                log.warning("appeal signed", case=case.id, relay_with=finding.relay_command())
        try:
            if self._chain.gas_balance(self._key.address):
                self._chain.relay_appeal(self._key, case.id, signature)
                return
        except (PrimeError, OSError) as error:  # such as a full disk, which does not hinder the orchestrator's relay
            log.warning("the node key could not send the appeal", case=case.id, cause=str(error))
        self._link.call(RelayAppeal(case_id=case.id, signature=signature))

    def _find(self, case: Case) -> Finding:
        known = self._finding
        if known and (known.case_id, known.submission_hash) == (case.id, case.submission_hash):
            return known
        return read_finding(self._state, case) or Finding(case_id=case.id, submission_hash=case.submission_hash)

    def _save(self, finding: Finding) -> None:
        """Also in memory, so that a full disk does not cost the appeal."""
        self._finding = finding
        try:
            write_atomically(self._state.appeal_path(finding.case_id), finding.model_dump_json(indent=2).encode())
        except OSError as error:
            log.warning("cannot save the finding", case=finding.case_id, cause=error.strerror)
