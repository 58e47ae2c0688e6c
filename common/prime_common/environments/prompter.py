"""Problems to token ids, and completions back to text, without importing transformers."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from prime_common.environments.bridge.settings import TASK_PREFIX
from prime_common.environments.interface import Reply, make_environment
from prime_common.environments.replies import ReplyWriter
from prime_common.environments.settings import BUDGET_PROMPT, DataSettings
from prime_common.environments.tools.forms import Chat, JsonForm, PlainForm, Schema, find_form
from prime_common.errors import PrimeError
from prime_common.protocol.group import ChatMessage, Problem, Sampling, ToolCall

# Some templates print today's date. A fixed one keeps a problem's tokens the same on every day and machine.
_TEMPLATE_DATE = date(2025, 1, 1)
_FIXED_VARIABLES = frozenset({"messages", "add_generation_prompt", "tools", "documents"})
_THOUGHT_TAG_TOKENS = 8  # enough to hold `<think>` and the line breaks after it
_END_OF_CALLS = "probe_end_of_calls"
_shared_environment = cache(make_environment)


def conversation(
    problem: Problem, target_tokens: int | None = None, budget_prompt: str = BUDGET_PROMPT
) -> list[ChatMessage]:
    """What the model sees: the problem, then its task's instruction and the budget."""
    place = find_question(problem.messages)
    earlier, (last, *later) = problem.messages[:place], problem.messages[place:]
    if problem.task_type.startswith(TASK_PREFIX):  # the environment makes the prompt, and this is only its outline
        return list(problem.messages)
    parts = [last.content, _shared_environment(problem.task_type).instruction(problem)]
    if target_tokens is not None:
        parts.append(budget_prompt.replace("{tokens}", str(target_tokens)))
    return [*earlier, ChatMessage(role=last.role, content="\n\n".join(filter(None, parts))), *later]


def find_question(messages: Sequence[ChatMessage]) -> int:
    """The last message, unless tool calls and their results follow the user's."""
    asked = [place for place, message in enumerate(messages) if message.role == "user"]
    return asked[-1] if asked and messages[-1].role == "tool" else len(messages) - 1


