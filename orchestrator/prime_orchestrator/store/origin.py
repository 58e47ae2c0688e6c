"""The origin's weights. A trainer publishes them into it, or into a store of its own, from which they are copied."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from enum import StrEnum
from pathlib import Path

import structlog

from prime_common.errors import PrimeError
from prime_common.p2p.frames import Refused
from prime_common.protocol.group import PolicyVersion
from prime_common.protocol.messages import RefusalCode
from prime_common.protocol.rules import Rules
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import Manifest, Store, Unavailable
from prime_common.shardcast.fetching.sources import Sources
from prime_common.shardcast.manifest import (
    BLOCK_BYTES,
    INDEX_PATH,
    Digest,
    digest_of,
    is_published,
)
from prime_common.shardcast.publishing.copying import copy_version, fetch_manifest

log = structlog.get_logger()

PATIENCE_SECONDS = 5  # most deltas arrive in this time, so the trainer need not ask twice
_MEND = "Replace the trainer's origin/ with a copy of the orchestrator's, and start the trainer again."


class Holdup(StrEnum):
    """Why the origin lacks the version that the trainer has announced. These words are public."""

    COPYING = "they are being copied from the trainer"
    NO_URL = "the trainer has another folder, and [orchestrator] trainer_url is not set"
    LINK = "they cannot be fetched from [orchestrator] trainer_url"
    DISK = "the orchestrator cannot store them"
    TOKENIZER = "the orchestrator's tokenizer files are not the model's"


class OtherTokenizer(PrimeError):
    pass


class OriginWeights:
    """One thread at a time calls `require`. The trainer repeats its announcement, and that drives the retries."""

    def __init__(self, plan: RunSettings, rules: Rules, apart: bool) -> None:
        self.holdup: Holdup | None = None
        self._store, self._rules, self._apart = Store(plan.store_path), rules, apart
        self._base_model = plan.base_model_path
        self._listing: tuple[object, Sequence[int]] = (None, ())
        self._stop = threading.Event()
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="origin")
        self._copying: Future[None] | None = None
        self._copied_version: int | None = None
        self._done_bytes = self._total_bytes = 0
        # Read once, as the prompts' tokenizer is.
        self._small_files = _hash_small_files(self._base_model) if apart else {}
        if apart and (newest := self._store.newest()):
            self._check_tokenizer(newest)

    def close(self) -> None:
        self._stop.set()
        self._copier.shutdown()

    def versions(self) -> Sequence[int]:
        """Lists them again only when the index has been replaced, as every change of the store replaces it."""
        try:
            stat = (self._store.path / INDEX_PATH).stat()
        except FileNotFoundError:
            return self._store.versions()
        stamp, listing = (stat.st_ino, stat.st_mtime_ns, stat.st_size), self._listing
        if stamp != listing[0]:
            self._listing = listing = stamp, self._store.versions()
        return listing[1]

    def require(self, policy: PolicyVersion, store_id: Digest | None, url: str | None) -> bool:
        """Returns once the origin can serve that version, or else refuses. True if it came from a trainer's `url`."""
        if self._copying is None and self._lacks(policy, store_id):
            if not url:
                raise self._hold_up(Holdup.NO_URL, f"The origin lacks version {policy.version}: {Holdup.NO_URL}.")
            self._copying = self._copier.submit(self._copy, policy, store_id, url)
        if copying := self._copying:
            if wait([copying], PATIENCE_SECONDS).not_done:
                self.holdup, share = Holdup.COPYING, self._done_bytes * 10 // max(self._total_bytes, 1)
                raise Refused(RefusalCode.UNAVAILABLE, f"It is copying version {policy.version} ({10 * share}% done).")
            self._copying = None
            try:
                copying.result()
            except OtherTokenizer as error:
                raise self._hold_up(Holdup.TOKENIZER, str(error)) from None
            except Unavailable as error:
                advice = "Check [orchestrator] trainer_url against [trainer] origin_host and origin_port."
                raise self._hold_up(Holdup.LINK, f"{error} {advice} An island needs only a route to it.") from None
            except OSError as error:
                raise self._hold_up(Holdup.DISK, f"Cannot store version {policy.version}: {error.strerror}.") from None
            return self.require(policy, store_id, url)  # that copy may have been of an earlier announcement
        self.holdup = None
        return self._copied_version == policy.version

    def _lacks(self, policy: PolicyVersion, store_id: Digest | None) -> bool:
        versions = self._store.versions()
        if (newest := self._store.newest()) and store_id not in (None, newest.store_id):
            raise Refused(RefusalCode.INVALID, f"The trainer's store is not the one that this run began with. {_MEND}")
        if newest and newest.version > policy.version:
            finding = f"The trainer is at version {policy.version}, and the run at version {newest.version}."
            raise Refused(RefusalCode.INVALID, f"{finding} {_MEND}")
        if not newest or newest.version < policy.version:
            return True
        if newest.content_hash != policy.hash:
            raise Refused(RefusalCode.INVALID, f"Version {policy.version} was published with other weights. {_MEND}")
        # A publisher that shares the folder mends a broken chain itself, by publishing its next version in full.
        return self._apart and not set(range(newest.full_version, newest.version)) <= set(versions)

    def _hold_up(self, holdup: Holdup, cause: str) -> Refused:
        if holdup is not self.holdup:
            log.error("no new version is leased, because the origin lacks its weights", cause=cause)
        self.holdup = holdup
        return Refused(RefusalCode.UNAVAILABLE, cause)

    def _copy(self, policy: PolicyVersion, store_id: Digest | None, url: str) -> None:
        """Oldest first, so that a listed version is never without the ones that it is rebuilt from."""
        with closing(Sources(self._stop)) as sources:
            sources.use([url])

            def fetch(version: int) -> Manifest:
                return fetch_manifest(sources, version, self._rules.publisher, store_id)

            if (newest := fetch(policy.version)).content_hash != policy.hash:
                raise Unavailable(f"{url} has other weights for version {policy.version} than were announced.")
            self._check_tokenizer(newest)
            if (code := self._rules.grading and self._rules.grading.rewards) and not self._store.document(code):
                self._store.put_document(sources.document(code))
            lacking = sorted(set(range(newest.full_version, newest.version + 1)) - set(self._store.versions()))
            manifests = [newest if version == newest.version else fetch(version) for version in lacking]
            self._done_bytes, self._total_bytes = 0, sum(shard.size for each in manifests for shard in each.shards())
            for manifest in manifests:
                self._check_base(manifest)
                copy_version(self._store, sources, manifest, self._count)
        self._copied_version = policy.version
        log.info("copied weights from the trainer", version=policy.version, bytes=self._done_bytes)

    def _check_base(self, manifest: Manifest) -> None:
        """After a restore, islands may hold two lines of versions. Workers could not rebuild a mix of them."""
        before = self._store.manifest(manifest.version - 1) if manifest.version > manifest.full_version else None
        if before and manifest.delta and manifest.delta.base != before.content_hash:
            finding = f"Version {manifest.version} follows other weights than the pool's version {before.version}."
            raise Refused(RefusalCode.INVALID, f"{finding} {_MEND}")

    def _count(self, size: int) -> None:
        self._done_bytes += size

    def _check_tokenizer(self, manifest: Manifest) -> None:
        theirs = {file.name: file.digests for file in manifest.files if _is_small(file.name)}
        if names := sorted({name for name, _ in theirs.items() ^ self._small_files.items()}):
            raise OtherTokenizer(
                f"{self._base_model} differs from the trainer's base-model/ in {', '.join(names)}. "
                "Copy all of that folder but its .safetensors files, and start the orchestrator again."
            )


def _is_small(name: str) -> bool:
    return is_published(name) and not name.endswith(".safetensors")


def _hash_small_files(folder: Path) -> dict[str, tuple[Digest, ...]]:
    """As a manifest does."""
    contents = {path.name: path.read_bytes() for path in folder.glob("*") if _is_small(path.name)}
    return {
        name: tuple(digest_of(data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES))
        for name, data in contents.items()
    }
