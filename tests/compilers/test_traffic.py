"""What H100s would send in a small Llama's step, against the arithmetic of ring collectives."""

import math

import compiled as steps
import numpy as np
import pytest
from flax import nnx
from support import configure, make

import meshfit
from meshfit.planning.compiling import compile_alone
from meshfit.planning.traffic import transfers

pytestmark = pytest.mark.compilers
WIDTH, LAYERS, LENGTH = 256, 4, 48
SMALL = steps.LLAMA_1B | {
    "vocab_size": 512,
    "hidden_size": WIDTH,
    "intermediate_size": 1024,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def costs(case):
    return steps.llama_costs(case, SMALL, LENGTH)


def total(sent):
    return sum(x.sent_bytes for x in sent)


@pytest.mark.newer_jax
def test_microbatches_all_reduce_once_and_in_float32():
    sent, parameters, _ = costs("accumulating")
    assert total(sent) / parameters == pytest.approx(2 * 7 / 8 * 4, rel=0.01)


@pytest.mark.newer_jax
def test_only_each_gpus_shard_crosses_nodes_and_only_once():
    sent, parameters, _ = costs("between nodes")
    assert total(sent) / parameters == pytest.approx(2 * 1 / 2 * 4 / 8, rel=0.02)


@pytest.mark.newer_jax
def test_activations_travel_in_bfloat16_and_gradients_in_float32():
    in_layers = [x for x in costs("tensor")[0] if x.repeats == LAYERS]
    activations = [x for x in in_layers if math.prod(x.shape) == 8 * LENGTH * WIDTH]
    # Two in the forward pass, one where remat repeats it, and two in the backward pass.
    assert [(x.kind, x.dtype) for x in activations] == [("all-reduce", "bf16")] * 5
    sums = {x.dtype for x in in_layers if x.kind != "all-gather" and x not in activations}
    assert sums == {"f32"}


@pytest.mark.newer_jax
def test_a_pipeline_sends_only_activations_at_each_tick_and_shares_out_the_head():
    sent, _, work = costs("pipeline")
    assert {x.kind for x in sent if x.repeats > 1} == {"collective-permute"}
    # 19 ticks for 16 microbatches, and at most one more forward pass.
    assert 19 / 16 < work < 19 / 16 * 4 / 3


def test_convolutions_stay_in_bfloat16_while_their_gradients_cross_in_float32():
    def model(rngs):
        depthwise = nnx.Conv(32, 32, (3, 3), feature_group_count=32, rngs=rngs)
        return nnx.Sequential(nnx.Conv(32, 32, (3, 3), rngs=rngs), depthwise)

    config = configure(
        "jit", 1, precision="bfloat16", batch_size=32, microbatches=2, steps_per_call=1
    )
    data = {"x": np.zeros((32, 8, 8, 32), "f")}
    trainer = make(config, model, data, lambda model, batch, ctx: model(batch["x"]) ** 2)
    text = compile_alone(steps.lowered_step(trainer, "h100:1x8"), "gpu").as_text()
    convolutions = [line for line in text.splitlines() if "__cudnn$conv" in line]
    assert convolutions and all("= (bf16[" in line for line in convolutions)
    large = [x for x in transfers(text, 8) if math.prod(x.shape) >= 32]
    assert {(x.kind, x.dtype, x.repeats) for x in large} == {("all-reduce", "f32", 1)}


def test_with_everything_left_to_it_auto_fits_two_nodes_and_gathers_inside_each():
    plan = meshfit.plan(steps.example("llama", **steps.ALL_AUTO), "59GiB", "h100:2x8")
    assert plan.best.source == "compiled" and plan.best.fits and not plan.overrides
    assert plan.best.arrangement.widths.replicas == 2
