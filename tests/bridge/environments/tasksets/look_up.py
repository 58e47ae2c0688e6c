"""An endless taskset with an MCP tool."""

from itertools import count

import verifiers.v1 as vf
from look_up_tools import Facts


class Door(vf.TaskData):
    code: str


class DoorTask(vf.Task[Door]):
    @vf.reward(weight=2.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.code)

    @vf.reward(weight=-0.125)
    async def calls(self, trace: vf.Trace) -> float:
        return len(trace.tool_messages)


class Doors(vf.Taskset[DoorTask]):
    INFINITE = True

    def load(self):
        for door in count(1):
            yield DoorTask(Door(prompt=f"What is the code of door {door}?", code=str(4200 // door)), self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Facts(vf.SharedToolsetConfig())]


__all__ = ["Doors"]
