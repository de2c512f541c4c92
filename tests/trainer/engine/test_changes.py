"""Nothing stale is used after a change, and nothing is rebuilt without one."""

import dataclasses
import functools
import gc
import logging
import re
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import MLP, Weight, configure, make, product, regression, saved_steps, squared_error, w

import meshfit

FACTOR = 1.0


@dataclasses.dataclass
class Settings:
    factors: list


def helper():
    return FACTOR


class Scaled(meshfit.Trainer):
    """With plain SGD at rate 1, each step lowers w by the product of every factor in reach."""

    on_the_class = 1.0

    def __init__(self, **changes):
        own = {"f": lambda x: x, "factor": 1.0, "table": np.ones(2), "x": 1.0, "unread": 0}
        super().__init__(configure(devices=1, batch_size=2, model=own, **changes))
        self.beta, self.settings, self.x = 1.0, Settings([1.0]), np.ones(2)
        self.later = functools.partial(jnp.multiply, 1.0)
        self.calls = {"loss": 0, "data": 0}

    def make_model(self, rngs):
        return Weight()

    def make_data(self):
        self.calls["data"] += 1
        return {"train": {"x": self.x * self.config.model.x * self.config.data.get("x", 1)}}

    def loss(self, model, batch, ctx):
        self.calls["loss"] += 1
        options = self.config.model
        factor = options.factor * options.table[0] * self.beta * self.on_the_class * helper()
        return self.later(options.f(model.w * batch["x"])) * factor * self.settings.factors[0]

    def outputs(self, model, batch, ctx):
        return self.loss(model, batch, ctx)


class Counted(Scaled):
    """Counts where meshfit does not look, since `calls` is something that both methods read."""

    def __getattribute__(self, name):
        return vars(self)[name] if name == "calls" else super().__getattribute__(name)


def replace_the_loss(t, patch):
    patch.setattr(Counted, "loss", lambda self, model, batch, ctx: 10 * model.w * batch["x"])


