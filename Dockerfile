# Two images. docs/hosting.md shows how to run them.
#   server: the orchestrator, relays and prime-contracts, without torch
#   full:   every command
# --build-arg EXTRAS=gym,vllm adds the project's extras.

FROM python:3.11-slim-bookworm AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl libgmp10 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /data --no-create-home prime \
    && install --directory --owner prime --group prime --mode 700 /data
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1

FROM base AS build
# libp2p compiles an extension.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev libgmp-dev
RUN python -m venv /opt/venv
WORKDIR /src
COPY constraints.txt .
COPY deploy/requirements-server.txt .
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint constraints.txt --requirement requirements-server.txt
COPY . .

FROM build AS build-server
RUN pip install --no-deps .
# The orchestrator reads the problems, but has no use for an engine.
ARG EXTRAS=
RUN case "$EXTRAS" in *gym*) pip install --constraint constraints.txt reasoning-gym ;; esac

FROM build AS build-full
# The tested torch, unless vLLM brings its own.
ARG EXTRAS=
RUN --mount=type=cache,target=/root/.cache/pip \
    case "$EXTRAS" in *vllm*) torch= ;; *) torch=$(sed -n 's/^torch>\(=[^,]*\).*/torch=\1/p' constraints.txt) ;; esac \
    && pip install --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" $torch

FROM base AS server
COPY --from=build-server /opt/venv /opt/venv
USER 10001:10001
WORKDIR /data

FROM base AS full
# bubblewrap runs code tasks, and Triton compiles its launchers with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-full /opt/venv /opt/venv
USER 10001:10001
WORKDIR /data
