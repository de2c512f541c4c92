"""Finds the assistant's turns in the text that a chat template makes of a conversation."""

from collections.abc import Iterator
from typing import Any

from meshfit.errors import UsageError

Messages = list[dict[str, Any]]
_MARK = "Qz7meshfit7zQ"
_FIX = "Set tokenizer.chat_template to one that appends each turn, as ChatML does."


class Template:
    """A tokenizer's chat template. A turn starts where the generation prompt for it ends, and
    both ends are checked against the whole conversation's text."""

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
        self, text: str, start: int, messages: Messages, index: int, options: dict[str, Any]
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
