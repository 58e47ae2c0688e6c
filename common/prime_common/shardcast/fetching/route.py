"""The way to a version that downloads the fewest bytes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from prime_common.protocol.base import Hash
from prime_common.shardcast.errors import Unavailable
from prime_common.shardcast.manifest import Manifest, Shard


@dataclass(frozen=True)
class Route:
    base: Manifest
    base_is_cached: bool
    steps: tuple[Manifest, ...]  # the versions whose deltas apply, in order
    size: int
    backwards: bool = False

    @property
    def shards(self) -> list[tuple[int, Shard]]:
        return delta_shards(self.steps)

    def stepping_stone(self, target: Manifest) -> Hash | None:
        """The base, if it is downloaded only to reach the target."""
        base = self.base.content_hash
        return None if self.base_is_cached or base == target.content_hash else base


def delta_shards(steps: Iterable[Manifest]) -> list[tuple[int, Shard]]:
    """Each with its version."""
    return [(step.version, shard) for step in steps if step.delta for shard in step.delta.shards]


def cheapest_route(
    target: Manifest,
    cached: Mapping[Hash, Manifest],
    drafted_bytes: Mapping[Hash, int],
    parent_of: Callable[[Manifest], Manifest],
    pruned: Collection[int],
    missing_bytes: Callable[[Manifest], int],
) -> Route:
    """Starts from a cached version, older or newer, or from a full checkpoint.

    `parent_of` may raise Unavailable. `missing_bytes` gives what is left to download of a version's delta.
    """
    routes: list[Route] = []

    def best() -> float:
        return min((route.size for route in routes), default=float("inf"))

    def walk(manifest: Manifest) -> Iterator[tuple[tuple[Manifest, ...], Hash, int]]:
        """Ever longer runs of deltas that end at `manifest`, each with its base and its size."""
        steps: tuple[Manifest, ...] = ()
        size = 0
        while manifest.delta and manifest.version not in pruned and (size := size + missing_bytes(manifest)) < best():
            steps = (manifest, *steps)
            yield steps, manifest.delta.base, size
            manifest = parent_of(manifest)

    def add_full(base: Manifest, steps: tuple[Manifest, ...], size: int) -> None:
        missing = base.full_bytes - drafted_bytes.get(base.content_hash, 0)
        routes.append(Route(base, False, steps, size + missing))

    if target.is_full:
        add_full(target, (), 0)

    if newer := [manifest for manifest in cached.values() if manifest.version > target.version]:
        nearest = min(newer, key=lambda manifest: manifest.version)
        with suppress(Unavailable):
            for steps, base, size in walk(nearest):
                if base == target.content_hash:
                    routes.append(Route(nearest, True, steps[::-1], size, backwards=True))
                if base == target.content_hash or steps[0].version <= target.version + 1 or size > target.full_bytes:
                    break

    # A start older than the last full checkpoint can be cheaper only if some of it is already on this disk.
    look_further = bool(drafted_bytes) or any(manifest.version < target.version for manifest in cached.values())
    try:
        for steps, base, size in walk(target):
            if base in cached:
                routes.append(Route(cached[base], True, steps, size))
                break
            if steps[0].version <= target.full_version and not look_further:
                break
            promising = steps[0].version - 1 == target.full_version or base in drafted_bytes
            if promising and (parent := parent_of(steps[0])).is_full:
                add_full(parent, steps, size)
    except Unavailable:
        if not routes:
            raise
    if not routes:
        raise Unavailable(f"The deltas of version {target.version} lead to no full checkpoint.")
    return min(routes, key=lambda route: route.size)
