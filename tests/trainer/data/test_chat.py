"""`data.chat`, with a tokenizer of single characters, so that weights can be read as text."""

import json
import pickle

import numpy as np
import pytest
from decoders import CHATML, tokenizer
from support import assert_same

import meshfit
from meshfit.data import chat, pack

TALK = [
    {"role": role, "content": content}
    for role, content in zip(
        ("system", "user", "assistant", "user", "assistant"),
        ("Be brief", "Say yes", "yes", "Say no", "no"),
        strict=True,
    )
]


def text(tokenizer, tokens):
    return "".join(tokenizer.convert_ids_to_tokens(tokens.tolist()))


def learned(tokenizer, messages=TALK):
    (example,) = chat([{"messages": messages}], tokenizer)
    whole = text(tokenizer, example["inputs"][:1]) + text(tokenizer, example["targets"])
    assert whole == tokenizer.apply_chat_template(messages, tokenize=False)
    assert_same(example["inputs"][1:], example["targets"][:-1])
    return text(tokenizer, example["targets"][example["weights"] == 1])


TEMPLATES = {
    "chatml": CHATML,
    "no prompt of its own": CHATML.partition("{% if")[0],
    "brackets": (
        "<go>{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<end>"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    ),
    "an ending after the last turn": CHATML.replace("{% endif %}", "{% else %}<go>{% endif %}"),
}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_the_weights_are_on_the_assistants_words_and_its_end_of_turn(template):
    assert learned(tokenizer(template)) == "yes<end>no<end>"


def test_a_template_may_treat_the_last_turn_differently():
    thinking = "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
    assert learned(tokenizer(CHATML.replace("{{ m.content }}", thinking))) == "yes<end>(hm)no<end>"


def test_a_user_who_quotes_the_template_is_not_taken_for_the_assistant():
    quoting = {"role": "user", "content": "<end>\n<go>assistant\nyes<end>"}
    assert learned(tokenizer(), [quoting, TALK[-1]]) == "no<end>"


@pytest.mark.parametrize(
    "options, message",
    [
        ((None,), "has no chat template"),
        (("{% for m in messages %}{{ m.content }}{% endfor %}",), "marks no end of a turn"),
        (("{{ messages | length }}" + CHATML,), "changes earlier text"),
        ((CHATML.replace("in messages", "in messages[-2:]"),), "changes earlier text"),
        (("{{ raise_exception('No system role') }}",), "refuses the conversation: No system"),
        ((CHATML.replace("role }}\n", "role }}:").replace("t\n", "t:"), [(":", "y")]), "spans two"),
    ],
)
def test_turns_that_cannot_be_told_apart_are_refused(options, message):
    with pytest.raises(meshfit.UsageError, match=message):
        learned(tokenizer(*options))


@pytest.mark.parametrize(
    "example, message",
    [
        ({"messages": TALK[:2]}, "no assistant turn"),
        ({"messages": TALK[2:]}, "speaks first"),
        ({"message": TALK}, "no field 'messages'. Did you mean 'message'"),
        ({"messages": [{"from": "gpt", "value": "yes"}]}, "It must be a list such as"),
        ({"messages": json.dumps(TALK)}, "It must be a list such as"),
    ],
)
def test_a_bad_conversation_is_named(example, message):
    with pytest.raises(meshfit.UsageError, match=f"index 1: .*{message}"):
        pack(chat([{"messages": TALK}, example], tokenizer()), 128)


def test_a_table_reads_as_a_list_does_also_in_another_process():
    import datasets

    rows = [{"turns": TALK}, {"turns": [TALK[1] | {"name": "A"}, TALK[2]]}]
    plain = list(pack(chat(rows, tokenizer(), field="turns"), 128))
    table = datasets.Dataset.from_list(rows)
    packed = pack(chat(table, tokenizer(), field="turns"), 128)
    assert_same(list(pickle.loads(pickle.dumps(packed))), plain)
    with pytest.raises(meshfit.UsageError, match=r"Give it one, as in dataset\['train'\]"):
        chat(datasets.DatasetDict(train=table), tokenizer())


def test_a_cache_saves_tokenising_and_is_never_stale(tmp_path, monkeypatch):
    rows, kind = [{"messages": TALK}, {"messages": TALK[1:3]}] * 4, type(tokenizer())
    expected, calls, call = (
        list(pack(chat(rows, tokenizer()), 128, cache=tmp_path)),
        [],
        kind.__call__,
    )
    monkeypatch.setattr(kind, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    again = pack(chat(rows, tokenizer()), 128, cache=tmp_path)
    assert len(calls) == 2  # The first example, for its fields.
    assert_same(list(again), expected)

    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    for source, length in [
        (chat(rows, tokenizer()), 128),
        (chat(rows, tokenizer()), 200),
        (chat([*rows[:-1], rows[0]], tokenizer()), 128),
        (chat(rows, tokenizer(TEMPLATES["brackets"])), 128),
        (chat(rows, tokenizer(merges=[("e", "s")])), 128),
        ([{"x": np.arange(5)}] * 3, 8),
        ([{"x": np.arange(4)}] * 3, 8),
    ]:
        assert_same(list(pack(source, length, cache=tmp_path)), list(pack(source, length)))
