"""Lays a conversation out as texts in which each answer follows the prompt that is served for it.

An answer joins the text of the one before if its prompt begins with that text. Otherwise the
template has rewritten an earlier turn, and the answer begins a new text.

Rendering every prompt in full would cost the square of the length. So far into a text, the
template is shown only the opening and the last few turns. The result is compared with full
renderings, at the text's end and each time that it has doubled; if one differs, all are made.
"""

import contextlib
import dataclasses

from meshfit.data.messages import Messages, is_learned
from meshfit.data.templates import Template
from meshfit.errors import UsageError

# How many answers the template is shown before the earlier ones are left out.
_WINDOW = 8


@dataclasses.dataclass
class Transcript:
    """A text, and the start and end of each answer in it that is learned."""

    pieces: list[str] = dataclasses.field(default_factory=list)
    answers: list[tuple[int, int]] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, context: str, answer: str) -> None:
        start = (self.answers[-1][1] if self.answers else 0) + len(context)
        self.pieces += [context, answer]
        self.answers.append((start, start + len(answer)))


def transcripts_of(template: Template, messages: Messages) -> list[Transcript]:
    """The texts that hold each learned answer once."""
    learned = [index for index, message in enumerate(messages) if is_learned(message)]
    found = None
    if len(learned) > _WINDOW:
        with contextlib.suppress(UsageError):  # The template may miss what it was not shown.
            found = _lay_out(template, messages, learned, _WINDOW)
    found = found or _lay_out(template, messages, learned, len(learned))
    if found and (whole := template.render(messages)).startswith(last := found[-1].text):
        found[-1].pieces.append(whole[len(last) :])
    return found


def _lay_out(
    template: Template, messages: Messages, learned: list[int], window: int
) -> list[Transcript]:
    """The transcripts, or none if leaving turns out has changed how the others are rendered."""
    opening = next(i for i, message in enumerate(messages) if i and message["role"] == "assistant")
    found: list[Transcript] = []
    # Messages from `opening` to `first` are left out. `shown` is the rest, to the last answer.
    first, shown, last = opening, "", 0

    def turn(index: int, start: int) -> tuple[str, str]:
        return template.turn(messages[:opening] + messages[start : index + 1], index)

    def is_wrong() -> bool:
        return first != opening and found[-1].text != "".join(turn(last, opening))

    for index in learned:
        if found and (count := len(found[-1].answers)) % window == 0:
            if count.bit_count() == 1 and is_wrong():
                return []
            first, shown = last, "".join(turn(last, last))
        prompt, answer = turn(index, first)
        if first != opening and not prompt.startswith(shown):
            if is_wrong():
                return []
            first, shown = opening, found[-1].text
            prompt, answer = turn(index, first)
        if not (found and prompt.startswith(shown)):
            found, shown = [*found, Transcript()], ""
        found[-1].add(prompt[len(shown) :], answer)
        shown, last = prompt + answer, index
    return [] if is_wrong() else found
