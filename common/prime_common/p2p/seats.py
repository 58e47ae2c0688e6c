"""Which connections a listener keeps."""

import resource
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from prime_common.protocol.base import Address

log = structlog.get_logger()

MAX_CONNECTIONS = 16_384
MAX_STRANGERS = 4096  # of those. A peer is one until its handshake is over.
CONNECTIONS_PER_PEER = 2
_OTHER_FILES = 512  # for the database, the RPC and the HTTP servers


def connection_limit() -> int:
    """Raises the process's limit on open files, which is often 1,024, as far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = MAX_CONNECTIONS + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return MAX_CONNECTIONS
    files = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    limit = max(files - _OTHER_FILES, files // 2)
    if limit < MAX_CONNECTIONS:
        log.warning("the limit on open files allows few peers: raise it", connections=limit, files_needed=needed)
    return limit


@dataclass(eq=False)
class Seat:
    hang_up: Callable[[], None]
    peer: Address | None = None  # known after the handshake


class Seats:
    """A new connection pushes out the oldest of the same peer, or of a stranger: the old one may have died silently.

    A stranger never pushes out a member.
    """

    def __init__(
        self, limit: int, is_member: Callable[[Address], bool], hosts: Callable[[Address], int] = lambda _: 1
    ) -> None:
        self._limit = limit
        self._is_member, self._hosts = is_member, hosts
        self._taken: set[Seat] = set()
        self._strangers: dict[Seat, None] = {}  # oldest first
        self._of_peer: dict[Address, list[Seat]] = {}

    def take(self, seat: Seat) -> bool:
        while len(self._taken) >= self._limit or len(self._strangers) >= MAX_STRANGERS:
            if (oldest := next(iter(self._strangers), None)) is None:
                return False
            if oldest.peer and self._is_member(oldest.peer):  # it has staked since
                del self._strangers[oldest]
            else:
                self.free(oldest)
        self._taken.add(seat)
        self._strangers[seat] = None
        return True

    def name(self, seat: Seat, peer: Address) -> None:
        if seat in self._taken:
            seat.peer = peer
            if self._is_member(peer):
                del self._strangers[seat]
            seats = self._of_peer.setdefault(peer, [])
            seats.append(seat)
            if len(seats) > CONNECTIONS_PER_PEER * self._hosts(peer):
                self.free(seats[0])

    def free(self, seat: Seat) -> None:
        if seat not in self._taken:
            return
        self._taken.remove(seat)
        self._strangers.pop(seat, None)
        if seat.peer is not None:
            self._of_peer[seat.peer].remove(seat)
            if not self._of_peer[seat.peer]:
                del self._of_peer[seat.peer]
        seat.hang_up()
