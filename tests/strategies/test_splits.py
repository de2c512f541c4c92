"""The widths `sequence`, `experts` and `stages`, alone and together."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from mixture import ALL, BALANCE, BATCH, DATA, Decoder, decoder, plain_terms, reference
from support import (
    ROOT,
    assert_close,
    command,
    configure,
    fit,
    hazards,
    lowered,
    make,
    mlp,
    plain_loop,
    regression,
    run,
    sent,
    stored_state,
)

import meshfit
from meshfit import UsageError, trees
from meshfit.planning.planner import Planner
from meshfit.strategies import Fsdp, Strategy, meshes
from meshfit.strategies.arrangements import Widths


def test_all_three_learn_what_a_plain_loop_does(capsys):
    trainer = decoder("fsdp", **ALL, microbatches=3, remat="Block")
    trainer.fit()
    assert_close(trainer.state.params, reference())
    assert "2 stages, 3 microbatches: idle 25% of the time" in "".join(capsys.readouterr())
    for name, array in trees.named((trainer.state.params, trainer.state.opt_state)).items():
        if "blocks" in name:
            own = array.addressable_shards[0].data.shape
            assert own[0] == 2 and np.prod(own) == array.size // 8, name


@pytest.mark.slow
@pytest.mark.newer_jax
@pytest.mark.usefixtures("quick_code")
def test_all_three_with_offload_on_two_processes_and_then_other_widths(tmp_path):
    program = [sys.executable, ROOT / "tests/programs/mixture.py", tmp_path]
    run(command("launch", "--processes", 2, "--cpu-devices", 4, "--", *program))
    assert_close(stored_state(tmp_path)["params"], reference())

    # 22 positions and 2 key heads, which 4 does not divide.
    trainer = decoder("jit", 4, sequence=4, workdir=tmp_path)
    model = nnx.eval_shape(lambda: Decoder(nnx.Rngs(0)))
    nnx.update(model, reference())
    batch = {name: x[:BATCH] for name, x in DATA.items()}
    entropy, balance, loads = jax.device_get(nnx.jit(plain_terms)(model, batch))
    results = trainer.evaluate(batch)
    assert results["loss"] == pytest.approx(entropy + BALANCE * balance, abs=1e-5)
    assert results["expert_imbalance"] == pytest.approx((loads.max(1) / loads.mean(1)).max())


class Plain(nnx.Module):
    """A transformer that knows nothing of meshfit."""

    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(32, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 16, decode=False, keep_rngs=False, rngs=rngs)
        self.up, self.down = nnx.Linear(16, 64, rngs=rngs), nnx.Linear(64, 16, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x = x + self.attend(self.norm(x), mask=nnx.make_causal_mask(tokens))
        return x + self.down(nnx.gelu(self.up(x)))


class PlainLinen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(32, 16)(tokens)
        x = x + nn.MultiHeadDotProductAttention(2)(
            nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens)
        )
        return x + nn.Dense(16)(nn.gelu(nn.Dense(64)(x)))


def squares(model, batch, ctx=None):
    return model(batch["x"]) ** 2


def test_an_unedited_model_learns_the_same_with_a_length_that_does_not_divide():
    config = configure("jit", 8, strategy__sequence=4, batch_size=4, steps=2, steps_per_call=1)
    config.optimizer.update(learning_rate=0.1, options={"momentum": 0.9})
    trainer = make(config, Plain, DATA, squares)
    trainer.fit()
    start = nnx.jit(lambda: Plain(nnx.Rngs(0)))()
    expected = plain_loop(start, DATA, lambda *given: squares(*given).mean(), 4, 2)
    assert_close(trainer.state.params, expected)


@pytest.mark.parametrize("is_linen", [False, True])
def test_an_unedited_models_activations_are_shared_out(is_linen):
    tokens = np.zeros((1, 1024), np.int32)

    def model(rngs):
        return meshfit.from_linen(PlainLinen(), tokens, rngs=rngs) if is_linen else Plain(rngs)

    def temporaries(width):
        config = configure("jit", width, strategy__sequence=width, batch_size=1)
        step = lowered(make(config, model, {"x": tokens}, squares))
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(1) >= 7 * temporaries(8)


def test_a_model_with_no_length_gets_a_warning():
    (warning,) = hazards(mlp(strategy__sequence=2))
    assert "strategy.sequence=2 has nothing to split" in warning
    assert hazards(make(configure(strategy__sequence=2), Plain, DATA, squares)) == []


class Noisy(nnx.Module):
    def __init__(self, rngs, rate):
        self.linear = nnx.Linear(16, 16, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x, shift):
        return x + self.dropout(jnp.tanh(self.norm(self.linear(x + shift))))


def noisy(stages, rate=0.0, devices=None, **changes):
    def model(rngs):
        return meshfit.layers.Stack(lambda rngs: Noisy(rngs, rate), 4, rngs=rngs)

    def loss(model, batch, ctx):  # A per-row argument with a gradient, too.
        return model(batch["x"], batch["x"] * model.linear.kernel[...].mean()) ** 2

    data = {"x": np.random.default_rng(0).normal(size=(24, 16)).astype(np.float32)}
    config = configure("jit", devices or stages, strategy__stages=stages, batch_size=24, **changes)
    return make(config, model, data, loss)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"microbatches": 3}, {"rate": 0.5}])
def test_statistics_and_dropout_in_a_pipeline_are_those_of_one_device(changes):
    alone, piped = (noisy(stages, steps_per_call=1, **changes) for stages in (1, 2))
    alone.fit(), piped.fit()
    assert_close(piped.state.model_arrays(), alone.state.model_arrays())


def test_only_activations_travel_between_stages():
    def model(rngs):
        return meshfit.layers.Stack(lambda rngs: nnx.Linear(16, 16, rngs=rngs), 4, rngs=rngs)

    config = configure("fsdp", 4, strategy__stages=4, microbatches=3, batch_size=15)
    found = sent(lowered(make(config, model, regression(), squares)).compile().as_text())
    assert any(kind == "collective-permute" and "[1,5,16]" in shapes for kind, shapes in found)
    assert not [shapes for _, shapes in found if "16,16]" in shapes]


@pytest.mark.slow
def test_verify_tries_a_pipeline_unasked():
    result = meshfit.verify(noisy(1, devices=2))
    verdicts = {c.name: c.verdict for c in result.comparisons}
    assert result.ok and verdicts["fsdp stages=2 on 2"] in ("same", "rounding")


def test_a_keyword_argument_with_rows_goes_through_in_one_part(capsys):
    def loss(model, batch, ctx):
        return model(batch["x"], shift=batch["x"]) ** 2

    alone, piped = (
        fit(each.config, each.make_model, regression(), loss)
        for each in (noisy(stages, microbatches=2, steps_per_call=1) for stages in (1, 2))
    )
    assert_close(piped.state.model_arrays(), alone.state.model_arrays())
    assert "a Stack goes through in one part, since it fails on 12 rows" in capsys.readouterr().out


def test_plan_turns_to_the_length_only_when_nothing_else_fits():
    def best(memory):
        data = {"x": np.zeros((1, 1024), np.int32)}
        trainer = make(configure(batch_size=1, devices=4), Plain, data, squares)
        planner = Planner(trainer._engine.subject(), memory)
        return planner.plan(planner.candidates(), compile=False)

    roomy = best(2**30)
    assert roomy.overrides == {} and "fsdp sequence=4" in str(roomy)
    assert best(roomy.best.peak_bytes // 3).overrides["strategy.sequence"] == 4


def test_statistics_outside_the_stack_are_per_microbatch_in_a_pipeline():
    def model(rngs):
        stack = meshfit.layers.Stack(lambda rngs: nnx.Linear(16, 16, rngs=rngs), 2, rngs=rngs)
        return nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), stack)

    config = configure(strategy__stages=2, microbatches=2, batch_size=16)
    x, trainer = regression()["x"][:16], fit(config, model, regression(), squares)
    expected = 0.01 * (0.99 * x[::2].mean(0) + x[1::2].mean(0))
    assert_close(trainer.state.variables["layers"][0]["mean"], expected, 1e-7)


class Released(Fsdp):
    """A plug-in from before these widths."""

    def make_mesh(self):
        return Mesh(np.reshape(self.devices, (1, -1, 1)), ("replica", "data", "tensor"))


class Whole(Fsdp):
    def layout(self, array):
        return PartitionSpec()


@pytest.mark.parametrize(
    "strategy, devices, widths, message",
    [
        ("jit", 8, {"sequence": 3}, "divide the 8 devices.*Use strategy.sequence=2 or 4"),
        ("jit", 8, {"stages": 2, "experts": 3}, "Use strategy.experts=2 or 4"),
        ("jit", 8, {"stages": 8}, "the 4 layers of blocks/.*Use strategy.stages=4"),
        ("jit", 6, {"experts": 3}, "the 4 experts of blocks/.*Use strategy.experts=2"),
        ("jit", 8, {"sequence": 8}, "the 4 query heads.*Use strategy.sequence=4"),
        ("jit", 8, {"sequence": 4, "tensor": 2}, "2 query heads.*Use strategy.sequence=2"),
        ("auto", 8, {"stages": 8}, "Use strategy.stages=4"),
        ("pmap", 8, {"sequence": 2}, "not supported by Pmap.*strategy.sequence=1"),
        (Strategy, 8, {"experts": 2}, "not supported by Strategy"),
        (Released, 8, {"stages": 2}, "not supported by Released"),
        (Whole, 8, {"stages": 2}, "layout does not split blocks/"),
    ],
)
def test_a_width_that_cannot_work_gets_the_nearest_that_do(strategy, devices, widths, message):
    with pytest.raises(UsageError, match=message):
        lowered(decoder(strategy, devices, **widths))


@pytest.mark.parametrize("key, layer", [("stages", "Stack"), ("experts", "Experts")])
def test_a_width_needs_its_layer(key, layer):
    with pytest.raises(UsageError, match=f"no meshfit.layers.{layer} to split"):
        mlp(**{f"strategy__{key}": 2}).fit()


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    process_index: int
    platform = "gpu"


def test_the_busiest_axes_stay_within_a_host_and_unused_ones_are_left_out():
    devices = [Gpu(i, i // 8) for i in range(32)]
    grid = meshes.make_mesh(devices, Widths(tensor=2, sequence=2, experts=2, stages=2))
    hosts = np.vectorize(lambda device: device.process_index)(grid.devices)
    crossing = {name for i, name in enumerate(grid.axis_names) if np.ptp(hosts, i).any()}
    assert crossing == {"stages", "data"}
    assert meshes.make_mesh(jax.devices(), Widths()).axis_names == ("replica", "data", "tensor")
