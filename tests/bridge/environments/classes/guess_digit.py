"""A MultiTurnEnv. Its problems share one prompt, and it words its hints with the global random generator."""

import random

import verifiers as vf
from datasets import Dataset


class Guess(vf.MultiTurnEnv):
    async def setup_state(self, state):
        state["misses"] = 0
        return state

    async def env_response(self, messages, state, **kwargs):
        if (messages[-1].content or "").endswith(state["answer"]):
            state["final_env_response"] = [vf.UserMessage(content="yes")]
            return state["final_env_response"]
        state["misses"] += 1
        verb = random.choice(["say", "repeat", "echo", "write", "name"])
        return [vf.UserMessage(content=f"{verb} digit {state['answer']} again")]


def found(state):
    return (state["final_env_response"] is not None) - state["misses"] / 8


def load_environment():
    rows = [{"question": "name digit please", "answer": str(n)} for n in range(10)]
    return Guess(dataset=Dataset.from_list(rows), max_turns=4, rubric=vf.Rubric(funcs=[found]))