class Prompter:
    """Applies a model folder's tokenizer and chat template. Thread-safe."""

    def __init__(
        self,
        model_folder: Path | str,
        budget_prompt: str = BUDGET_PROMPT,
        template_options: Mapping[str, object] | None = None,
    ) -> None:
        self._folder = Path(model_folder)
        self._budget_prompt = budget_prompt
        self._tokenizer = load_tokenizer(self._folder)
        config = _read_json(self._folder / "special_tokens_map.json")
        config |= _read_json(self._folder / "tokenizer_config.json")
        named_tokens = _find_named_tokens(config)
        self._template, read = _compile_template(self._folder, config)
        options = read - _FIXED_VARIABLES - set(named_tokens)
        if unknown := sorted(set(template_options or ()) - options):
            raise PrimeError(
                f"template_options sets {unknown[0][:60]!r}, which this model's chat template does not read. "
                f"Its options are: {', '.join(sorted(options)) or 'none'}."
            )
        self._variables = {**named_tokens, **(template_options or {})}
        added = self._tokenizer.get_added_tokens_decoder()
        special = {token.content for token in added.values() if token.special} | set(named_tokens.values())
        self._special_start = _match_starts(special)
        # Tags such as `</tool_response>` are often added tokens that are not marked as special.
        tags = {key: token.content for key, token in added.items() if token.special or token.content[0] in "<["}
        self._tag_start = _match_starts({*special, *tags.values()})
        self._tag_ids = {key for key, text in tags.items() if text != named_tokens.get("unk_token")}
        self._render([{"role": "user", "content": "?"}])  # a broken template fails here, and not in mid-run

    @classmethod
    def for_data(cls, model_folder: Path | str, data: DataSettings) -> Self:
        return cls(model_folder, data.budget_prompt, data.template_options)

    def messages(self, problem: Problem, target_tokens: int | None = None) -> list[ChatMessage]:
        return conversation(problem, target_tokens, self._budget_prompt)

    @cached_property
    def form(self) -> JsonForm | PlainForm:
        return find_form(self._render)

    def encode(self, problem: Problem, target_tokens: int | None = None) -> tuple[int, ...]:
        return self.encode_chat(self.messages(problem, target_tokens), problem.tools or ())

    def encode_chat(self, messages: Sequence[ChatMessage], tools: Sequence[Schema]) -> tuple[int, ...]:
        return self._encode_pieces(*self._render_safely(messages, tools))

    def encode_results(
        self,
        names: Sequence[str],
        results: Sequence[ChatMessage],
        tools: Sequence[Schema],
        stop_tokens: Collection[int],
    ) -> tuple[int, ...]:
        """From the end of a turn that called these tools, if any, to the next. The turn itself is not rendered."""
        stops = "|".join(re.escape(self._tokenizer.id_to_token(token) or "\ufdd0") for token in stop_tokens)

        def encode(names: Sequence[str], results: Sequence[ChatMessage]) -> tuple[int, ...]:
            calls = [ToolCall(name=name, arguments={}) for name in names[:-1]]
            calls += [ToolCall(name=name, arguments={"text": _END_OF_CALLS}) for name in names[-1:]]
            turn = ChatMessage(
                role="assistant", content="" if calls else _END_OF_CALLS, tool_calls=tuple(calls) or None
            )
            text, cut = self._render_safely([ChatMessage(role="user", content="?"), turn, *results], tools)
            if not (end := re.search(f"{_END_OF_CALLS}.*?(?:{stops})", text, re.DOTALL)):
                raise PrimeError(
                    f"The chat template in {self._folder} ends no turn with one of the model's stop tokens."
                )
            return self._encode_pieces(text[end.end() :], cut)

        hidden = [ChatMessage(role=each.role, content="Error: the result cannot be shown.") for each in results]
        try:
            frame = encode(names, hidden)
        except PrimeError:  # some templates refuse a turn of several calls
            frame = encode(names := names[:1], hidden)
        tokens = encode(names, results)
        # A tokenizer that normalises text can still make a tag out of something else.
        tags, own_tags = ([token for token in each if token in self._tag_ids] for each in (frame, tokens))
        return tokens if tags == own_tags else frame

    def encode_replies(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[Schema],
        taught: Sequence[bool],
        stop_tokens: Collection[int],
        finished: bool = True,
    ) -> list[tuple[list[int], list[bool]]]:
        """Tokens to learn from, and whether each is in a reply. `taught` has a flag for each of the assistant's turns.

        Unless the chat is `finished`, its last reply gets no stop token. There is more than one sequence where the
        template rewrites earlier turns, so that each reply follows the very prompt that the model would be given.
        """
        chat, offered, cut = self._arrange_safely(messages, tools)
        writer = ReplyWriter(self._render, offered, cut, [*map(self.spell, stop_tokens)])
        sequences = []
        for text, spans in writer.write(chat, taught, finished):
            tokens, trained, start = [], [], 0
            for piece in text.split(cut):
                encoding = self._tokenizer.encode(piece, add_special_tokens=False)
                tokens += encoding.ids
                trained += [
                    any(start + left < end and start + right > begin for begin, end in spans)
                    for left, right in encoding.offsets
                ]
                start += len(piece) + len(cut)
            sequences.append((tokens, trained))
        return sequences

    def find_stop_tokens(self, known: Collection[int]) -> set[int]:
        """Adds the end of sequence, and the special token that follows a reply which the template ends no other way.

        GLM has no token that ends a turn, so its replies end where the user's or a tool's turn begins.
        """
        added, unknown = self._tokenizer.get_added_tokens_decoder(), self._variables.get("unk_token")
        special = {token.content: key for key, token in added.items() if token.special and token.content != unknown}
        end = self._tokenizer.token_to_id(str(self._variables.get("eos_token", "\ufdd0")))
        stops = {*known} if end is None else {*known, end}
        for role in ("user", "tool"):
            turns = ("user", "?"), ("assistant", _END_OF_CALLS), (role, _END_OF_CALLS)
            with suppress(PrimeError):  # a template need not take tools, or a second turn
                _, *parts = self._render([{"role": who, "content": text} for who, text in turns]).split(_END_OF_CALLS)
                between = parts[0].lstrip() if len(parts) == 2 else ""
                first = max((text for text in special if between.startswith(text)), key=len, default=None)
                if first and stops.isdisjoint(self._encode_pieces(between, _END_OF_CALLS)):
                    stops.add(special[first])
        return stops

    def spell(self, token: int) -> str:
        return str(self._tokenizer.id_to_token(token))

    def decode(self, tokens: Sequence[int]) -> str:
        """The text without special tokens."""
        return str(self._tokenizer.decode(list(tokens)))

    def reply(self, tokens: Sequence[int], stop_tokens: Collection[int], prompt_tokens: Sequence[int] = ()) -> Reply:
        """What a grader needs. Special tokens stay in the text, because some models mark `</think>` as one."""
        stopped = bool(tokens) and tokens[-1] in stop_tokens
        text = self._tokenizer.decode(list(tokens[:-1] if stopped else tokens), skip_special_tokens=False)
        # Some templates open the thought themselves, so that the completion holds only the closing tag.
        lead = self._tokenizer.decode(list(prompt_tokens[-_THOUGHT_TAG_TOKENS:]), skip_special_tokens=False)
        return Reply(f"<think>{text}" if lead.rstrip().endswith("<think>") else text, len(tokens), stopped)

    def replies(self, sampling: Sampling, token_ids: Sequence[Sequence[int]]) -> list[Reply]:
        return [self.reply(tokens, sampling.stop_tokens, sampling.prompt_tokens) for tokens in token_ids]

    def _render_safely(self, messages: Sequence[ChatMessage], tools: Sequence[Schema]) -> tuple[str, str]:
        chat, offered, cut = self._arrange_safely(messages, tools)
        return self._render(chat, offered), cut

    def _arrange_safely(
        self, messages: Sequence[ChatMessage], tools: Sequence[Schema]
    ) -> tuple[Chat, list[Schema] | None, str]:
        """The chat and the tools as the template takes them, and the mark at which to cut its text.

        Cutting each special-token string after its first character keeps a problem or a tool from forging a turn.
        """
        whole = json.dumps([[message.model_dump() for message in messages], tools], ensure_ascii=False)
        cut = next(mark for number in count() if (mark := f"\ufdd0{number}\ufdd1") not in whole)
        chat: Chat = [{"role": message.role, "content": message.content} for message in messages]
        offered = None
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            marked = [
                each.model_copy(update={"content": _mark(each.content, self._tag_start, cut)})
                if each.role == "tool"
                else each
                for each in messages
            ]
            chat, offered = self.form.arrange(marked, tools)
        return _mark(chat, self._special_start, cut), _mark(offered, self._special_start, cut), cut

    def _encode_pieces(self, text: str, cut: str) -> tuple[int, ...]:
        pieces = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in text.split(cut))
        return tuple(token for piece in pieces for token in piece.ids)

    def _render(self, messages: Chat, tools: list[Schema] | None = None, opens_reply: bool = True) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=opens_reply, tools=tools, documents=None, **self._variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise PrimeError(f"The chat template in {self._folder} failed: {str(error)[:200]!r}.") from None


