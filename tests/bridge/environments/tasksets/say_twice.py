"""A taskset with an Env of its own, which plays the user for two turns."""

import verifiers.v1 as vf


class Digit(vf.TaskData):
    digit: int


class DigitTask(vf.Task[Digit]):
    @vf.reward
    async def closeness(self, trace: vf.Trace) -> float:
        ends = [(message.content or " ")[-1] for message in trace.assistant_messages]
        return sum(1 - abs(int(end) - self.data.digit) / 9 for end in ends if end.isdecimal())


class Digits(vf.Taskset[DigitTask]):
    def load(self):
        return [DigitTask(Digit(digit=digit), self.config.task) for digit in range(10)]


class Twice(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            for word in ("now", "again"):
                if (await interaction.turn(f"say digit {task.data.digit} {word}")).terminated:
                    return


__all__ = ["Digits", "Twice"]
