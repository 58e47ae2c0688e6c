"""Does what the model's turn names, and reads the clock after any other turn."""

import os
import socket
import sys
import time
from pathlib import Path

import verifiers as vf
from datasets import Dataset


class Misbehave(vf.MultiTurnEnv):
    async def get_prompt_messages(self, state):
        messages = await super().get_prompt_messages(state)
        return [messages[0], messages[-1]] if messages[-1].content == "rewrite" else messages

    async def env_response(self, messages, state, **kwargs):
        word, _, rest = messages[-1].content.partition(" ")
        print("noise on stdout")
        match word:
            case "crash":
                raise KeyError("a bug")
            case "outage":
                raise vf.InfraError("the service is down")
            case "hang":
                time.sleep(600)
            case "exit":
                os._exit(1)
            case "look":
                cards = [name for _, name in socket.if_nameindex()]
                word = repr((cards, Path(rest).exists(), os.access(sys.prefix, os.W_OK), os.environ.get("SECRET")))
            case "rewrite" | "judge":
                pass
            case _:
                word = " ".join(str(time.time_ns()))
        return [vf.UserMessage(content=word)]


def judged(completion):
    if completion[0].content == "judge":
        socket.create_connection(("127.0.0.1", 9))  # the sidecar's own loopback, where nothing listens
    return 1.0


def load_environment():
    rows = [{"question": f"say digit {n} now"} for n in range(10)]
    return Misbehave(dataset=Dataset.from_list(rows), max_turns=2, rubric=vf.Rubric(funcs=[judged]))