def _match_starts(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?={'|'.join(map(re.escape, sorted(texts))) or '(?!)'}).", re.DOTALL)


def _mark(value: Any, starts: re.Pattern[str], cut: str) -> Any:
    if isinstance(value, dict):
        return {_mark(name, starts, cut): _mark(field, starts, cut) for name, field in value.items()}
    if isinstance(value, list):
        return [_mark(item, starts, cut) for item in value]
    return starts.sub(lambda hit: hit[0] + cut, value) if isinstance(value, str) else value


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises the base class
        raise PrimeError(f"Cannot load {path}: {error}. Save the tokenizer there with save_pretrained.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise PrimeError(f"{path} is not a valid JSON object: {error}.") from None


def _find_named_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str) and text}


def _compile_template(folder: Path, config: dict[str, Any]) -> tuple[jinja2.Template, set[str]]:
    """The template, and the variables that it reads."""
    file = folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    if not source:
        raise PrimeError(f"{folder} has no chat template. Use an instruction-tuned model, or add {file.name}.")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_TEMPLATE_DATE.strftime)
    try:
        # `generation` blocks only mark the assistant's tokens for supervised training.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
        return sandbox.from_string(source), jinja2.meta.find_undeclared_variables(sandbox.parse(source))
    except jinja2.TemplateError as error:
        raise PrimeError(f"The chat template in {folder} is not valid: {error}.") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
