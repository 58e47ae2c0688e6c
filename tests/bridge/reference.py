"""Runs in a sidecar's venv: verifiers on its own, with its stock client, against a server of scripted turns.

Reads a job from stdin, and prints each group's rewards last. It shares no code with the bridge.
"""

import asyncio
import json
import sys
from itertools import count

from aiohttp import web


async def serve(scripts):
    """The episode is named by its model."""

    async def complete(request):
        body = await request.json()
        script, turn = scripts[int(body["model"])], sum(each["role"] == "assistant" for each in body["messages"])
        if turn == len(script):  # a limit on tokens ended it
            return web.json_response({"error": {"message": "This model's maximum context length is 1."}}, status=400)
        message = script[turn]
        head = {"id": "x", "created": 0, "model": body["model"]}
        choice = {"index": 0, "finish_reason": "tool_calls" if message.get("tool_calls") else "stop"}
        if not body.get("stream"):
            return web.json_response(head | {"object": "chat.completion", "choices": [choice | {"message": message}]})
        chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"


async def play_classes(job, url):
    import verifiers as vf

    environment = vf.load_environment(job["name"], **job["args"])
    rows, numbers = environment.get_dataset(), count()
    rollout = environment.rollout  # `run_group` has one model for all episodes
    environment.rollout = lambda row, client, _, sampling: rollout(row, client, str(next(numbers)), sampling)
    client = vf.ClientConfig(api_base_url=url, api_key_var="NO_KEY")
    groups = [await environment.run_group([rows[row]] * len(scripts), client, "", {}) for row, scripts in job["groups"]]
    return [[output["reward"] for output in outputs] for outputs in groups]


async def play_taskset(job, url):
    from verifiers.v1.clients import EvalClientConfig, ModelContext
    from verifiers.v1.utils.loaders import load_environment, resolve_env_config

    agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, "max_turns": job["max_turns"]}
    environment = load_environment(resolve_env_config({"taskset": {"id": job["name"]}, "agent": agent}))
    client, numbers = EvalClientConfig(base_url=url, api_key_var="NO_KEY"), count()

    async def play(row):
        *_, task = environment.taskset.take(row + 1)
        episode = await environment.run_episode(task, ModelContext(str(next(numbers)), client))
        assert episode.ok, (episode.errors, episode.traces[0].errors)
        return episode.traces[0].reward

    async with environment.serving():
        return [[await play(row) for _ in scripts] for row, scripts in job["groups"]]


async def main(job):
    play = play_classes if job["version"] == "0.3" else play_taskset
    print(json.dumps(await play(job, await serve([script for _, scripts in job["groups"] for script in scripts]))))


asyncio.run(main(json.load(sys.stdin)))
