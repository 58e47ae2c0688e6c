"""Answers one JSON line on stdin with one on stdout: {"result": ...}, {"failed": why} or {"unsupported": why}."""

import asyncio
import json
import os
import random
import resource
import shlex
import shutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .handover import Failed, Handover, Json, Unsupported, read_text

_PAGE_CHARACTERS = 2**20
_OPEN_FILES = 8192


class SidecarServer:
    def __init__(self) -> None:
        self._handovers: dict[int, Handover] = {}
        self._stack = AsyncExitStack()
        self._problems: Iterator[tuple[Any, Json]] | None = None

    async def limit(self, memory_bytes: int, threads: int) -> None:
        """These hold for each process, between two of the readings that cover them all."""
        for kind, wanted in (
            (resource.RLIMIT_DATA, memory_bytes),
            (resource.RLIMIT_NPROC, 2 * threads),
            (resource.RLIMIT_NOFILE, _OPEN_FILES),
            (resource.RLIMIT_CORE, 0),
        ):
            most = resource.getrlimit(kind)[1]
            limit = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
            resource.setrlimit(kind, (limit, limit))

    async def load(self, name: str, args: Json, fetched: str | None) -> None:
        if fetched:  # libraries write beside what they have cached, so they get a folder of links to it
            skip = shutil.ignore_patterns("*.lock")
            shutil.copytree(fetched, Path.home(), True, skip, os.symlink, dirs_exist_ok=True)
        uv = Path("/tmp/bin/uv")
        uv.parent.mkdir()
        uv.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P {Path(__file__).with_name("uv.py")} "$@"\n')
        uv.chmod(0o755)
        _seed("load")
        self._adapter = _choose_adapter()(name, args)

    async def export(self, limit: int | None) -> list[tuple[str, str]]:
        """The next problems, each as its text and its row. There are none after the last."""
        self._problems = self._problems or self._adapter.list_problems(limit)
        page, characters = [], 0
        for prompt, row in self._problems:
            turns = [{"content": prompt}] if isinstance(prompt, str) else prompt or []
            text = "\n\n".join(read_text(turn.get("content")) for turn in turns if turn.get("role") != "system")
            try:
                page.append((text, json.dumps(row)))
            except TypeError as error:
                raise Unsupported(f"its rows cannot be stored as JSON: {error}") from None
            if (characters := characters + sum(map(len, page[-1]))) > _PAGE_CHARACTERS:
                break
        return page

    async def serve(self) -> None:
        await self._adapter.serve(self._stack)

    async def start(self, session: int, row: str, seed: str) -> Json:
        _seed(seed)
        self._handovers[session] = Handover(partial(self._adapter.play, json.loads(row)))
        return await self._handovers[session].open()

    async def step(self, session: int, completion: Json, last: bool, seed: str) -> Json:
        _seed(seed)
        handover = self._handovers[session]
        handover.tool_errors = 0
        messages = await handover.step(completion, last)
        return {"messages": messages, "tool_errors": handover.tool_errors + self._adapter.count_errors(messages or [])}

    async def finish(self, session: int, seed: str) -> None:
        _seed(seed)
        await self._handovers[session].finish()

    async def score(self, sessions: list[int], seed: str) -> Any:
        _seed(seed)
        return await self._adapter.score([await self._handovers[session].finish() for session in sessions])

    async def close(self, session: int) -> None:
        if handover := self._handovers.pop(session, None):
            handover.cancel()


def _choose_adapter() -> Any:
    if version("verifiers").startswith("0.3."):
        from .classes import ClassAdapter

        return ClassAdapter
    from .tasksets import TasksetAdapter

    return TasksetAdapter


def _seed(seed: str) -> None:
    """One call runs at a time, so an environment that draws from the global generators can still be replayed."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(random.Random(seed).getrandbits(32))


async def main() -> None:
    # The environment may print, or read its stdin.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    server = SidecarServer()
    while line := await asyncio.to_thread(requests.readline):
        call, arguments = json.loads(line)
        try:
            reply = json.dumps({"result": await getattr(server, call)(**arguments)}, default=float)
        except Unsupported as error:
            reply = json.dumps({"unsupported": str(error)})
        except Failed as error:
            reply = json.dumps({"failed": str(error)})
        except Exception:
            reply = json.dumps({"failed": f"it raised an exception:\n{traceback.format_exc(-4)}"})
        print(reply, file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
