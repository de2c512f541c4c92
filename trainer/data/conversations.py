"""Conversations as tokens, with weights that pick out what the assistant says."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from meshfit.data.batched import Dataset, innermost, is_datasets_table, unformatted
from meshfit.data.messages import Messages, from_json, is_learned, plain, read_messages, read_tools
from meshfit.data.sources import Source, open_indexable
from meshfit.data.templates import Template, read_variables
from meshfit.data.texts import Encoder, Item, Texts, Tokenizer, Tokens
from meshfit.data.transcripts import Transcript, transcripts_of
from meshfit.errors import UsageError
from meshfit.trees import Example, Json


def chat(
    source: Dataset,
    tokenizer: Tokenizer,
    *,
    field: str = "messages",
    options: Mapping[str, object] | None = None,
) -> Source:
    """Tokenises conversations into `inputs`, `targets` and `weights`, by the chat template.

    Weights are 1 on the assistant's words and end of turn. Each answer follows exactly the tokens
    that the model is served at that turn; where that takes several sequences, `pack` makes them.

    Args:
        source: Examples with a list of messages under `field`, and perhaps `tools`.
        tokenizer: A fast one from `transformers`, with a chat template.
        field: The name of the messages.
        options: Variables for the template, such as `enable_thinking`.
    """
    if not getattr(tokenizer, "chat_template", None):
        raise UsageError(
            f"chat: this {type(tokenizer).__name__} has no chat template. Give a tokenizer from "
            "transformers.AutoTokenizer for an instruction-tuned model, or set its chat_template."
        )
    options = options.to_dict() if hasattr(options, "to_dict") else options  # type: ignore[union-attr]
    variables = read_variables({} if options is None else options, "chat: options")
    opened = open_indexable(source, "chat")
    opened = opened if opened.transforms else Source(unformatted(opened.raw))
    table = innermost(opened.raw)
    features = dict(table.features) if is_datasets_table(table) else {}
    texts = Texts(opened, Conversations(tokenizer, field, variables, features))
    texts.encoder.encode([texts.item(0)])  # Most mistakes are in every example.
    return Source(texts)


class Conversations(Encoder):
    """The encoder behind `chat`. An item's value is its messages and its template's variables."""

    caller, has_weights, holds_the_gil = "chat", True, True

    def __init__(self, tokenizer: Tokenizer, field: str, variables: Json, features: Json) -> None:
        """`features` are the types of the columns, if the source is a `datasets` table."""
        super().__init__(tokenizer, field)
        self._variables, self._features = variables, features
        self._templates: dict[object, Template] = {}

    def read(self, example: Example) -> tuple[Messages, Json]:
        def value(name: str) -> object:
            return plain(example.get(name), self._features.get(name))

        is_pair = (
            isinstance(example, Mapping) and self.field not in example and "completion" in example
        )
        if is_pair and isinstance(prompt := value("prompt"), list):
            rest = value("completion")
            context = [x | {"weight": 0} if isinstance(x, dict) else x for x in prompt]
            messages = read_messages(
                context + rest if isinstance(rest, list) else rest, "completion"
            )
        else:
            self.value_in(example)
            messages = read_messages(value(self.field), self.field)
        own = from_json(value("chat_template_kwargs") or {}, "the text of 'chat_template_kwargs'")
        variables = read_variables(own, "'chat_template_kwargs'")
        return messages, variables | ({"tools": x} if (x := read_tools(value("tools"))) else {})

    def settings(self) -> object:
        tokenizer = self.tokenizer
        return tokenizer.chat_template, tokenizer.special_tokens_map, self._variables

    def ends(self) -> list[int]:
        ids = self.tokenizer.get_added_vocab()
        return sorted({ids[x.end] for x in self._templates.values() if x.end})

    def encode(self, items: Sequence[Item]) -> list[list[Tokens]]:
        found = []
        for item in items:
            with self.naming(item.index):
                transcripts = transcripts_of(*self._prepared(item))
                found.append([x for each in transcripts for x in self._sequences(each)])
        return found

    def whole(self, item: Item) -> Tokens:
        (sequences,) = self.encode([item])
        with self.naming(item.index):
            if len(sequences) > 1:
                raise UsageError(
                    f"the conversation needs {len(sequences)} sequences, since its earlier turns "
                    "are rendered or tokenised otherwise once later ones follow. Give the source "
                    "to meshfit.data.pack, or give all answers but the last weight 0."
                )
            if sequences:
                return sequences[0]
            template, messages = self._prepared(item)
            ids = np.array(self._ids(template.render(messages)))
            return Tokens(ids, np.zeros(len(ids), bool))

    def is_as_in_format_1(self, item: Item) -> bool:
        """Whether a run of format 1 had the same row for `item`: all of it, rendered once."""
        template, messages = self._prepared(item)
        if template.reads_the_clock or messages != item.value[0] or _has_null(item.value):
            return False
        if not all(is_learned(x) for x in messages if x["role"] == "assistant"):
            return False
        (sequences,) = self.encode([item])
        return [x.ids.tolist() for x in sequences] == [self._ids(template.render(messages))]

    def _prepared(self, item: Item) -> tuple[Template, Messages]:
        messages, variables = item.value
        variables = self._variables | variables
        # Its habits may depend on its switches, and on whether it has tools.
        kind = frozenset((name, x is True, x is False) for name, x in variables.items())
        if kind not in self._templates:
            self._templates[kind] = Template(self.tokenizer, variables)
        template = self._templates[kind].given(variables)
        return template, template.adapted(messages)

    def _ids(self, text: str) -> list[int]:
        return self.backend().encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _added(self) -> dict[int, str]:
        return {id_: token for token, id_ in self.tokenizer.get_added_vocab().items()}

    def _sequences(self, transcript: Transcript) -> Iterator[Tokens]:
        """A transcript's tokens. An answer that begins or ends inside one is set apart."""
        text = transcript.text
        try:
            encoding = self.backend().encode(text, add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise UsageError("the text is not Unicode. Fix or drop it.") from error
        ids, (starts, ends) = encoding.ids, np.array(encoding.offsets).T.copy()
        array, weights = np.array(ids, np.int32), np.zeros(len(ids), bool)
        # Text is cut at added tokens first, so only that after the last one can be read otherwise.
        added = np.flatnonzero([id_ in self._added for id_ in ids])
        cuts = starts[added]
        for start, end in transcript.answers:
            count = cuts.searchsorted(start)
            anchor, since = (added[count - 1], cuts[count - 1]) if count else (0, 0)
            served = self._ids(text[since:start])
            first, stop = anchor + len(served), starts.searchsorted(end)
            if ids[anchor:first] == served and not text[end : ends[stop - 1]].strip():
                weights[first:stop] = True
            else:
                answer = self._after(served, text[since:start], text[start:end])
                own = np.concatenate(
                    [array[:anchor], served, answer], dtype=np.int32, casting="unsafe"
                )
                yield Tokens(own, np.arange(len(own)) >= first)
        if weights.any():
            yield Tokens(array, weights)

    def _spelling(self, ids: list[int]) -> str:
        return "".join(map(self.backend().id_to_token, ids))

    def _after(self, served: list[int], prompt: str, answer: str) -> list[int]:
        """Tokens that spell `answer` when they follow `served`, the tokens of `prompt` alone."""
        wanted = self._spelling(self._ids(prompt + answer))
        # Some tokenizers put a space before a text, but not after a new line or a special token.
        for before in ("", "\n", *itertools.islice(self._added.values(), 1)):
            ids = self._ids(before + answer)[len(self._ids(before)) :]
            if self._spelling(served + ids) == wanted:
                return ids
        raise UsageError(
            "a token spans two turns, so they cannot be told apart. Set tokenizer.chat_template to "
            "one that puts a special token or a new line between them."
        )


def _has_null(value: object) -> bool:
    if isinstance(value, dict):
        return any((x is None and key != "content") or _has_null(x) for key, x in value.items())
    return isinstance(value, list | tuple) and any(map(_has_null, value))
