"""Conversations as tokens, with weights that pick out what the assistant says."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshfit.data.sources import Dataset, Source, open_indexable
from meshfit.errors import UsageError, suggest
from meshfit.trees import Example, Json

Messages = list[Json]
_MARK = "Qz7meshfit7zQ"
_FIX = "Set tokenizer.chat_template to one that appends each turn, as ChatML does."
_FORM = "a list such as [{'role': 'user', 'content': ...}, {'role': 'assistant', 'content': ...}]"


def chat(source: Dataset, tokenizer: Any, *, field: str = "messages") -> Source:
    """Tokenises conversations into `inputs`, `targets` and `weights`, by the chat template.

    Each example of `source` has a list of messages under `field`, and may have `tools`. `tokenizer`
    is a fast one from `transformers`. Weights are 1 on the assistant's words and end of turn.
    """
    if not getattr(tokenizer, "chat_template", None):
        raise UsageError(
            f"chat: this {type(tokenizer).__name__} has no chat template. Give a tokenizer from "
            "transformers.AutoTokenizer for an instruction-tuned model, or set its chat_template."
        )
    if not getattr(tokenizer, "is_fast", False):
        raise UsageError(
            "chat needs to know where each token is in the text, which this tokenizer does not "
            "tell. Load one that has a tokenizer.json."
        )
    conversations = Conversations(open_indexable(source, "chat"), tokenizer, field)
    conversations[0]  # Most mistakes are in every example.
    return Source(conversations)


class Conversations:
    """The dataset behind `chat`. It tokenises each conversation as it is read."""

    def __init__(self, source: Source, tokenizer: Any, field: str) -> None:
        self._source, self._tokenizer, self._field = source, tokenizer, field
        with _prefixed("chat"):
            self._template = _Template(tokenizer)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        example = self._source[index]
        with _prefixed(f"chat, index {index}"):
            messages, options = self._read(example)
            text = self._template.render(messages, **options)
            encoded = self._tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            offsets = np.array(encoded["offset_mapping"]).reshape(-1, 2)
            weights = np.zeros(len(offsets), np.float32)
            for start, end in self._template.spans(text, messages, **options):
                in_turn = (offsets[:, 1] > start) & (offsets[:, 0] < end)
                _require_whole_tokens(text, start, end, offsets[in_turn])
                weights[in_turn] = 1
        tokens = np.array(encoded["input_ids"], np.int32)
        return {"inputs": tokens[:-1], "targets": tokens[1:], "weights": weights[1:]}

    def _read(self, example: Example) -> tuple[Messages, Json]:
        if not isinstance(example, Mapping):
            raise UsageError(
                f"the example is a {type(example).__name__}. Give a dict with {self._field!r}."
            )
        if self._field not in example:
            raise UsageError(f"it has no field {self._field!r}. {suggest(self._field, example)}")
        messages = _without_nulls(example[self._field])
        if not (isinstance(messages, list) and all(map(_is_message, messages))):
            raise UsageError(f"{self._field!r} is {messages!r:.120}. It must be {_FORM}.")
        roles = [message["role"] for message in messages]
        if "assistant" not in roles:
            raise UsageError(
                f"the conversation has no assistant turn to learn from (its roles are "
                f"{sorted(set(roles))}). Drop it, or give the answers the role 'assistant'."
            )
        if roles[0] == "assistant":
            raise UsageError("the assistant speaks first. Put a system or user turn before it.")
        tools = _without_nulls(example.get("tools"))
        return messages, {"tools": tools} if tools else {}

    def digest(self) -> str:
        """A hash of all that decides the tokens, which is much cheaper than making them."""
        tokenizer = self._tokenizer
        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        settings |= {"truncation": None, "padding": None}  # Each call sets these anew.
        about = [settings, tokenizer.chat_template, tokenizer.special_tokens_map]
        about += [tokenizer.split_special_tokens, self._template.sample]
        total = hashlib.sha256(repr(about).encode())
        for index in range(len(self)):
            with _prefixed(f"chat, index {index}"):
                total.update(repr(self._read(self._source[index])).encode())
        return total.hexdigest()


class _Template:
    """Renders a tokenizer's chat template, and finds the assistant's turns in the text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        asked = [{"role": "user", "content": "Hello"}]
        self.sample = self.render([*asked, {"role": "assistant", "content": _MARK}])
        before, found, after = self.sample.partition(_MARK)
        if not (found and after):
            what = "marks no end of a turn" if found else "leaves out what the assistant says"
            raise UsageError(f"the chat template {what}, so turns cannot be told apart. {_FIX}")
        prompt = self.render(asked, prompt=True)
        # Without a prompt of its own, the template's heading would pass for the assistant's words.
        self._heading = (
            before.removeprefix(prompt).rstrip(" ") if prompt == self.render(asked) else ""
        )
        special = [t for t in tokenizer.get_added_vocab() if t.strip() and t in after]
        self._end = min(special, key=lambda token: (after.index(token), -len(token)), default=None)

    def render(self, messages: Messages, prompt: bool = False, **options: Any) -> str:
        import jinja2

        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the chat template refuses the conversation: {error}") from error

    def spans(self, text: str, messages: Messages, **options: Any) -> Iterator[tuple[int, int]]:
        """Where in `text` each of the assistant's turns is, up to and including its end token."""
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self.render(messages[:index], prompt=True, **options) + self._heading
            closed = self.render(messages[: index + 1], **options)
            if not (text.startswith(prompt) and closed.startswith(prompt)):
                raise _rewritten(index)
            end = len(closed)
            if not text.startswith(closed):
                end = self._end_of_earlier_turn(text, len(prompt), messages, index, options)
            elif self._end and self._end in closed[len(prompt) :]:
                end = closed.rindex(self._end) + len(self._end)
            yield len(prompt), end

    def _end_of_earlier_turn(
        self, text: str, start: int, messages: Messages, index: int, options: Json
    ) -> int:
        """Where a turn ends, under a template that renders the last turn differently (Qwen 3)."""
        end = self._end
        if not end or end not in text[start:] or end in str(messages[index]):
            raise _rewritten(index)
        stop, changed = text.index(end, start) + len(end), [*messages]
        changed[index + 1] = {**messages[index + 1], "content": _MARK}
        if self.render(changed, **options).find(_MARK) < stop:
            raise _rewritten(index)
        return stop


def _rewritten(index: int) -> UsageError:
    return UsageError(
        f"the chat template changes earlier text as turns are added, so message {index} cannot be "
        f"told apart from the others. {_FIX}"
    )


def _without_nulls(value: object) -> Any:
    """Drops the None entries that a `datasets` table gives a message for keys that it lacks."""
    if isinstance(value, Mapping):
        kept = {key: x for key, x in value.items() if x is not None or key == "content"}
        return {key: _without_nulls(x) for key, x in kept.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_without_nulls(x) for x in value]
    return value


def _is_message(message: object) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str | list) or "tool_calls" in message


def _require_whole_tokens(text: str, start: int, end: int, offsets: np.ndarray) -> None:
    """Raises if the tokens of the turn `text[start:end]` hold more than whitespace outside it."""
    if not len(offsets) or (text[offsets[0, 0] : start] + text[end : offsets[-1, 1]]).strip():
        raise UsageError(
            "a token spans two turns, so they cannot be told apart. Set tokenizer.chat_template to "
            "one that puts a special token or a new line between them."
        )


@contextlib.contextmanager
def _prefixed(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error.__cause__
