"""Many more mixes of the widths and offload. They run under --every-arrangement only."""

import jax
import jax.numpy as jnp
import pytest
from mixture import ALL, DATA, Decoder, decoder, loss, reference
from support import assert_close, logged

import meshfit

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.skipif("not config.getoption('every_arrangement')", reason="takes minutes"),
]
OFFLOAD = {"remat": "Block", "offload": ("activations", "optimizer")}


@pytest.mark.parametrize(
    "strategy, devices, changes",
    [
        ("jit", 4, {"sequence": 4}),
        ("jit", 4, {"experts": 4}),
        ("jit", 4, {"stages": 4}),
        ("fsdp", 8, {"stages": 2, "tensor": 2, "steps_per_call": 2}),
        ("fsdp", 8, {"sequence": 2, "tensor": 2, "experts": 2}),
        ("fsdp", 8, {"sequence": 2, "replicas": 2, **OFFLOAD}),
        ("zero1", 8, {"replicas": 2, "experts": 2, "stages": 2, "steps_per_call": 2, **OFFLOAD}),
        ("pmap", 3, {"remat": "Block", "offload": "activations", "strategy__rules": ()}),
    ],
    ids=str,
)
def test_it_learns_what_a_plain_loop_does(strategy, devices, changes):
    trainer = decoder(strategy, devices, microbatches=3, **changes)
    trainer.fit()
    assert_close(trainer.state.params, reference())


def test_each_layout_resumes_the_one_before(tmp_path):
    layouts = [
        ("zero1", 4, {"experts": 2, "tensor": 2}),
        ("fsdp", 8, {**ALL, **OFFLOAD, "microbatches": 2}),
        ("jit", 1, {}),
    ]
    for steps, (strategy, devices, changes) in enumerate(layouts, 1):
        trainer = decoder(strategy, devices, steps=steps, workdir=tmp_path, **changes)
        trainer.fit()
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3]
    assert_close(trainer.state.params, reference(3))


class Phased(meshfit.Trainer):
    def make_model(self, rngs):
        return Decoder(rngs)

    def make_data(self):
        return {"train": DATA}

    def make_phases(self):
        return {
            "pairs": meshfit.Phase(self.contrast, ("embed", "blocks"), every=2),
            "next": meshfit.Phase(loss, ("blocks", "head")),
        }

    def contrast(self, model, batch, ctx):
        a, b = (
            model.blocks(model.embed(batch[name]), batch["segments"], batch["mask"]).mean(1) / 3
            for name in "xy"
        )
        logits = jnp.where(ctx.gather(ctx.mask), a @ ctx.gather(b).T, -jnp.inf)
        losses = jax.nn.logsumexp(logits, -1) - (a * b).sum(-1)
        return losses + meshfit.layers.balance_loss(model, ctx)


@pytest.mark.filterwarnings("ignore:Device")
def test_phases_groups_and_gather_learn_the_same():
    def state(*layout, **changes):
        groups = (("blocks/experts", {"learning_rate_scale": 0.5, "start": 1}),)
        config = decoder(*layout, optimizer__groups=groups, ema_decay=0.5, **changes).config
        trainer = Phased(config)
        trainer.fit()
        return jax.device_get(trainer.state)

    alone = state("jit", 1)
    assert_close(state("fsdp", 8, **ALL, **OFFLOAD, microbatches=2), alone)
    assert_close(state("zero1", 4, sequence=2, experts=2, **OFFLOAD, microbatches=2), alone)


def test_verify_tries_each_width_unasked_and_all_three_in_bfloat16():
    result = meshfit.verify(decoder("fsdp", **ALL, microbatches=2, precision="bfloat16"))
    assert {c.verdict for c in result.comparisons} <= {"same", "rounding"}
    names = {c.name for c in result.comparisons}
    assert {f"fsdp {key}=2 on 8" for key in ALL} <= names
    assert "fsdp sequence=2 experts=2 stages=2 on 8, 2 microbatches" in names
