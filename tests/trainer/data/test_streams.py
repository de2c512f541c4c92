"""Streams: their epochs, shuffle buffers, places in mixtures, and resumes."""

import json
import random

import jax
import numpy as np
import pytest
from support import configure, fit, logged, make, product, zero_weight

import meshfit
from meshfit import data
from meshfit.data.loader import Loader
from meshfit.data.shards import Shards
from meshfit.data.splits import Splits
from meshfit.data.stream_states import decode, encode
from meshfit.strategies import Strategy


class OnTheHost(Shards):
    def place(self, block):
        return block


class Reading:
    """Reads a training split as a run does, and keeps what its checkpoints would."""

    def __init__(self, **changes):
        self.changes, self.position, self.state, self.seen = changes, 0, {}, []

    def read(self, source, steps=99, batch_size=4, devices=1):
        config = configure(batch_size=batch_size, **self.changes)
        shards = OnTheHost(Strategy(jax.devices()[:devices], config.strategy), batch_size)
        splits = Splits({"train": source}, set())
        state = splits.state(self.state, self.position)
        loader = Loader(
            *splits["train"], shards, config, position=self.position, training=True, stored=state
        )
        loader.example()
        blocks = [block for block, _ in loader.training_blocks(steps, 1)]
        self.seen += [int(x) for block in blocks for x in block["x"].ravel()[:batch_size]]
        self.position += len(blocks) * batch_size
        state["streams"] |= loader.places_after(len(blocks))
        self.state = json.loads(json.dumps(state))
        return self.seen


def numbers(start=0, stop=50):
    return ({"x": i} for i in range(start, stop))


