"""Reads conversations in the OpenAI and TRL formats, and checks them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshfit.errors import UsageError
from meshfit.trees import Json

Messages = list[Json]
_FORM = "a list such as [{'role': 'user', 'content': ...}, {'role': 'assistant', 'content': ...}]"


def plain(value: object, feature: object = None) -> Any:
    """`value` in lists and dicts. `feature` is its type, if it comes from a `datasets` table.

    A table gives every struct all the keys that any has, with None for those that it lacked.
    """
    if isinstance(value, Mapping):
        if not isinstance(feature, Mapping):
            return {key: plain(x) for key, x in value.items()}
        own = ("content",) if "role" in feature else ()  # A call of a tool may have no words.
        kept = {key: x for key, x in value.items() if x is not None or key in own}
        return {key: plain(x, feature.get(key)) for key, x in kept.items()}
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        return value.item()
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(x, getattr(feature, "feature", None)) for x in value]
    return value


def from_json(value: object, what: str) -> Any:
    """`value`, parsed if it is text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} {value!r:.80} is not JSON ({error}). Fix or drop it.") from None


def read_tools(value: object) -> list[Json] | None:
    if not (tools := value and from_json(value, "the text of 'tools'")):
        return None
    if not isinstance(tools, list):
        raise UsageError(f"'tools' is {tools!r:.80}. It must be a list of JSON schemas.")
    return [from_json(tool, "the tool") for tool in tools]


def read_messages(value: object, field: str) -> Messages:
    """The messages in `value`, without the keys that are there only to say that they are not."""
    if not (isinstance(value, list) and all(isinstance(x, dict) for x in value)):
        raise UsageError(f"{field!r} is {value!r:.120}. It must be {_FORM}.")
    messages = [{key: x for key, x in m.items() if _is_given(key, x)} for m in value]
    for index, message in enumerate(messages):
        if not _is_message(message):
            raise UsageError(
                f"in {field!r}, message {index} is {message!r:.120}. It must be {_FORM}."
            )
        if message.get("weight", 1) not in (0, 1):
            raise UsageError(f"message {index} has weight {message['weight']!r}. Give 0 or 1.")
        if has_parts(message) and not all(map(_is_text_part, message["content"])):
            raise UsageError(
                f"message {index} has the content {message['content']!r:.120}. Only text can be "
                "tokenised: give a string, or parts such as {'type': 'text', 'text': ...}."
            )
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise UsageError(
            f"the conversation has no assistant turn to learn from (its roles are "
            f"{sorted(set(roles))}). Drop it, or give the answers the role 'assistant'."
        )
    if is_learned(messages[0]):
        raise UsageError(
            "the assistant speaks first. Put a system or user turn before it, or give it weight 0."
        )
    return messages


def _is_given(key: str, value: object) -> bool:
    return key == "content" or not (value is None or (key == "tool_calls" and value == []))


def _is_message(message: Json) -> bool:
    role, calls = message.get("role"), message.get("tool_calls", [])
    kinds = (str, list, dict, int, float) if role in ("tool", "ipython") else (str, list)
    has_calls = isinstance(calls, list) and all(isinstance(call, dict) for call in calls)
    return (
        isinstance(role, str)
        and has_calls
        and bool(calls or isinstance(message.get("content"), kinds))
    )


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def has_parts(message: Json) -> bool:
    """Whether the content is a list of parts. A tool may also return a list of its own."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return message["role"] not in ("tool", "ipython") or (
        bool(content) and all(map(_is_text_part, content))
    )


def is_learned(message: Json) -> bool:
    return message["role"] == "assistant" and bool(message.get("weight", 1))


def text_of(message: Json) -> str:
    content = message.get("content")
    return (
        "".join(part["text"] for part in message["content"])
        if has_parts(message)
        else content or ""
    )


def functions_of(message: Json) -> list[Json]:
    """The name and the arguments of each call of a tool, as the message's own dicts."""
    calls = message.get("tool_calls", ())
    return [x["function"] if isinstance(x.get("function"), dict) else x for x in calls]
