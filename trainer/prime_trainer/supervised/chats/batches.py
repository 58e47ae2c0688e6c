"""All of a run's chats as tokens, and their order."""

import json
import threading
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import structlog
from blake3 import blake3

from prime_common.environments import Prompter, Source
from prime_common.environments.data.problems import list_files
from prime_common.environments.data.rows import read_rows
from prime_common.environments.data.selection import Selection
from prime_common.environments.tools.calling import describe_tools
from prime_common.environments.tools.code import read_tool_code
from prime_common.errors import Cancelled, PrimeError
from prime_common.policy.loading.folder import read_config
from prime_common.runtime.run import RunSettings
from prime_common.stop_tokens import settle_stop_tokens
from prime_trainer.learning.packing import TrainingSample
from prime_trainer.supervised.chats.rows import ChatLayout, LeftOut, TaughtChat
from prime_trainer.supervised.chats.settings import SftSettings

log = structlog.get_logger()

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 256  # by default


class _EncodedChat(NamedTuple):
    question: bytes  # a hash of all that precedes the first reply that is taught
    sequences: list[tuple["array[int]", bytes]]  # tokens, and for each whether it is trained

    def samples(self) -> list[TrainingSample]:
        return [TrainingSample.to_imitate(tokens, [*map(bool, trained)]) for tokens, trained in self.sequences]


class ChatBatches:
    """The step alone locates a batch, so there is no cursor."""

    def __init__(self, settings: SftSettings, run: RunSettings, stop: threading.Event) -> None:
        self._settings, self._seed, self._stop = settings, run.seed, stop
        folder = run.base_model_path
        self._prompter = Prompter(folder, template_options=settings.template_options)
        self._stop_tokens, self._vocabulary_size = settle_stop_tokens(folder), read_config(folder)["vocab_size"]
        self._tools = [*describe_tools(code).values()] if (code := read_tool_code(settings.tools)) else []
        self.left_out: Counter[str] = Counter()
        self._chats, self._held_out = self._split([chat for each in settings.sources for chat in self._read(each)])
        self._order = lru_cache(2)(self._shuffle)
        hasher = blake3(json.dumps([run.seed, settings.batch_size, len(self._chats)]).encode())
        for chat in (*self._chats, *self._held_out):
            for tokens, trained in chat.sequences:
                hasher.update(f"{len(chat.sequences)}/{len(tokens)}/".encode() + tokens.tobytes() + trained)
        self.digest = hasher.hexdigest()
        epochs = round(run.steps * settings.batch_size / len(self._chats), 2)
        counts = {"chats": len(self._chats), "held_out": len(self._held_out), "left_out": dict(self.left_out)}
        log.info("read the chats", **counts, epochs=epochs)

    def held_out(self) -> Sequence[TrainingSample]:
        return [sample for chat in self._held_out for sample in chat.samples()]

    def batch(self, step: int, cursor: str | None) -> tuple[Sequence[TrainingSample], None]:
        size = self._settings.batch_size
        places = (divmod(number, len(self._chats)) for number in range((step - 1) * size, step * size))
        return [sample for epoch, place in places for sample in self._order(epoch)[place].samples()], None

    def _shuffle(self, epoch: int) -> list[_EncodedChat]:
        keys = [blake3(f"{self._seed}/{epoch}/{place}".encode()).digest(8) for place in range(len(self._chats))]
        return [self._chats[place] for place in sorted(range(len(keys)), key=keys.__getitem__)]

    def _split(self, chats: list[_EncodedChat]) -> tuple[list[_EncodedChat], list[_EncodedChat]]:
        """Chats with one question stay together, since an export has many replies to each."""
        wanted = self._settings.held_out
        if wanted is None:
            wanted = min(int(len(chats) * _HELD_OUT_SHARE), _MAX_HELD_OUT)
        elif wanted >= len(chats):
            raise PrimeError(f"[sft] held_out is {wanted}, but only {len(chats)} chats are usable. Lower it.")
        groups: dict[bytes, list[_EncodedChat]] = defaultdict(list)
        for chat in chats:
            groups[chat.question].append(chat)
        held_out: list[_EncodedChat] = []
        for question in sorted(groups)[:-1]:
            if len(held_out) < wanted:
                held_out += groups.pop(question)
        return [chat for chat in chats if chat.question in groups], held_out

    def _read(self, source: Source) -> Iterator[_EncodedChat]:
        layout, selection = ChatLayout(source, self._settings.min_reward, self._tools), Selection(source)
        left_out: Counter[str] = Counter()
        kept, has_rewards, lacks_tools = 0, False, False
        for name, path in list_files(source):
            for row in read_rows(path, layout.rank, source.encoding):
                if self._stop.is_set():
                    raise Cancelled
                has_rewards |= "reward" in row.values
                try:
                    if not selection.keeps(row):
                        raise LeftOut("not_selected")
                    yield self._encode(chat := layout.read(row))
                    lacks_tools |= not chat.tools and any(each.role == "tool" for each in chat.messages)
                    kept += 1
                except LeftOut as reason:
                    left_out[str(reason)] += 1
                except (ValueError, TypeError, RecursionError, PrimeError) as error:
                    if not source.skip_bad_rows:
                        raise PrimeError(
                            f"{name}, {row.place}: {str(error)[:400].rstrip('.')}. "
                            "Fix the row, or give the source skip_bad_rows = true."
                        ) from None
                    left_out["bad_row"] += 1
        if not kept:
            counts = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in left_out.items())
            raise PrimeError(
                f"{source.name} has no chat to learn from (left out: {counts or 'none'}). "
                "Check the file, and [sft] max_tokens and min_reward."
            )
        if self._settings.min_reward is not None and not has_rewards:
            log.warning("[sft] min_reward does not apply to a source with no `reward` column", source=source.name)
        if lacks_tools:
            fix = "Give the rows a `tools` column or, for exported episodes, set [sft] tools."
            log.warning(f"Some chats use tools that the model is not told of. {fix}", source=source.name)
        self.left_out += left_out

    def _encode(self, chat: TaughtChat) -> _EncodedChat:
        sequences = self._prompter.encode_replies(
            chat.messages, chat.tools, chat.taught, self._stop_tokens, chat.finished
        )
        if not (sequences := [(tokens, trained) for tokens, trained in sequences if any(trained[1:])]):
            raise LeftOut("no_assistant_turn")
        if max(len(tokens) for tokens, _ in sequences) > self._settings.max_tokens:
            raise LeftOut("too_long")
        if max(max(tokens) for tokens, _ in sequences) >= self._vocabulary_size:
            raise ValueError(
                f"it has a token that the tokenizer knows, but not the model's {self._vocabulary_size} ids"
            )
        first, trained = sequences[0]
        question = blake3(f"{self._seed}/{first[: trained.index(True)]}".encode()).digest(16)
        return _EncodedChat(question, [(array("I", tokens), bytes(trained)) for tokens, trained in sequences])
