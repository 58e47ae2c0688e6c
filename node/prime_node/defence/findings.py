"""What the node made of a case, as a file that its owner can read and pass on."""

from typing import Literal

import structlog

from prime_common.errors import PrimeError
from prime_common.protocol.base import Count, Document, Hash, Signature
from prime_contracts.records import Case
from prime_node.state.folder import StateFolder

log = structlog.get_logger()


class Finding(Document):
    """With a signature it is an appeal, which anyone can send to the chain."""

    format: Literal[1] = 1
    case_id: Count
    submission_hash: Hash
    replay: Literal["running", "disagrees", "agrees", "impossible"] | None = None  # None until it begins
    detail: str = ""
    signature: Signature | None = None

    def relay_command(self) -> str | None:
        if self.signature is None:
            return None
        return f"prime-worker appeal --case {self.case_id} --signature {self.signature} --wallet ANY_WALLET_WITH_GAS"


def read_finding(state: StateFolder, case: Case) -> Finding | None:
    path = state.appeal_path(case.id)
    try:
        finding = Finding.decode(path.read_bytes(), str(path))
    except (OSError, PrimeError) as error:
        if not isinstance(error, FileNotFoundError):
            log.warning("cannot read the finding", case=case.id, cause=str(error))
        return None
    # After a reorganisation the same number can name another case.
    return finding if finding.submission_hash == case.submission_hash else None
