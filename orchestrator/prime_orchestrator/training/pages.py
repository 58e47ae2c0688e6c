"""A batch is kept as an outline, and its tokens are read from the groups' files as the trainer asks for them."""

import struct
from io import BytesIO

import structlog

from prime_common.protocol.base import Document, Hash, added_field
from prime_common.protocol.episode import TurnOf
from prime_common.protocol.messages import Batch, TrainingGroup
from prime_common.protocol.payload import read_packed_tokens, unpack_tokens
from prime_orchestrator.store.groups import GroupFiles, LostFile

log = structlog.get_logger()

PAGE_BYTES = 2**20  # a page ends with the group that passes this


class TurnOutline(Document):
    submission_hash: Hash
    logprobs_hash: Hash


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


def read_page(files: GroupFiles, outline: Outline, offset: int | None) -> Batch:
    """It needs no transaction. With no `offset`, it is the whole batch, in the form that release 0.1.0 reads."""
    groups, size, place = [], 0, offset or 0
    while place < len(outline.groups) and (offset is None or size < PAGE_BYTES):
        entry, place = outline.groups[place], place + 1
        try:
            packed, logprobs, mask = (_read_episodes if entry.record_hash else _read_completions)(files, entry)
        except LostFile as error:
            log.error("a group is left out of its batch", cause=str(error))
            continue
        tokens = {"completions": tuple(map(unpack_tokens, packed))} if offset is None else {"packed": packed}
        groups.append(entry.group.model_copy(update={"logprobs": logprobs, "mask": mask, **tokens}))
        size += 2 * len(logprobs)
    if not groups and not offset:
        log.error("all of a batch's files are lost, so its step teaches nothing", groups=len(outline.groups))
        return Batch(task_reward=outline.task_reward, files_lost=True)
    more = place if place < len(outline.groups) else None
    return Batch(groups=tuple(groups), next_offset=more, **outline.model_dump(exclude={"groups"}))


def _read_completions(files: GroupFiles, entry: GroupOutline) -> tuple[tuple[bytes, ...], bytes, bytes | None]:
    name = entry.group.submission_hash
    return read_packed_tokens(files.read(name, entry.payload_hash)), files.read(name, entry.logprobs_hash), None


def _read_episodes(files: GroupFiles, entry: GroupOutline) -> tuple[tuple[bytes, ...], bytes, bytes | None]:
    """The record has each payload's tokens as they came, and its leases were made from it. So the mask is theirs."""
    name = entry.group.submission_hash
    group = TurnOf.decode(files.read(name, entry.record_hash)).group
    assert group
    last = TurnOutline(submission_hash=name, logprobs_hash=entry.logprobs_hash)
    # A turn's rows are in the order of their episodes, so each file is read from its start to its end.
    sources = [BytesIO(files.read(it.submission_hash, it.logprobs_hash)) for it in (*(entry.earlier or ()), last)]
    logprobs = b"".join(
        source.read(4 * len(turn.sampled)) + bytes(4 * len(turn.response))
        for episode in group.episodes
        for turn, source in zip(episode.turns, sources, strict=False)
    )
    packed = tuple(struct.pack(f"<{len(tokens)}I", *tokens) for tokens in (each.tokens for each in group.episodes))
    return packed, logprobs, b"".join(bytes(episode.mask) for episode in group.episodes)
