"""Renders a tokenizer's chat template, and finds out its habits by trying it."""

import copy
import datetime
import functools
import json
import re
from collections.abc import Mapping

from meshfit.data.messages import Messages, from_json, functions_of, has_parts, text_of
from meshfit.data.texts import Tokenizer
from meshfit.errors import UsageError
from meshfit.trees import Json

# What a template's clock says. Llama 3's templates use this date when they have no clock.
_NOW = datetime.datetime(2024, 7, 26, tzinfo=datetime.UTC)
# `transformers` lets no function through to a template, but a macro hides its own.
_CLOCK = (
    "{%% macro strftime_now(format) %%}{%% for piece in format.split('%%%%') %%}"
    "{%% set now = namespace(text=piece) %%}{%% for code, value in %s %%}"
    "{%% set now.text = now.text.replace(code, value) %%}{%% endfor %%}"
    "{{ now.text }}{{ '' if loop.last else '%%' }}{%% endfor %%}{%% endmacro %%}\n"
)
# The arguments of `apply_chat_template` that are no variables, or that are set here.
_RESERVED = {
    *("messages", "conversation", "chat_template", "tokenize", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}
_MARK, _OTHER_MARK = "Qz7meshfit7zQ", "Qz8meshfit8zQ"
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": _MARK}
_FIX = "Set tokenizer.chat_template to one that appends each turn, as ChatML does."


def read_variables(value: object, what: str) -> Json:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise UsageError(
            f"{what} is {value!r:.80}. Give a dict, as in {{'enable_thinking': False}}."
        )
    if taken := sorted(_RESERVED & value.keys()):
        raise UsageError(f"{what} has {taken[0]!r}, which is no variable of a template. Drop it.")
    return dict(value)


@functools.lru_cache(16)
def _with_a_still_clock(template: str) -> str:
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%[-_0^]?[A-Za-z]", template)))
    return _CLOCK % json.dumps([[code, _NOW.strftime(code)] for code in codes]) + template


class Template:
    """A chat template with its variables."""

    def __init__(self, tokenizer: Tokenizer, variables: Json) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._habits: dict[str, bool] = {}
        before, found, after = self.render([_QUESTION, _ANSWER]).partition(_MARK)
        if not (found and after):
            what = "marks no end of a turn" if found else "leaves out what the assistant says"
            raise UsageError(f"the chat template {what}, so turns cannot be told apart. {_FIX}")
        prompt = self.render([_QUESTION], prompt=True)
        between = before[len(prompt) :] if before.startswith(prompt) else ""
        # Without a prompt of its own, the template's heading would pass for the assistant's words.
        self._heading = between.rstrip(" ") if prompt == self.render([_QUESTION]) else ""
        self._opening = between.removeprefix(self._heading)  # What the model says before its words.
        special = [t for t in tokenizer.get_added_vocab() if t.strip() and t in after]
        # The special token that ends a turn, if there is one.
        self.end = min(special, key=lambda token: (after.index(token), -len(token)), default="")

    def given(self, variables: Json) -> "Template":
        """This template with other values of its variables, which leave its habits as they are."""
        template = copy.copy(self)
        template._variables = variables
        return template

    @property
    def reads_the_clock(self) -> bool:
        return "strftime_now" in str(self._tokenizer.chat_template)

    def render(self, messages: Messages, prompt: bool = False) -> str:
        import jinja2

        tokenizer, variables = self._tokenizer, self._variables
        try:
            text = _with_a_still_clock(tokenizer.get_chat_template(None, variables.get("tools")))
            return tokenizer.apply_chat_template(
                messages,
                chat_template=text,
                tokenize=False,
                add_generation_prompt=prompt,
                **variables,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the chat template refuses the conversation: {error}") from error

    def adapted(self, messages: Messages) -> Messages:
        """`messages`, with parts joined and arguments parsed only if this template needs that."""
        messages = copy.deepcopy(messages)
        for message in messages:
            if has_parts(message) and not self._can_show_parts(message["role"]):
                message["content"] = text_of(message)
            for function in functions_of(message):
                if isinstance(text := function.get("arguments"), str) and not self._takes_json():
                    function["arguments"] = from_json(
                        text or "{}", "the text of a call's arguments"
                    )
        return messages

    def _can_show_parts(self, role: str) -> bool:
        if role not in self._habits:
            parts = [{"type": "text", "text": mark} for mark in (_MARK, _OTHER_MARK)]
            message: Json = {"role": role, "content": parts}
            around: dict[str, Messages] = {"system": [message, _QUESTION], "user": [message]}
            text = self._tried(around.get(role, [_QUESTION, message]))
            # Some print the list itself, or only its first part.
            self._habits[role] = bool(re.search(rf"{_MARK}\s*{_OTHER_MARK}", text))
        return self._habits[role]

    def _takes_json(self) -> bool:
        """Whether arguments may stay JSON text: they render as a dict does, or a dict does not."""

        def rendered(arguments: object) -> str:
            function = {"name": "f", "arguments": arguments}
            calls = [{"id": "a" * 9, "type": "function", "function": function}]
            forms = ({"role": "assistant", "content": x, "tool_calls": calls} for x in ("", None))
            return next(filter(None, (self._tried([_QUESTION, form]) for form in forms)), "")

        if "arguments" not in self._habits:
            value = {_MARK: _OTHER_MARK}
            as_text, as_dict = rendered(json.dumps(value)), rendered(value)
            needs_text = _MARK not in as_dict or repr(value) in as_dict
            self._habits["arguments"] = _MARK in as_text and (as_text == as_dict or needs_text)
        return self._habits["arguments"]

    def _tried(self, messages: Messages) -> str:
        try:
            return self.render(messages)
        except UsageError:
            return ""

    def turn(self, messages: Messages, index: int) -> tuple[str, str]:
        """The prompt that is served for the last of `messages`, and the answer to its end token.

        `index` is that message's number in the conversation, for errors.
        """
        earlier = messages[:-1]
        prompt, closed = self.render(earlier, prompt=True) + self._heading, self.render(messages)
        context = prompt
        if not closed.startswith(prompt):  # Adding the answer has changed what comes before it.
            before, found, _ = self.render([*earlier, _ANSWER]).partition(_MARK)
            context = before.removesuffix(self._opening)
            context = context if prompt[-1:] == " " else context.rstrip(" ")
            if not (found and closed.startswith(context)):
                raise UsageError(
                    f"the chat template renders message {index} in a way that cannot follow its "
                    "prompt, as when it has thoughts and `options` turn thinking off. Make the two "
                    "agree, or give the message weight 0."
                )
        said, end, _ = closed[len(context) :].rpartition(self.end) if self.end else ("",) * 3
        said = said if end else closed[len(context) :]
        self._require_shown(messages, index, said)
        return prompt, said + end

    def _require_shown(self, messages: Messages, index: int, said: str) -> None:
        """Raises unless the last message's words and calls are in `said`, its rendered text."""
        *earlier, message = messages
        content, shown = text_of(message), "".join(said.split())
        lost = [f["name"] for f in functions_of(message) if str(f.get("name", "")) not in said]
        # Templates move the spaces around tags such as <think>, or put the tag in the prompt.
        for piece in re.split(r"<[^<>\s]*>", content):
            if "".join(piece.split()) not in shown:
                changed = message | {"content": content.replace(piece, _MARK)}
                # It may only be escaped. Then other words give another text.
                if self.render([*earlier, changed]) == self.render(
                    [*earlier, message | {"content": content}]
                ):
                    lost.append(piece.strip())
        if lost:
            raise UsageError(
                f"the chat template leaves {lost[0]!r:.60} out of message {index}, so that answer "
                "cannot be learned. Use a template that renders it, or give the message weight 0."
            )
