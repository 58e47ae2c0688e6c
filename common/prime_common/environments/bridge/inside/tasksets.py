"""verifiers 0.4: tasksets. Their harness is a process of its own, which reaches the model over the loopback."""

import json
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any

from aiohttp import web
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.runtimes import SubprocessConfig
from verifiers.v1.utils.loaders import default_harness_id, harness_config_type, load_environment, resolve_env_config

from .handover import Failed, Handover, Json, Unsupported

_MAX_REQUEST_BYTES = 2**26
_TOOL_ERRORS = ("Error executing tool", "error: ")  # how MCP's server and the stock harness word them


class TasksetAdapter:
    def __init__(self, name: str, args: Json) -> None:
        config = resolve_env_config(args | {"taskset": args.get("taskset", {}) | {"id": name}})
        agents = agent_config_fields(config)
        if len(agents) != 1:
            raise Unsupported(f"it has {len(agents)} agents, and a run trains one")
        ((role, agent),) = agents.items()
        # The stock defaults are a machine in Prime's cloud, and a harness that gives the model a shell.
        update = {"runtime": SubprocessConfig()}
        if agent.harness is None and default_harness_id(name) == "bash":
            update["harness"] = harness_config_type("null")(id="null")
        self._environment = load_environment(config.model_copy(update={role: agent.model_copy(update=update)}))
        self._task_type = type(self._environment.taskset).task_type()
        if self._task_type.NEEDS_CONTAINER:
            raise Unsupported("its tasks need a container")
        self._traces: dict[str, tuple[Any, Handover]] = {}

    def list_problems(self, limit: int | None) -> Iterator[tuple[Any, Json]]:
        taskset = self._environment.taskset
        if not (limit or taskset.bounded):
            raise Unsupported("it makes tasks without end, so give the source a `limit`")
        if any(field.exclude for field in self._task_type.data_type().model_fields.values()):
            raise Unsupported("its tasks have fields that cannot be stored")
        for task in taskset.take(limit) if limit else taskset:
            yield task.data.prompt_text, task.data.model_dump(mode="json")

    async def serve(self, stack: AsyncExitStack) -> None:
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        client = EvalClientConfig(base_url=f"http://127.0.0.1:{runner.addresses[0][1]}/v1", api_key_var="NO_KEY")
        self._context = ModelContext("policy", client)
        await stack.enter_async_context(self._environment.serving())

    async def play(self, row: Json, handover: Handover) -> Any:
        data = self._task_type.data_type().model_validate(row)
        task = self._task_type(data, self._environment.config.taskset.task)
        try:
            episode = await self._environment.run_episode(
                task, self._context, on_trace=lambda trace: self._traces.update({trace.id: (trace, handover)})
            )
        finally:
            self._traces = {name: entry for name, entry in self._traces.items() if entry[1] is not handover}
        if not episode.ok:
            errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
            raise Failed("; ".join(f"{error.type}: {error.message}" for error in errors))
        if len(episode.traces) != 1:
            raise Unsupported("it runs its agent several times in one episode")
        if episode.traces[0].is_timeout:
            raise Failed("it ran past a timeout of its own, which also counts the waits for the model")
        return episode.traces[0]

    async def score(self, traces: list[Any]) -> list[tuple[float, Json]]:
        return [(trace.reward, {name: part.score for name, part in trace.rewards.items() if part}) for trace in traces]

    def count_errors(self, messages: list[Json]) -> int:
        return sum(message["role"] == "tool" and message["content"].startswith(_TOOL_ERRORS) for message in messages)

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        trace, handover = self._traces[request.headers["X-Session-ID"]]
        if (completion := await handover.ask(body)) is None:
            trace.stop("max_turns")  # as verifiers' own limits do, so that the turns so far are scored
            return web.Response(status=400, text=json.dumps({"error": {"message": "rollout stopped"}}))
        if body.get("stream"):
            events = b"".join(ChatDialect().stream_events(completion))
            return web.Response(body=events, content_type="text/event-stream")
        return web.json_response(completion)
