"""The trainer's SHARDCAST store: publishing a version once, and getting one back as a folder."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from prime_common.errors import PrimeError
from prime_common.protocol.base import Document
from prime_common.protocol.group import PolicyVersion, Reference
from prime_common.protocol.messages import AnnouncePolicy
from prime_common.protocol.signing import Key
from prime_common.runtime.files import write_atomically
from prime_common.runtime.run import RunSettings
from prime_common.shardcast import Client, Manifest, Store, content_hash, serve
from prime_common.shardcast.fetching.sources import Sources
from prime_common.shardcast.publishing.copying import follow_store
from prime_trainer.tensor_places import locate_tensors

if TYPE_CHECKING:
    from torch import Tensor

_RESTAGE = "Nothing is published. Delete that folder, which is only a working copy, and start again."


class Note(Document):
    """What an announcement needs besides the manifest. It is saved before its version is published."""

    format: Literal[1] = 1
    reference: Reference
    seconds: float = 0


class Origin:
    def __init__(self, run: RunSettings) -> None:
        self._run = run
        self._store = Store(run.store_path)
        self._notes = run.dir / "trainer" / "versions"
        self._staging = run.dir / "trainer" / "staging"

    def newest(self) -> Manifest:
        if (manifest := self._store.newest()) is None:
            raise PrimeError(f"{self._store.path} has no version. Publish one: prime-trainer prepare --config FILE")
        return manifest

    def has_note(self, version: int) -> bool:
        return (self._notes / f"{version}.json").is_file()

    def prune(self) -> None:
        """Only for a store that is not the orchestrator's. What is left can still fill an empty origin."""
        self._store.prune(1)

    def write_note(self, version: int, note: Note) -> None:
        write_atomically(self._notes / f"{version}.json", note.encode())

    def follow(self, sources: Sources) -> None:
        """Takes the versions that other islands have published, in place of any of its own that differ."""

        def forget_notes(first: int) -> None:
            for path in self._notes.glob("*.json"):
                if int(path.stem) >= first:
                    path.unlink()

        follow_store(self._store, sources, self._run.read_rules().publisher, forget_notes)

    def adopt(self, note: Note) -> None:
        """For staged weights that another island has already published, as the newest version."""
        if content_hash(self._staging) != (newest := self.newest()).content_hash:
            raise PrimeError(
                f"Other islands published version {newest.version} while this one was cut off. "
                "Start it again, and it goes on from there."
            )
        self.write_note(newest.version, note)

    def announcement(self, checkpoint_step: int, data_digest: str) -> AnnouncePolicy:
        manifest = self.newest()
        path = self._notes / f"{manifest.version}.json"
        note = Note.decode(path.read_bytes(), str(path))
        reference = note.reference
        if self._run.read_rules().limits is None:  # the pool may have workers of 0.1.0, which refuse unknown fields
            reference = reference.model_copy(update={"logits": None})
        return AnnouncePolicy(
            policy=PolicyVersion(version=manifest.version, hash=manifest.content_hash, reference=reference),
            checkpoint_step=checkpoint_step,
            seconds=note.seconds,
            weights_bytes_sent=manifest.update_bytes,
            weights_bytes_full=manifest.full_bytes,
            store_id=manifest.store_id,
            data_digest=data_digest,
        )

    def stage(self, weights: Iterable[tuple[str, "Tensor"]]) -> Path:
        """Writes bf16 weights over a copy of the base model, so every version has the same layout and small deltas."""
        import torch

        from prime_common.policy.loading.folder import HEAD, draft_prefixes, is_derived, is_fixed, weight_files

        if not self._staging.is_dir():
            _copy_whole(self._run.base_model_path, self._staging)
        # The weights are all written anew. The other files are too, so that a damaged one is never signed.
        for path in self._run.base_model_path.iterdir():
            if path.is_file() and path.suffix != ".safetensors" and not path.name.startswith("."):
                shutil.copyfile(path, self._staging / path.name)
        places, drafts = locate_tensors(weight_files(self._staging)), draft_prefixes(self._staging)
        for name, place in locate_tensors(weight_files(self._run.base_model_path)).items():
            if is_fixed(name) or name.startswith(drafts):  # never trained
                if (target := places.pop(name, None)) is None or target[1:] != place[1:]:
                    raise PrimeError(f"{self._staging} does not have the base model's {name}. {_RESTAGE}")
                with place.path.open("rb") as source:
                    source.seek(place.offset)
                    target.write(source.read(place.size))
        places = {name: place for name, place in places.items() if place.dtype == "BF16"}
        for name, weight in weights:
            if is_fixed(name):
                continue
            if name == HEAD and name not in places:
                continue  # tied to the embeddings, or the model would not have loaded
            if (target := places.pop(name, None)) is None or target.shape != list(weight.shape):
                raise PrimeError(f"{self._staging} has no bf16 weight {name} of shape {list(weight.shape)}. {_RESTAGE}")
            target.write(weight.bfloat16().cpu().contiguous().view(torch.int16).numpy().data)
        if stale := [name for name in places if not is_derived(name)]:
            raise PrimeError(f"{self._staging} has a weight {stale[0]} that the trainer does not. {_RESTAGE}")
        return self._staging

    def publish(self, version: int, note: Note, key: Key) -> Manifest:
        """Publishes the staged weights."""
        if (newest := self.newest().version) != version - 1:
            raise PrimeError(f"{self._store.path} is at version {newest}, not {version - 1}. Is another trainer on it?")
        self.write_note(version, note)
        return self._store.publish(self._staging, key)

    def export(self, version: int, folder: Path, replace: bool = False) -> Manifest:
        """Writes exactly the published files of a version."""
        if (manifest := self._store.manifest(version)) is None:
            kept = ", ".join(map(str, self._store.versions())) or "none"
            raise PrimeError(f"{self._store.path} has no version {version}. It has: {kept}.")
        if folder.exists() and not replace and (not folder.is_dir() or any(folder.iterdir())):
            raise PrimeError(f"{folder} already exists. Choose a new or empty folder.")
        local = self._staging if version else self._run.base_model_path
        if not (local.is_dir() and _copy_whole(local, folder, manifest.content_hash)):
            with (
                tempfile.TemporaryDirectory(dir=self._run.dir, prefix=".export.") as cache,
                serve(self._store.path) as server,
                Client(Path(cache), [server.url], self._run.read_rules().publisher) as client,
            ):
                _copy_whole(client.fetch(version, manifest.content_hash, wait_seconds=1), folder)
        return manifest


def _copy_whole(source: Path, folder: Path, expected_hash: str | None = None) -> bool:
    """The folder appears whole or not at all. The copy is checked, since a trainer may be writing the source."""
    draft = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        shutil.copytree(source, draft, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns(".*"))
        if expected_hash and content_hash(draft) != expected_hash:
            return False
        if folder.exists():
            shutil.rmtree(folder)
        draft.rename(folder)
        return True
    finally:
        shutil.rmtree(draft, ignore_errors=True)
