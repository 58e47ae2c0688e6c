"""A batch is kept as an outline, and its tokens are read from the groups' files as the trainer asks for them."""

import structlog

from prime_common.protocol.base import Document, Hash
from prime_common.protocol.messages import Batch, TrainingGroup
from prime_common.protocol.payload import read_packed_tokens, unpack_tokens
from prime_orchestrator.store.groups import GroupFiles, LostFile

log = structlog.get_logger()

PAGE_BYTES = 2**20  # a page ends with the group that passes this


class GroupOutline(Document):
    group: TrainingGroup  # with no completions or log-probabilities
    payload_hash: Hash
    logprobs_hash: Hash


class Outline(Document):
    groups: tuple[GroupOutline, ...]
    task_reward: float
    reward_parts: dict[str, float]


def read_page(files: GroupFiles, outline: Outline, offset: int | None) -> Batch:
    """It needs no transaction. With no `offset`, it is the whole batch, in the form that release 0.1.0 reads."""
    groups, size, place = [], 0, offset or 0
    while place < len(outline.groups) and (offset is None or size < PAGE_BYTES):
        entry, place = outline.groups[place], place + 1
        try:
            packed = read_packed_tokens(files.read(entry.group.submission_hash, entry.payload_hash))
            logprobs = files.read(entry.group.submission_hash, entry.logprobs_hash)
        except LostFile as error:
            log.error("a group is left out of its batch", cause=str(error))
            continue
        tokens = {"completions": tuple(map(unpack_tokens, packed))} if offset is None else {"packed": packed}
        groups.append(entry.group.model_copy(update={"logprobs": logprobs, **tokens}))
        size += 2 * len(logprobs)
    if not groups and not offset:
        log.error("all of a batch's files are lost, so its step teaches nothing", groups=len(outline.groups))
        return Batch(task_reward=outline.task_reward, files_lost=True)
    more = place if place < len(outline.groups) else None
    return Batch(
        groups=tuple(groups), task_reward=outline.task_reward, reward_parts=outline.reward_parts, next_offset=more
    )
