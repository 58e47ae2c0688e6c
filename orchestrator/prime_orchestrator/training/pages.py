"""A batch is kept as an outline, and its tokens are read from the groups' files as the trainer asks for them."""

import struct
from collections.abc import Iterable, Sequence
from io import BytesIO
from typing import NamedTuple

import structlog

from prime_common.protocol.base import Document, Hash, added_field
from prime_common.protocol.episode import Episode, EpisodeGroup, TurnOf
from prime_common.protocol.experts import ExpertFacts, pack_routes, unpack_routes
from prime_common.protocol.messages import Batch, ExpertRoutes, TrainingGroup
from prime_common.protocol.payload import read_packed_routes, read_packed_tokens, unpack_tokens
from prime_orchestrator.store.groups import GroupFiles, LostFile

log = structlog.get_logger()

PAGE_BYTES = 2**20  # a page ends with the group that passes this


class TurnOutline(Document):
    submission_hash: Hash
    logprobs_hash: Hash
    payload_hash: Hash | None = added_field()


class GroupOutline(Document):
    group: TrainingGroup  # with no completions or log-probabilities
    payload_hash: Hash
    logprobs_hash: Hash
    record_hash: Hash | None = added_field()  # of a group of episodes, whose last turn the fields above are of
    earlier: tuple[TurnOutline, ...] | None = added_field()


class Outline(Document):
    groups: tuple[GroupOutline, ...]
    task_reward: float
    reward_parts: dict[str, float]
    episode_means: dict[str, float] | None = added_field()


class _Contents(NamedTuple):
    packed: tuple[bytes, ...]
    logprobs: bytes
    mask: bytes | None
    routes: tuple[bytes, ...]  # as stored. A dense model has none.


def read_page(files: GroupFiles, outline: Outline, offset: int | None, experts: ExpertFacts | None = None) -> Batch:
    """It needs no transaction. With no `offset`, it is the whole batch, in the form that release 0.1.0 reads."""
    groups, size, place = [], 0, offset or 0
    while place < len(outline.groups) and (offset is None or size < PAGE_BYTES):
        entry, place = outline.groups[place], place + 1
        try:
            read = _read_episodes if entry.record_hash else _read_completions
            packed, logprobs, mask, rows = read(files, entry, experts)
        except LostFile as error:
            log.error("a group is left out of its batch", cause=str(error))
            continue
        tokens = {"completions": tuple(map(unpack_tokens, packed))} if offset is None else {"packed": packed}
        routes = ExpertRoutes(experts=experts, rows=rows) if experts else None
        groups.append(entry.group.model_copy(update={"logprobs": logprobs, "mask": mask, "routes": routes, **tokens}))
        size += 2 * len(logprobs) + sum(map(len, rows))
    if not groups and not offset:
        log.error("all of a batch's files are lost, so its step teaches nothing", groups=len(outline.groups))
        return Batch(task_reward=outline.task_reward, files_lost=True)
    more = place if place < len(outline.groups) else None
    return Batch(groups=tuple(groups), next_offset=more, **outline.model_dump(exclude={"groups"}))


def _read_completions(files: GroupFiles, entry: GroupOutline, experts: ExpertFacts | None) -> _Contents:
    name = entry.group.submission_hash
    payload, logprobs = files.read(name, entry.payload_hash), files.read(name, entry.logprobs_hash)
    return _Contents(read_packed_tokens(payload), logprobs, None, read_packed_routes(payload) if experts else ())


def _read_episodes(files: GroupFiles, entry: GroupOutline, experts: ExpertFacts | None) -> _Contents:
    """The record has each payload's tokens as they came, and its leases were made from it. So the mask is theirs."""
    name = entry.group.submission_hash
    group = TurnOf.decode(files.read(name, entry.record_hash)).group
    assert group
    last = TurnOutline(submission_hash=name, logprobs_hash=entry.logprobs_hash, payload_hash=entry.payload_hash)
    turns = (*(entry.earlier or ()), last)
    # A turn's rows are in the order of their episodes, so each file is read from its start to its end.
    sources = [BytesIO(files.read(it.submission_hash, it.logprobs_hash)) for it in turns]
    logprobs = b"".join(
        source.read(4 * len(turn.sampled)) + bytes(4 * len(turn.response))
        for episode in group.episodes
        for turn, source in zip(episode.turns, sources, strict=False)
    )
    packed = tuple(struct.pack(f"<{len(tokens)}I", *tokens) for tokens in (each.tokens for each in group.episodes))
    routes: tuple[bytes, ...] = ()
    if experts:
        stored = (read_packed_routes(files.read(it.submission_hash, it.payload_hash)) for it in turns)
        routes = tuple(pack_routes(_join_routes(group, stored, experts), experts))
    return _Contents(packed, logprobs, b"".join(bytes(episode.mask) for episode in group.episodes), routes)


def _join_routes(group: EpisodeGroup, turns: Iterable[Sequence[bytes]], experts: ExpertFacts) -> list[bytes]:
    """Each position has the experts of the first turn that read it, so a sampled token has those that chose it."""
    joined = [b""] * len(group.episodes)
    for number, rows in enumerate(turns):
        playing = {place: each.turns for place, each in enumerate(group.episodes) if number < len(each.turns)}
        lengths = (len(Episode(turns=own[:number]).tokens) + len(own[number].sampled) for own in playing.values())
        positions = (len(group.prompt_tokens) + length - 1 for length in lengths)
        for place, routes in zip(playing, unpack_routes(rows, positions, experts), strict=True):
            joined[place] += routes[len(joined[place]) :]
    return joined
