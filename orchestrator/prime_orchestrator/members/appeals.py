"""Appeals that nodes have signed, which the orchestrator's key sends for them. No request waits for the chain."""

from dataclasses import dataclass

import structlog

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol.base import Signature
from prime_common.protocol.messages import RefusalCode, RelayAppeal
from prime_common.protocol.signing import Key
from prime_contracts.client import Chain
from prime_contracts.errors import Reverted
from prime_contracts.records import CaseStatus, Node

log = structlog.get_logger()


@dataclass
class _Appeal:
    signature: Signature
    refusal: tuple[RefusalCode, str] | None = None  # why the last try failed


class Appeals:
    """Kept in memory only, because a node repeats its request until the chain shows the appeal."""

    def __init__(self, chain: Chain, key: Key) -> None:
        self._chain, self._key = chain, key
        self._waiting: dict[int, _Appeal] = {}

    def take(self, node: Node, request: RelayAppeal) -> None:
        """The operator pays the gas, but only for a node's own case. A repeat is told why the last try failed."""
        if request.case_id != node.open_case:
            raise Refused(RefusalCode.UNAVAILABLE, "The orchestrator does not see that case against this node yet.")
        appeal = self._waiting.get(request.case_id)
        if appeal is None or appeal.signature != request.signature:
            self._waiting[request.case_id] = _Appeal(request.signature)
        elif appeal.refusal:
            raise Refused(*appeal.refusal)

    def relay_appeals(self) -> None:
        """The oldest case first, since its deadline is the nearest. One that fails does not keep back the next."""
        fault: Exception | None = None
        for case_id, appeal in sorted(self._waiting.copy().items()):
            try:
                if (case := self._chain.case(case_id)) is not None and case.status is CaseStatus.OPEN:
                    self._chain.relay_appeal(self._key, case_id, appeal.signature)
                    log.info("appeal relayed", case=case_id, node=case.node)
                del self._waiting[case_id]
            except Reverted as error:
                appeal.refusal = RefusalCode.INVALID, str(error)
            except (PrimeError, OSError) as error:
                appeal.refusal, fault = (RefusalCode.UNAVAILABLE, "The orchestrator could not send the appeal."), error
        if fault:
            raise fault
