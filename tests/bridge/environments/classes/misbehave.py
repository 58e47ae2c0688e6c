"""Does what the model's turn names, and reads the clock after any other turn."""

import os
import socket
import subprocess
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
            case "spin":
                while True:
                    pass
            case "leave":  # it answers, and leaves a process that computes
                subprocess.Popen([sys.executable, "-Sc", "while True: pass"])
            case "hoard":  # each part is within the limit
                with Path("/tmp/hoard").open("wb") as file:
                    file.writelines([bytes(2**20)] * 2**9)
                command = [sys.executable, "-Sc", "import time; kept = b'x' * 2**29; time.sleep(600)"]
                for process in [subprocess.Popen(command) for _ in range(2)]:
                    process.wait()
            case "allocate":
                bytearray(2**31)
            case "multiply":
                for process in [subprocess.Popen(["sleep", "600"]) for _ in range(100)]:
                    process.wait()
            case "flood":
                word = "x" * 2**22
            case "try":
                word = repr(refusals())
            case "exit":
                os._exit(1)
            case "look":
                cards = [name for _, name in socket.if_nameindex()]
                found, writable = any(map(os.path.exists, rest.split())), os.access(Path(__file__).parent, os.W_OK)
                word = repr((cards, found, writable, os.environ.get("SECRET")))
            case "rewrite" | "judge":
                pass
            case _:
                word = " ".join(str(time.time_ns()))
        return [vf.UserMessage(content=word)]


def refusals():
    """It only makes things, and connects to nothing."""
    refused = []
    for name, attempt in (("vsock", lambda: socket.socket(socket.AF_VSOCK)), ("memfd", lambda: os.memfd_create("a"))):
        try:
            attempt()
        except PermissionError:
            refused.append(name)
    return refused + ["namespace"] * (subprocess.run(["unshare", "--user", "true"]).returncode != 0)


def judged(completion):
    if completion[0].content == "judge":
        socket.create_connection(("127.0.0.1", 9))  # the sidecar's own loopback, where nothing listens
    return 1.0


def load_environment():
    rows = [{"question": f"say digit {n} now"} for n in range(10)]
    return Misbehave(dataset=Dataset.from_list(rows), max_turns=2, rubric=vf.Rubric(funcs=[judged]))
