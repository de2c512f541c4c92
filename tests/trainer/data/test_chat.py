"""`data.chat`, with a tokenizer of single characters, so that weights can be read as text."""

import copy
import json
import pickle

import numpy as np
import pytest
from decoders import CHATML, tokenizer
from support import assert_same

import meshfit
from meshfit.data import chat, pack, take, transform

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


def exchanges(count, answer="yes"):
    turns = ((("user", f"Say {i}"), ("assistant", f"{answer} {i}")) for i in range(count))
    return [TALK[0], *({"role": role, "content": words} for pair in turns for role, words in pair)]


def answers(tokenizer, source, length=4096):
    """The tokens before each learned answer of a source, and that answer as text."""
    found = []
    for row in pack(source, length):
        for segment in range(1, row["segments"].max() + 1):
            inputs, targets, weights = (
                row[n][row["segments"] == segment] for n in ("inputs", "targets", "weights")
            )
            edges = np.flatnonzero(np.diff(weights, prepend=0, append=0)).reshape(-1, 2)
            found += [(inputs[: a + 1].tolist(), text(tokenizer, targets[a:b])) for a, b in edges]
    return sorted(found)


def served(tokenizer, messages, index, **options):
    return tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, **options)[
        "input_ids"
    ]


def changed(new, old="{{ m.content }}"):
    return CHATML.replace(old, new)


