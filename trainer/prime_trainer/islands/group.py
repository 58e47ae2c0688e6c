"""The islands' leaders as torchft's fault-tolerant group: who is in it, a newcomer's state, and its collectives."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllToAllOptions, TCPStore

from prime_common.errors import Cancelled
from prime_common.runtime.retrying import wait_for
from prime_common.runtime.threads import beside
from prime_common.text import printable
from prime_trainer.islands.addresses import interface_address
from prime_trainer.islands.extra import FOR_EVER, import_torchft
from prime_trainer.islands.settings import IslandSettings

torchft = import_torchft()

_CONNECT_TIMEOUT = timedelta(seconds=10)
_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_FIRST_BYTES = 1024  # most notes fit, and then take one trip


class GroupBroke(Exception):
    """An island left or a link failed during a session. Another session may work."""


class _InterfaceGloo(torchft.ProcessGroupGloo):  # type: ignore[name-defined,misc]
    def __init__(self, interface: str, timeout: timedelta) -> None:
        super().__init__(timeout)
        self._interface = interface

    def configure(self, *arguments: Any) -> None:
        """The variable is set only meanwhile, since an island's own ranks may be on another network."""
        own, os.environ[_INTERFACE_VARIABLE] = os.environ.get(_INTERFACE_VARIABLE, ""), self._interface
        try:
            super().configure(*arguments)
        finally:
            os.environ[_INTERFACE_VARIABLE] = own  # gloo takes an empty one as unset


class _Beside:
    """In place of torchft's executor, whose thread would keep a stopped process alive while it waits for a quorum."""

    def submit(self, work: Callable[..., None], **options: object) -> Future[None]:
        return beside("quorum", lambda: work(**options))

    def shutdown(self, wait: bool) -> None:
        pass


def _serve_on_hostname(**options: Any) -> object:
    return torchft.coordination.ManagerServer(**options | {"bind": f"{options['hostname']}:0"})


torchft.manager.ManagerServer = _serve_on_hostname  # it would listen on every interface, and has no setting for that


class IslandGroup:
    """To torchft each island is one process, so islands may have different numbers of ranks.

    `give_state` and `take_state` are called within `session`, for an island that is behind the others.
    """

    def __init__(
        self,
        settings: IslandSettings,
        give_state: Callable[[], object],
        take_state: Callable[[Any], None],
        stop: threading.Event,
    ) -> None:
        self.place, self.count = 0, 1  # in the present session
        self.bytes_sent = 0
        self.heartbeat_seconds = min(settings.timeout_seconds / 10, 1)
        self._stop = stop
        address, timeout = interface_address(settings.interface), timedelta(seconds=settings.timeout_seconds)
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
        self._gloo = _InterfaceGloo(settings.interface, timeout)
        # Its default transport is one more server, on every interface.
        transport = torchft.checkpointing.pg_transport.PGTransport(self._gloo, timeout, torch.device("cpu"))

        def connect() -> Any:
            return torchft.Manager(
                self._gloo,
                take_state,
                give_state,
                min_replica_size=1,
                use_async_quorum=False,
                init_sync=False,
                timeout=timeout,
                connect_timeout=_CONNECT_TIMEOUT,
                quorum_timeout=FOR_EVER,
                quorum_retries=int(FOR_EVER.total_seconds()),  # so one a second, while the lighthouse is down
                heartbeat_interval=timedelta(seconds=self.heartbeat_seconds),
                rank=0,
                world_size=1,
                store_addr=address,
                store_port=port,
                hostname=address,
                lighthouse_addr=f"http://{settings.lighthouse}",
                replica_id=settings.name,
                checkpoint_transport=transport,
            )

        self._manager = wait_for(f"the lighthouse at {settings.lighthouse}", connect, (RuntimeError, OSError), stop)
        self._manager._executor = _Beside()

    def close(self) -> None:
        self._manager.shutdown(wait=False)
        self._gloo.shutdown()

    @contextmanager
    def session(self, seniority: int) -> Iterator[None]:
        """Waits for every live island. Those below the highest seniority take the state of one that has it."""
        manager = self._manager
        manager.load_state_dict({"step": seniority, "batches_committed": 0})
        quorum = beside("quorum", manager.start_quorum)
        while wait([quorum], 0.2).not_done:
            if self._stop.is_set():
                raise Cancelled("The trainer was stopped.")
        quorum.result()
        self.place, self.count = manager.participating_rank(), manager.num_participants()
        try:
            if error := manager.errored():
                raise GroupBroke(_describe(error.original_exception))
            yield
        except GroupBroke as broke:
            manager.report_error(broke)
            self._gloo.shutdown()  # closes its sockets, so that the others need not wait for their timeout
            manager.should_commit()  # after a refusal, torchft builds a new group
            raise
        manager.should_commit()

    def swap(self, rows: Tensor) -> Tensor:
        """Gives row i to island i. Returns the row that each island gave to this one."""
        received = torch.empty_like(rows)
        self._run(self._gloo.alltoall_base, received, rows, [], [], AllToAllOptions())
        self.bytes_sent += rows[0].nbytes * (self.count - 1)
        return received

    def gather(self, row: Tensor) -> Tensor:
        """Every island's row, which must all be of one size."""
        rows = row.new_empty(self.count, len(row))
        self._run(self._gloo.allgather, [list(rows)], [row], AllgatherOptions())
        self.bytes_sent += row.nbytes * (self.count - 1)
        return rows

    def gather_notes(self, note: bytes) -> list[bytes]:
        def gather(data: bytes, size: int) -> list[bytes]:
            rows = self.gather(torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8))
            return [row.numpy().tobytes() for row in rows]

        notes = gather(data := len(note).to_bytes(4) + note, _FIRST_BYTES)
        sizes = [4 + int.from_bytes(each[:4]) for each in notes]
        if max(sizes) > _FIRST_BYTES:
            notes = gather(data, max(sizes))
        return [each[4:size] for each, size in zip(notes, sizes, strict=True)]

    def _run(self, collective: Callable[..., Any], *arguments: object) -> None:
        try:
            collective(*arguments).wait()
        except RuntimeError as error:
            raise GroupBroke(_describe(error)) from None


def _describe(error: Exception) -> str:
    return printable(str(error).partition("\n")[0])
