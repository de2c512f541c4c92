"""`data.documents`, and the tokens that `pack` caches."""

import multiprocessing.pool
import os
import pickle
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
from decoders import CHATML, tokenizer
from support import ROOT, assert_same, configure, fit, make, zero_weight

import meshfit
from meshfit.data import chat, corpus, documents, pack, take
from meshfit.data.splits import Splits

TEXTS = ["one two", "", "three " * 9, "yes"]
TALK = [{"role": "user", "content": "Say yes"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture
def encoded(monkeypatch):
    """The indices of the documents that are tokenised."""
    kind = type(documents(TEXTS, tokenizer()).raw.encoder)
    found, encode = [], kind.encode

    def noting(self, items):
        found.extend(item.index for item in items)
        return encode(self, items)

    monkeypatch.setattr(kind, "encode", noting)
    return found


def packed(source, cache=None, length=16):
    return list(pack(source, length, split=True, cache=cache))


def test_every_token_of_a_document_is_followed_by_the_next_or_the_end():
    own = tokenizer()
    own("left set", truncation=True, max_length=2)
    source = documents([{"body": text} for text in TEXTS], own, field="body")
    assert own.convert_ids_to_tokens(source[3]["targets"].tolist()) == ["e", "s", "<end>"]
    pairs = [
        tuple(own.convert_ids_to_tokens([int(a), int(b)]))
        for row in packed(source)
        for a, b, segment in zip(row["inputs"], row["targets"], row["segments"], strict=True)
        if segment
    ]
    expected = [pair for text in TEXTS for pair in zip(text, [*text[1:], "<end>"], strict=False)]
    assert sorted(pairs) == sorted(expected)


def test_the_tokenizers_own_start_and_end_tokens_come_once():
    from tokenizers.processors import TemplateProcessing

    own = tokenizer()
    marks = [("<go>", own.bos_token_id), ("<end>", own.eos_token_id)]
    own.backend_tokenizer.post_processor = TemplateProcessing("<go> $A <end>", special_tokens=marks)
    (example,) = documents(["ab"], own)
    assert own.convert_ids_to_tokens(example["inputs"].tolist()) == ["<go>", "a", "b"]


@pytest.mark.parametrize(
    "text, message", [(None, "'text' is missing"), (3, "is 3, not text"), ("\ud800", "not Unicode")]
)
def test_a_bad_document_is_named(text, message):
    with pytest.raises(meshfit.UsageError, match=f"documents, index 1: .*{message}"):
        packed(documents([{"text": "fine"}, {"text": text}], tokenizer()))


def test_a_cache_is_built_once_and_mapped_by_workers(tmp_path, encoded):
    source = documents(TEXTS * 999, tokenizer())
    with multiprocessing.pool.ThreadPool(3) as hosts:
        first, *_ = hosts.map(lambda _: pack(source, 16, split=True, cache=tmp_path), range(3))
    assert len(pack(source, 64, cache=tmp_path)) < len(first)
    assert sorted(encoded) == list(range(len(source)))
    copy = pickle.dumps(first)
    assert len(copy) < 2000
    assert_same(pickle.loads(copy)[-1], pack(source, 16, split=True)[-1])


def test_a_cache_is_never_stale(tmp_path):
    rows, moody = [{"messages": TALK}] * 3, tokenizer("{{ mood }}" + CHATML)
    for source in [
        documents(TEXTS, tokenizer()),
        documents([*TEXTS[:-1], "yet"], tokenizer()),
        documents(TEXTS, tokenizer(merges=[("e", "s")])),
        take(documents(TEXTS, tokenizer()), [3, 0]),
        chat(rows, tokenizer()),
        chat([*rows[:-1], {"messages": [TALK[0], TALK[1] | {"weight": 0}]}], tokenizer()),
        chat(rows, moody, options={"mood": "glad"}),
        chat(rows, moody, options={"mood": "calm"}),
    ]:
        assert_same(packed(source, tmp_path), packed(source))


def test_a_file_that_was_cut_short_is_made_again(tmp_path):
    source = chat([{"messages": TALK}] * 3, tokenizer())
    expected = packed(source, tmp_path)
    for file in sorted(tmp_path.glob("tokens-*/[a-z]*")):
        file.write_bytes(file.read_bytes()[:-3])
        assert_same(packed(source, tmp_path), expected)


def test_a_table_on_disk_is_not_read_again_until_it_changes(tmp_path, monkeypatch):
    import datasets

    def table(texts):
        made = datasets.Dataset.from_dict({"text": texts})
        made.map(dict, new_fingerprint="same").save_to_disk(tmp_path / "table")
        return datasets.load_from_disk(tmp_path / "table")

    source = documents(table(TEXTS), tokenizer())
    expected = packed(source, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(datasets.Dataset, "__getitem__", None)
        assert_same(packed(source, tmp_path), expected)
    other = [text.upper() for text in TEXTS]
    assert_same(
        packed(documents(table(other), tokenizer()), tmp_path),
        packed(documents(other, tokenizer())),
    )


@pytest.mark.parametrize(
    "cache, message", [("file/in", "cannot be written"), ("gs://b/c", "mapped")]
)
def test_a_cache_that_cannot_be_used_is_named(cache, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(meshfit.UsageError, match=f"cache=.*{cache}.*{message}"):
        packed(documents(TEXTS, tokenizer()), cache)


def test_a_resume_says_if_packed_rows_have_changed(tmp_path):
    def train(steps, texts, cache=None):
        config = configure(devices=1, steps=steps, batch_size=2, workdir=tmp_path / "run")
        rows = pack(documents(texts, tokenizer()), 16, split=True, cache=cache)
        fit(config, zero_weight, rows, lambda model, batch, ctx: model.w * batch["inputs"])

    train(1, TEXTS)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The rows")
        train(2, TEXTS, tmp_path / "cache")
    with pytest.warns(UserWarning, match="rows of the split 'train' are not those"):
        train(3, [*TEXTS[:-1], "yet"])


def reader_of(texts_by, steps, workdir, **changes):
    config = configure(devices=1, steps=steps, batch_size=2, workdir=workdir, **changes)
    rows = pack(documents(TEXTS, texts_by), 16, split=True)
    return make(config, zero_weight, rows, lambda model, batch, ctx: model.w * batch["inputs"])


def test_a_tokenizer_that_numbers_its_tokens_otherwise_is_refused(tmp_path):
    # A merge that no text uses. It only moves the end token up by one.
    other, run = tokenizer(merges=[("q", "q")]), tmp_path / "run"
    trained = reader_of(tokenizer(), 1, run)
    trained.fit()
    for use in (
        reader_of(other, 2, run).fit,
        lambda: reader_of(other, 1, run).evaluate("train"),
        lambda: trained.evaluate(pack(documents(TEXTS, other), 16, split=True)),
    ):
        with pytest.raises(meshfit.UsageError, match="given to documents does not number"):
            use()
    assert reader_of(tokenizer(), 2, run).step == 1

    fork = reader_of(other, 2, tmp_path / "fork", resume_from=str(run))
    with pytest.warns(UserWarning, match="rows of the split"):
        fork.fit()
    assert fork.evaluate("train")["examples"] == len(packed(documents(TEXTS, other)))


def test_tokens_may_be_added_on_a_resume_but_not_taken_back(tmp_path):
    grown = tokenizer()
    grown.add_tokens(["<new>"])
    reader_of(tokenizer(), 1, tmp_path).fit()
    reader_of(grown, 2, tmp_path).fit()
    with pytest.raises(meshfit.UsageError, match="the one that trained step 2"):
        reader_of(tokenizer(), 3, tmp_path).fit()


@pytest.mark.parametrize("weight", [0, 1])
def test_a_run_from_before_answers_had_weights_says_if_its_rows_change(
    weight, tmp_path, monkeypatch
):
    def train(steps):
        rows = [{"messages": [TALK[0], TALK[1] | {"weight": weight}, *TALK]}]
        config = configure(devices=1, steps=steps, batch_size=2, workdir=tmp_path)
        fit(
            config,
            zero_weight,
            pack(chat(rows, tokenizer()), 99),
            lambda m, b, c: m.w * b["inputs"],
        )

    with monkeypatch.context() as patch:  # All that format 1 kept of the data.
        patch.setattr(Splits, "state", lambda self, *_: {"lengths": self.lengths, "mix": None})
        train(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(2)
    assert any("an earlier meshfit" in str(x.message) for x in caught) == (weight == 0)


KILLED = """
import os, sys
from decoders import tokenizer
from meshfit.data import corpus, documents, pack

corpus._CHARACTERS, write, written = 20, corpus.write_whole, []

def write_until_killed(*arguments):
    if len(written) == 3:
        os.kill(os.getpid(), 9)
    written.append(write(*arguments))

corpus.write_whole = write_until_killed
pack(documents([f"text {i}" for i in range(999)], tokenizer()), 16, cache=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_build_goes_on_where_it_was(tmp_path, encoded):
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path], env=os.environ | {"PYTHONPATH": path}
    )
    assert result.returncode == -signal.SIGKILL
    source = documents([f"text {i}" for i in range(999)], tokenizer())
    rows = packed(source, tmp_path)
    assert min(encoded) >= 3 and sorted(encoded) == list(range(min(encoded), 999))
    assert_same(rows, packed(source))


@pytest.mark.slow
def test_processes_tokenise_conversations_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_FEWEST_FOR_PROCESSES", 1)
    monkeypatch.setattr(corpus, "_CHARACTERS_IN_PYTHON", 500)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    rows = [{"messages": [TALK[0], TALK[1] | {"content": "no " * n}]} for n in np.arange(40) % 9]
    assert_same(packed(chat(rows, tokenizer()), tmp_path), packed(chat(rows, tokenizer())))