# Each has a habit of a published family, and says what the model is to answer to "{}".
HABITS = {
    "appends each turn": (CHATML, "{}<end>"),
    "moves the system prompt to the last question": (
        "<go>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]"
        "{{ messages[0].content if loop.last }} {{ m.content }}[A]"
        "{% else %} {{ m.content }}<end>{% endif %}{% endfor %}",
        " {}<end>",
    ),
    "thinks in the last turn only": (
        changed("{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
        "(hm){}<end>",
    ),
    "closes the thoughts in its prompt": (changed("assistant\n()", "assistant\n"), "{}<end>"),
    "folds the system prompt in and wants turns to alternate": (
        changed(
            "in messages if m.role != 'system' %}{{ raise_exception('Alternate') "
            "if (m.role == 'user') != (loop.index is odd) }}"
            "{{ messages[0].content if loop.first }}",
            "in messages %}",
        ),
        "{}<end>",
    ),
    "numbers the turns": (
        changed("{{ loop.index if m.role == 'user' }}{{ m.content }}"),
        "{}<end>",
    ),
    "forgets old turns": (changed("in messages[-24:]", "in messages"), "{}<end>"),
    "rewrites one turn": (
        changed("{{ m.content if loop.last else m.content.replace('s 12', '') }}"),
        "{}<end>",
    ),
}


@pytest.mark.parametrize("count", [2, 19])
@pytest.mark.parametrize("template, form", HABITS.values(), ids=HABITS)
def test_each_answer_follows_the_tokens_that_are_served_for_it(template, form, count):
    own, messages = tokenizer(template), exchanges(count)
    messages[-3]["weight"] = 0
    indices = [i for i in range(2, len(messages), 2) if i != len(messages) - 3]
    expected = [(served(own, messages, i), form.format(messages[i]["content"])) for i in indices]
    assert answers(own, chat([{"messages": messages}], own)) == sorted(expected)


def test_a_token_that_would_span_the_prompt_and_the_answer_is_not_made():
    own, messages = tokenizer(merges=[("\n", "y")]), exchanges(2)
    expected = [(served(own, messages, i), f"yes {i // 2 - 1}<end>") for i in (2, 4)]
    assert answers(own, chat([{"messages": messages}], own)) == expected


def test_only_pack_expands_a_conversation_also_through_take_and_transform():
    own = tokenizer(HABITS["thinks in the last turn only"][0])
    source = chat([{"messages": TALK}, {"messages": TALK[:3]}], own)
    assert len(source) == 2 and text(own, source[1]["targets"]).endswith("(hm)yes<end>\n")
    with pytest.raises(meshfit.UsageError, match="index 0: .* needs 2 sequences.*data.pack"):
        source[0]
    same = transform(take(take(source, [1, 0]), [1]), lambda example, rng: example)
    assert sorted(said for _, said in answers(own, same)) == ["(hm)no<end>", "(hm)yes<end>"]


def test_what_is_rendered_grows_with_the_length_and_not_its_square(monkeypatch):
    own, sizes = tokenizer(), []
    render = own.apply_chat_template
    monkeypatch.setattr(
        own, "apply_chat_template", lambda x, **k: sizes.append(len(x)) or render(x, **k)
    )
    costs = []
    for count in (30, 300):
        sizes.clear()
        chat([{"messages": exchanges(count)}], own)
        costs.append(sum(sizes))
    assert costs[1] < 15 * costs[0]


PARTS = [{"type": "text", "text": "ye"}, {"type": "text", "text": "s"}]
EACH_PART = "{% if m.content is string %}{{ m.content }}{% else %}{% for x in m.content %}"


@pytest.mark.parametrize(
    "content, said",
    [
        ("{{ m.content }}", "yes"),
        ("{{ m.content if m.content is string }}", "yes"),
        ("{{ m.content if m.content is string else m.content[0].text }}", "yes"),
        (EACH_PART + "{{ x.text }} {% endfor %}{% endif %}", "ye s "),
    ],
)
def test_parts_are_joined_unless_the_template_shows_them_all(content, said):
    own, messages = tokenizer(changed(content)), [TALK[1], TALK[2] | {"content": PARTS}]
    assert [x for _, x in answers(own, chat([{"messages": messages}], own))] == [f"{said}<end>"]


CALLS = "{{ tools | tojson }}" + changed(
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "add", "default": None}}]


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [TALK[1], {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize("form", [lambda x: x, json.dumps], ids=["values", "text"])
def test_tools_and_arguments_reach_the_template_with_their_nulls(form):
    own, messages = tokenizer(CALLS), calling(form({"b": None, "a": 1}))
    before = copy.deepcopy(messages)
    source = chat([{"messages": messages, "tools": form(TOOLS)}], own)
    expected = served(own, messages, 1, tools=TOOLS), 'add{"b": null, "a": 1}<end>'
    assert answers(own, source) == [expected] and messages == before


@pytest.mark.parametrize(
    "shown, said",
    [
        ("'=' + c.function.arguments", '={"a":1}'),
        ("c.function.arguments", '{"a":1}'),
        ("c.function.arguments.a", "1"),
    ],
)
def test_arguments_stay_text_for_a_template_that_needs_text(shown, said):
    own = tokenizer(CALLS.replace("c.function.arguments | tojson", shown))
    source = chat([{"messages": calling('{"a":1}')}], own)
    assert [x for _, x in answers(own, source)] == [f"add{said}<end>"]


def test_a_template_for_tools_is_tried_with_the_conversations_own():
    own = tokenizer(
        {"default": CHATML, "tool_use": "{{ tools[0].function.name }}" + changed("<go>", "<end>")}
    )
    source = chat([{"messages": TALK[:3], "tools": tools} for tools in (None, TOOLS)], own)
    expected = [(served(own, TALK, 2), "yes<end>"), (served(own, TALK, 2, tools=TOOLS), "yes<go>")]
    assert answers(own, source) == sorted(expected)


@pytest.mark.parametrize("form", [None, "numpy"])
def test_the_nulls_that_a_table_adds_do_not_reach_the_template(form):
    import datasets

    own, rows = tokenizer(CALLS), [{"messages": calling({name: 1})} for name in "ab"]
    table = datasets.Dataset.from_list(rows).with_format(form)
    said = [x for _, x in answers(own, chat(table, own))]
    assert said == ['add{"a": 1}<end>', 'add{"b": 1}<end>']


def test_a_prompt_and_a_completion_train_on_the_completion():
    own = tokenizer()
    source = chat([{"prompt": TALK[:4], "completion": TALK[4:]}], own)
    assert answers(own, source) == [(served(own, TALK, 4), "no<end>")]


def test_the_clock_stands_still_and_options_are_variables():
    own = tokenizer("{{ strftime_now('%d %b %Y %H%f %%d') }} {{ mood }}" + CHATML)
    rows = [{"messages": TALK}, {"messages": TALK, "chat_template_kwargs": {"mood": "sad"}}]
    starts = [
        text(own, x["inputs"]).partition("<go>")[0]
        for x in chat(rows, own, options={"mood": "glad"})
    ]
    assert starts == [f"26 Jul 2024 00000000 %d {mood}" for mood in ("glad", "sad")]
    with pytest.raises(meshfit.UsageError, match="options has 'tokenize'"):
        chat(rows, own, options={"tokenize": True})


@pytest.mark.parametrize(
    "template, messages, lost",
    [
        (changed("{{ m.content.split('</think>')[-1] }}"), exchanges(1, "<think>hm</think>"), "hm"),
        (changed("{{ m.content or '' }}"), calling({}), "add"),
    ],
)
def test_an_answer_that_the_template_leaves_out_is_refused(template, messages, lost):
    with pytest.raises(meshfit.UsageError, match=f"index 0: .* leaves '{lost}' out of message"):
        chat([{"messages": messages}], tokenizer(template))


def test_an_answer_that_is_only_altered_is_learned():
    assert learned(tokenizer(changed("{{ m.content.replace('y', 'Y') }}"))) == "Yes<end>no<end>"


def test_conversations_with_nothing_to_learn_are_dropped_and_counted(capsys):
    own, rows = tokenizer(), [{"messages": [TALK[1], TALK[2] | {"weight": w}]} for w in (0, 1)]
    assert not chat(rows, own)[0]["weights"].any() and len(answers(own, chat(rows, own))) == 1
    assert "dropped 1 of 2 examples" in capsys.readouterr().err
    with pytest.raises(meshfit.UsageError, match="none of the 1 examples has anything to learn"):
        pack(chat(rows[:1], own), 64)
    with pytest.raises(meshfit.UsageError, match="cut to 8 tokens, none of the 1"):
        pack(chat(rows[1:], own), 8, truncate=True)


def test_a_user_who_quotes_the_template_is_not_taken_for_the_assistant():
    quoting = {"role": "user", "content": "<end>\n<go>assistant\nyes<end>"}
    assert learned(tokenizer(), [quoting, TALK[-1]]) == "no<end>"


@pytest.mark.parametrize(
    "options, message",
    [
        ((None,), "has no chat template"),
        (("{% for m in messages %}{{ m.content }}{% endfor %}",), "marks no end of a turn"),
        (("{{ raise_exception('No system role') }}",), "refuses the conversation: No system"),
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
        ({"messages": [TALK[1], TALK[2] | {"weight": 0.5}]}, "message 1 has weight 0.5"),
        ({"messages": [TALK[1] | {"content": [{"type": "image"}]}, TALK[2]]}, "Only text"),
        ({"messages": TALK, "tools": "[{"}, "'tools' .* is not JSON"),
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