CHANGES = {
    "a function in the config": lambda t, _: t.config.model.update(f=lambda x: 10 * x),
    "a number in the config": lambda t, _: t.config.model.update(factor=10.0),
    "an array in the config, in place": lambda t, _: t.config.model.table.fill(10),
    "a key that make_data reads": lambda t, _: t.config.model.update(x=10.0),
    "a key that make_data missed": lambda t, _: t.config.data.update(x=10),
    "an attribute": lambda t, _: setattr(t, "beta", 10.0),
    "an attribute that hides the class's": lambda t, _: setattr(t, "on_the_class", 10.0),
    "a class attribute": lambda _, patch: patch.setattr(Scaled, "on_the_class", 10.0),
    "deep in an attribute": lambda t, _: t.settings.factors.insert(0, 10.0),
    "a partial": lambda t, _: setattr(t, "later", functools.partial(jnp.multiply, 10.0)),
    "an array that make_data reads": lambda t, _: t.x.fill(10),
    "a split": lambda t, _: t.data.update(train={"x": np.full(2, 10.0)}),
    "a column": lambda t, _: t.data["train"].update(x=np.full(2, 10.0)),
    "a global of a helper": lambda _, patch: patch.setattr(sys.modules[__name__], "FACTOR", 10.0),
    "a method": replace_the_loss,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_taken_in(name, monkeypatch):
    trainer = Counted()
    trainer.fit()
    assert trainer.evaluate("train")["loss"] == -1
    CHANGES[name](trainer, monkeypatch)
    assert trainer.evaluate("train")["loss"] == -10
    trainer.config.steps = 2
    trainer.fit()
    assert w(trainer) == -11


def test_every_entry_takes_it_in():
    trainer = Counted()
    trainer.fit()
    assert trainer.predict("train").tolist() == [-1, -1]
    trainer.beta = 2.0
    assert trainer.predict("train").tolist() == [-2, -2]
    trainer.config.model.x = 3.0
    assert trainer.data["train"]["x"].tolist() == [3, 3]
    trainer.config.strategy.update(name="fsdp", devices=(2, 3))
    assert meshfit.plan(trainer, "1GB").best.strategy == "fsdp"
    assert {device.id for device in trainer.model.w[...].devices()} == {2, 3}
    trainer.config.strategy.devices = (4, 5, 6)
    assert meshfit.verify(trainer).comparisons[0].name == "jit on 3"
    trainer.config.strategy.devices = (7,)
    assert {device.id for device in trainer.state.step.devices()} == {7}


def test_what_traces_to_the_same_program_is_not_compiled_again(caplog):
    trainer = Counted()
    trainer.fit(), trainer.evaluate("train"), trainer.predict("train")
    trainer.config.update(steps=5, log_every=2, checkpoint={"every": 3}, model={"unread": 1})
    trainer.notes = "unread"
    with caplog.at_level("DEBUG", "jax"):
        trainer.fit(), trainer.evaluate("train"), trainer.predict("train")
        assert "Finished XLA compilation" not in caplog.text
        trainer.config.update(steps=6, optimizer={"learning_rate": 2.0})
        trainer.fit()
        assert "Finished XLA compilation of jit(train_step)" in caplog.text
    assert w(trainer) == -7 and trainer.calls["data"] == 1


def test_what_only_the_host_computes_is_taken_in_too():
    def loss(model, x, ctx):
        called = jax.pure_callback(lambda x, factor=factors[0]: x * factor, x, x)
        total = meshfit.metrics.Sum(x, lambda total, factor=factors[1]: total * factor)
        return {"loss": model.w + (called if factors[0] else x), names[0]: total}

    factors, names = [0, 1], ["first"]
    trainer = make(configure(devices=1), lambda _: Weight(), np.ones(4), loss)
    assert trainer.evaluate("train") == {"examples": 4, "loss": 1, "first": 4}
    factors[1], names[0] = 2, "second"
    assert trainer.evaluate("train") == {"examples": 4, "loss": 1, "second": 8}
    for factors[0] in (2, 3):
        assert trainer.evaluate("train")["loss"] == factors[0]


def test_a_large_table_that_the_loss_reads_is_edited_in_place():
    table = np.ones(5_000_000, "f")
    trainer = make(
        configure(devices=1),
        lambda _: Weight(),
        np.zeros(4, int),
        lambda m, i, _: m.w + jnp.asarray(table)[i],
    )
    assert trainer.evaluate("train")["loss"] == 1
    table[0] = 2
    assert trainer.evaluate("train")["loss"] == 2


def test_a_long_list_is_replaced_twice_and_then_grows():
    class Listed(Counted):
        def make_data(self):
            return {"train": {"x": np.float32(self.rows)}}

        def loss(self, model, batch, ctx):
            return model.w + batch["x"]

    trainer = Listed()
    trainer.config.batch_size, trainer.rows = 4096, [1.0] * 10_001
    trainer.evaluate("train")
    trainer.rows = [2 * x for x in trainer.rows]
    trainer.rows = [x + 1 for x in trainer.rows]
    assert trainer.evaluate("train")["loss"] == 3
    trainer.rows += [3.0]
    assert trainer.evaluate("train")["examples"] == 10_002


def test_make_data_follows_a_module_that_it_names_but_not_that_ones_caches():
    helpers, calls = types.ModuleType("helpers"), np.zeros(2**22)  # Too large to be looked into.
    code = "SIZE, _cache = 2, {}\ndef load(): return [1.0] * (SIZE + len(_cache) * 0)"
    exec(code, vars(helpers))
    log = logging.getLogger(__name__)

    class Loading(Counted):
        def make_data(self):
            calls[0] += 1
            log.debug(re.compile("rows").pattern)
            return {"train": {"x": np.asarray(helpers.load())}}

    trainer = Loading()
    assert len(trainer.data["train"]["x"]) == 2
    helpers._cache[0], _, _ = 1, re.compile("another pattern"), logging.getLogger("another.logger")
    assert len(trainer.data["train"]["x"]) == 2 and calls[0] == 1
    helpers.SIZE = 3
    assert len(trainer.data["train"]["x"]) == 3


def test_an_untrained_state_follows_make_model_and_make_weights_but_not_a_random_draw():
    start, given = [1.0], {}
    trainer = make(configure(devices=1), lambda _: Weight(start[0]), {"x": np.ones(32)}, product)
    assert w(trainer) == 1
    start[0] = 2.0
    assert w(trainer) == 2
    trainer = make(trainer.config, lambda _: Weight(np.random.rand()), {"x": np.ones(32)}, product)
    first = w(trainer)
    trainer.fit()
    assert w(trainer) == pytest.approx(first - 1)
    trainer = make(
        trainer.config, lambda _: Weight(), None, product, make_weights=lambda: given or None
    )
    assert w(trainer) == 0
    given["w"] = np.float32(5)
    assert w(trainer) == 5


def test_the_step_is_known_without_a_trace_and_so_is_all_else_within_a_run():
    traces = np.zeros(2**22)

    class Looking(meshfit.Callback):
        def on_step(self, run):
            run.trainer.model, run.trainer.state, run.trainer.evaluate("train")
            counts.append(traces[0])

    def counting(function):
        return lambda *args: (np.add.at(traces, 0, 1), function(*args))[1]

    config, counts = configure(devices=2, steps=3, batch_size=8, microbatches=2), []
    trainer = make(config, counting(MLP), regression(13), counting(squared_error))
    assert (trainer.step, traces[0]) == (0, 0)
    trainer.fit([Looking()])
    assert (trainer.step, trainer.state.step) == (3, 3)
    assert set(counts) == {traces[0]}


def test_a_callback_that_edits_the_config_is_told_that_it_has_no_effect():
    class Lower(meshfit.Callback):
        def on_step(self, run):
            run.trainer.config.optimizer.learning_rate = 0.0

    with pytest.warns(UserWarning, match="config.optimizer.learning_rate changed during fit"):
        Counted(steps=2).fit([Lower()])


def test_a_harmless_key_counts_once_the_loss_reads_it():
    class ByLength(Counted):
        def loss(self, model, batch, ctx):
            return model.w * batch["x"] * self.config.steps

    trainer = ByLength()
    trainer.fit()
    trainer.config.steps = 2
    trainer.fit()
    assert w(trainer) == -3


def test_a_change_during_fit_is_warned_of_and_taken_in_afterwards():
    class Anneal(meshfit.Callback):
        def on_step(self, run):
            run.trainer.beta = 10.0
            run.trainer.evaluate("train")  # A later trace must not hide the change.

    trainer = Counted(steps=2)
    with pytest.warns(UserWarning, match="self.beta changed during fit"):
        trainer.fit([Anneal()])
    trainer.config.steps = 3
    trainer.fit()
    assert w(trainer) == -12


def test_a_sweep_over_one_config_leaves_the_earlier_trainers_their_runs(tmp_path):
    first = Counted(workdir=tmp_path / "a")
    first.fit()
    first.config.update(workdir=tmp_path / "b", steps=3, model={"factor": 2.0})
    second = Counted.__new__(Counted)
    vars(second).update(vars(first))
    meshfit.Trainer.__init__(second, first.config)
    second.fit()
    assert w(second) == -6
    del second
    gc.collect()
    assert w(first) == -1 and first.predict("train").tolist() == [-1, -1]


def test_the_state_in_hand_outlasts_its_workdir_until_training_starts_elsewhere(tmp_path):
    trainer = Counted(workdir=tmp_path / "a", steps=2)
    trainer.fit()
    trainer.config.update(workdir=tmp_path / "b", steps=1)
    assert trainer.evaluate("train")["loss"] == -2
    trainer.fit()
    assert w(trainer) == -1 and saved_steps(tmp_path / "b") == [1]
    trainer.config.workdir = tmp_path / "a"
    assert trainer.step == 2


@pytest.mark.filterwarnings("error:Something behind")
def test_a_base_class_is_followed_and_a_callback_that_changes_nothing_is_not_warned_of():
    traces, lines = [], []

    class Base(meshfit.Trainer):
        def make_model(self, rngs):
            return MLP(rngs)

        def make_data(self):
            return {"train": regression()}

        def loss(self, model, batch, ctx):
            traces.append(1)
            return squared_error(model, batch, ctx)

    class Heir(Base):
        def loss(self, model, batch, ctx):
            return super().loss(model, batch, ctx)

        def make_callbacks(self):
            lines.append(1)
            return [meshfit.Callback()]

    trainer = Heir(configure("fsdp", 2, precision="bfloat16"))
    trainer.fit()
    trainer.config.steps = 2
    trainer.fit()
    Base.loss = lambda self, model, batch, ctx: 0 * model(batch["x"])
    assert trainer.evaluate("train")["loss"] == 0


def test_loading_a_run_with_a_schedule_over_epochs_reads_no_data(tmp_path):
    class Once(meshfit.Trainer):
        make_model = Scaled.make_model

    trainer = Counted(workdir=tmp_path, epochs=1, optimizer__schedule="cosine")
    trainer.fit()
    with pytest.warns(UserWarning, match="saved as the text"):
        assert Once.load(tmp_path).step == 1


def test_a_schedule_that_reads_the_length_lazily_sees_it_raised():
    class Lazy(Counted):
        def make_optimizer(self):
            return optax.sgd(lambda count: 1 - count / self.config.steps)

    trainer = Lazy()
    trainer.fit()
    trainer.config.steps = 4
    trainer.fit()
    assert w(trainer) == -(1 + 0.75 + 0.5 + 0.25)


def test_slots_and_values_read_through_the_class_are_seen():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        factor: float

    class Reading(Counted):
        scale, slotted = 1.0, Slotted(1.0)

        def loss(self, model, batch, ctx):
            return batch["x"] * type(self).scale * self.slotted.factor + model.w

    trainer = Reading()
    assert trainer.evaluate("train")["loss"] == 1
    Reading.scale = 2.0
    assert trainer.evaluate("train")["loss"] == 2
    trainer.slotted.factor = 3.0
    assert trainer.evaluate("train")["loss"] == 6


NOTEBOOK = """
import numpy as np, meshfit
raw, cache, made = np.ones(3_000_000), {}, []

class Rows:
    def __len__(self): return 8
    def __getitem__(self, i): return cache.setdefault(i, 1.0)

class Notebook(meshfit.Trainer):
    def make_model(self, rngs): return Weight()
    def loss(self, model, batch, ctx): return model.w * batch
    def make_data(self):
        made.append(self.config.data.get("n"))
        return {"train": Rows(), "test": raw[:4].copy()}
"""


def test_ordinary_notebook_life_does_not_make_the_data_again():
    cells = {"Weight": Weight, "__name__": "notebook"}
    exec(NOTEBOOK, cells)
    trainer = cells["Notebook"](configure(devices=1, batch_size=4))
    trainer.fit()
    cells["data"], freed = trainer.data, weakref.ref(cells.pop("raw"))
    assert trainer.evaluate("train")["loss"] == trainer.evaluate("test")["loss"] == -1
    assert len(cells["made"]) == 1 and freed() is None
