"""A taskset with the one tool that the tiny model knows how to call."""

import verifiers.v1 as vf
from add_up_tools import Sums


class SumTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def near_result(self, trace: vf.Trace) -> float:
        ends = [(message.content or " ")[-1] for message in (*trace.tool_messages[-1:], trace.assistant_messages[-1])]
        return 1 - abs(int(ends[0]) - int(ends[1])) / 10 if len(ends) == 2 and "".join(ends).isdecimal() else 0


class Questions(vf.Taskset[SumTask]):
    def load(self):
        return [SumTask(vf.TaskData(prompt=f"compute {a} + {b}"), self.config.task) for a in range(4) for b in range(4)]

    @classmethod
    def toolsets(cls, config):
        return [Sums(vf.SharedToolsetConfig())]


__all__ = ["Questions"]