class Stateful:
    """Keeps its place and its generator in itself, and has a new order in each pass."""

    def __init__(self):
        self.place, self.rng, self.reads = 0, random.Random(0), []

    def __iter__(self):
        (rng := random.Random()).setstate(self.rng.getstate())
        for x in rng.sample(range(50), 50)[self.place :]:
            self.place += 1
            self.reads.append(x)
            yield {"x": x}
        self.place, self.rng = 0, rng

    def state_dict(self):
        return {"place": self.place, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.place, self.rng = state["place"], random.Random()
        self.rng.setstate(state["rng"])


class Lagging(Stateful):
    def state_dict(self):
        return super().state_dict() | {"place": max(self.place - 1, 0)}

    def __iter__(self):
        for place in range(self.place, 50):
            self.place = place + 1
            yield {"x": place}


def streamed_table():
    import datasets

    return datasets.Dataset.from_dict({"x": range(50)}).to_iterable_dataset(5)


def from_pytorch():
    import torch

    class Numbers(torch.utils.data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 50

        def __iter__(self):
            order = torch.randperm(50, generator=torch.Generator().manual_seed(self.epoch))
            return ({"x": x} for x in order)

    return Numbers()


SHUFFLED = {
    "a buffer": lambda: data.from_stream(lambda: numbers(), shuffle=16),
    "a buffer after start": lambda: data.from_stream(numbers, shuffle=16),
    "epoch": lambda: data.from_stream(
        lambda epoch: ({"x": (7 * epoch + i) % 50} for i in range(50))
    ),
    "state_dict": Stateful,
    "a buffer after state_dict": lambda: data.from_stream(Stateful(), shuffle=3),
    "a state_dict that is wrong": lambda: data.from_stream(Lagging(), shuffle=9),
    "datasets": streamed_table,
    "datasets, shuffled by itself": lambda: streamed_table().shuffle(seed=0, buffer_size=16),
    "pytorch": from_pytorch,
}


@pytest.mark.parametrize("new", SHUFFLED.values(), ids=SHUFFLED)
def test_each_epoch_has_every_example_in_a_new_order_however_the_run_is_broken(new):
    whole = Reading(epochs=3).read(new())
    assert len(whole) == 152  # The last batch is filled from the next epoch.
    epochs = [whole[start : start + 50] for start in (0, 50, 100)]
    assert all(sorted(x) == list(range(50)) for x in epochs) and len(set(map(tuple, epochs))) == 3
    rng, run, same = np.random.default_rng(0), Reading(epochs=3), new()
    run.read(new(), 10, batch_size=5)  # To the very end of an epoch.
    while len(run.seen) < 150:
        steps, size, devices = rng.integers(1, [5, 8, 4]).tolist()
        run.read(same if steps % 2 else new(), steps, size, devices)
    assert run.seen[:150] == whole[:150]


def test_a_buffer_follows_the_seed_and_holds_no_more_than_its_size():
    first, second = (Reading(seed=seed).read(data.from_stream(numbers, 10), 10) for seed in (0, 1))
    assert first != second and np.abs(np.array(first) - np.arange(40)).max() < 10


def test_a_resume_uses_the_streams_own_state(capsys):
    run, table = Reading(), Reading()
    run.read(Stateful(), 4, batch_size=10)
    run.read(stream := Stateful(), 1, batch_size=10)
    assert stream.reads == run.seen[30:]
    table.read(streamed_table(), 4, batch_size=10)
    assert table.read(streamed_table(), 1, batch_size=10) == list(range(50))
    assert "read again" not in capsys.readouterr().err


@pytest.mark.parametrize("other", [lambda: numbers(1), lambda: numbers(0, 9)])
def test_a_resume_on_other_examples_is_refused_with_a_way_out(other):
    (run := Reading()).read(data.from_stream(lambda: numbers()), 3)
    with pytest.raises(meshfit.UsageError, match="would repeat or miss.*`start`"):
        run.read(data.from_stream(other))
    assert run.read(data.from_stream(numbers), 1) == list(range(16))


def test_a_run_with_no_marks_goes_on_from_its_position():
    (run := Reading()).position = 12
    assert run.read(data.from_stream(lambda: numbers()), 1) == [12, 13, 14, 15]


def test_a_stream_that_cannot_start_again_is_refused():
    once = numbers()
    with pytest.raises(meshfit.UsageError, match="empty in epoch 1"):
        Reading(epochs=2).read(data.from_stream(lambda: once))


def mixture(share=3):
    return data.mix({"web": (Stateful(), share), "code": ({"x": np.arange(100, 107)}, 1)})


def test_a_stream_keeps_its_place_as_it_joins_a_mixture_and_leaves_it():
    run = Reading()
    run.read(Stateful(), 3)
    assert sum(x >= 100 for x in run.read(mixture(), 16, devices=3)) == 16
    run.read(mixture(1), 5, batch_size=6)
    streamed = [x for x in run.read(Stateful(), 2) if x < 100]
    assert len(streamed) == 83 and streamed == Reading(epochs=2).read(Stateful())[:83]


def test_take_gives_the_start_of_a_mixture_with_a_stream():
    seen = Reading().read(data.take(mixture(), 8))
    assert [x for x in seen if x >= 100] == [100, 101] and len(seen) == 8


def test_a_state_keeps_its_types():
    state = {
        1: (None, True, 2**70, 0.1, b"\xff", ["list", "x"], {3}),
        "key": np.arange(3, dtype="u4"),
    }
    assert repr(decode(json.loads(json.dumps(encode(state))))) == repr(state)


def test_a_run_resumes_its_stream_on_other_devices_and_ends_with_its_epochs(tmp_path):
    class Stop(meshfit.Callback):
        every = 7

        def on_step(self, run):
            run.stop()

    def loss(model, batch, ctx):
        return 0 * model.w + (batch["x"] * np.arange(10)).sum()

    sample = meshfit.callbacks.Sample(lambda model: "text", every=99)
    for devices, callbacks in [(2, [Stop()]), (3, [sample]), (3, [sample])]:
        config = configure(devices=devices, epochs=2, batch_size=10, log_every=1, workdir=tmp_path)
        make(config, zero_weight, data.from_stream(Stateful(), 16), loss).fit(callbacks)
    order = Reading(epochs=2).read(data.from_stream(Stateful(), 16))
    expected = np.reshape(order, (10, 10)) @ np.arange(10)
    assert [line["loss"] for line in logged(tmp_path)] == pytest.approx(expected)
    assert [line["step"] for line in logged(tmp_path, "samples")] == [10]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"epochs": 1.5}, "whole number"),
        ({"epochs": 1, "optimizer__schedule": "cosine"}, "Set steps"),
    ],
)
def test_what_needs_a_streams_length_is_refused(changes, message):
    with pytest.raises(meshfit.UsageError, match=message):
        fit(configure(devices=1, **changes), zero_weight, Stateful(), product)


@pytest.mark.parametrize("shuffle", [0, 5])
@pytest.mark.parametrize("place", [np.zeros(1, int), [0]], ids=["array", "list"])
def test_a_stream_may_refill_one_example(place, shuffle):
    def refilled():
        example = {"x": place}
        for place[0] in range(12):
            yield example

    assert sorted(Reading().read(data.from_stream(refilled, shuffle))) == list(range(12))


class Wrapper:
    """Keeps its place in an inner object, which its copies share."""

    def __init__(self):
        self.inner = Stateful()

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_a_split_that_moves_the_training_stream_is_refused():
    def read(source):
        splits = Splits({"train": source, "test": data.take(source, 4)}, set())
        config = configure(batch_size=4)
        shards = OnTheHost(Strategy(jax.devices()[:1], config.strategy), 4)
        with splits.training_loader(shards, config, 0) as loader:
            for block, _ in loader.training_blocks(3, 1):
                yield from block["x"].ravel().tolist()
                list(Loader(*splits["test"], shards, config, training=False).evaluation_blocks())

    with pytest.raises(meshfit.UsageError, match="moved the stream's place"):
        list(read(Wrapper()))
    assert list(read(data.from_stream(Wrapper))) == random.Random(0).sample(range(50), 50)[:12]
