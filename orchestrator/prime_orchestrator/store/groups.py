"""Payloads and log-probabilities, which can be megabytes a group. The database holds only their hashes."""

import errno
import shutil
from contextlib import suppress
from pathlib import Path

from prime_common.errors import PrimeError
from prime_common.protocol.base import Hash
from prime_common.protocol.signing import hash_bytes
from prime_common.protocol.work import SignedAssignment, Submission
from prime_common.runtime.files import sync_folder, write_atomically
from prime_orchestrator.store.tables import SubmissionRow


class LostFile(PrimeError):
    """It is missing or damaged, so trying again will not help."""


class GroupFiles:
    """A folder for each submission, and in it files that are named by their content's hash.

    Write a file before the transaction that names it commits. A crash between leaves a file that nothing reads.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, submission: Hash, data: bytes) -> Hash:
        name = hash_bytes(data)
        new = [folder for folder in (self.folder, self.folder / submission) if not folder.is_dir()]
        write_atomically(self.folder / submission / name, data)
        for folder in new:
            sync_folder(folder.parent)
        return name

    def has(self, submission: Hash, name: Hash | None) -> bool:
        return name is not None and (self.folder / submission / name).is_file()

    def read(self, submission: Hash, name: Hash | None) -> bytes:
        if name is None or not self.has(submission, name):
            raise LostFile(f"A file of submission {submission} is missing from {self.folder}.")
        path = self.folder / submission / name
        try:
            data = path.read_bytes()
        except OSError as error:
            if error.errno != errno.EIO:  # such as a wrong owner, or too many open files: no work is given up for those
                raise
            raise LostFile(f"{path} cannot be read ({error.strerror}).") from None
        if hash_bytes(data) != name:
            raise LostFile(f"{path} is damaged.")
        return data

    def has_payload(self, row: SubmissionRow) -> bool:
        try:
            self.read(row.hash, row.payload_hash)
        except LostFile:
            return False
        return True

    def read_submission(self, row: SubmissionRow) -> Submission:
        payload, lease = self.read(row.hash, row.payload_hash), SignedAssignment.decode(row.lease.document or b"")
        assert row.signature
        return Submission(lease=lease, payload=payload, signature=row.signature)

    def drop(self, submission: Hash) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder / submission)
