import re
import shlex
import sys

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import (
    MLP,
    assert_close,
    live_bytes,
    mlp,
    plain_loop,
    plain_mlp,
    regression,
    squared_error,
    trained,
)

import meshfit
from meshfit.configs.overrides import apply_override
from meshfit.planning.planner import Planner
from meshfit.planning.topologies import refused_bytes

WIDTH = 2**14
PARAMETERS = 4 * (25 * WIDTH + 8)  # Bytes.
ADAM = {"optimizer__name": "adam", "optimizer__options": {}, "optimizer__learning_rate": 1e-3}


def heavy(strategy="jit", **changes):
    return mlp(
        strategy, model=lambda rngs: MLP(rngs, WIDTH), **{"batch_size": 8, **ADAM, **changes}
    )


@pytest.mark.slow
@pytest.mark.every_strategy
def test_planned_state_equals_measured_state_and_planning_allocates_none(strategy):
    before, trainer = live_bytes(), heavy(strategy)
    plan = meshfit.plan(trainer, "1GB")
    assert (live_bytes() - before).max() < 1000
    assert (plan.best.strategy, plan.best.source, plan.overrides) == (strategy, "compiled", {})
    trainer.fit()
    assert plan.best.state_bytes == pytest.approx((live_bytes() - before).max(), rel=0.01)
    share = {"zero1": 1 + 2 / 8, "fsdp": 3 / 8}.get(strategy, 3)
    assert plan.best.state_bytes == pytest.approx(share * PARAMETERS, rel=0.001)


def test_traffic_is_that_of_ring_collectives():
    plan = meshfit.plan(heavy(), "1GB")
    traffic = {c.strategy: c.traffic_bytes / (PARAMETERS * 7 / 8) for c in plan.candidates}
    # That of jit is read from the compiled step, and has the metrics too.
    assert traffic == pytest.approx({"jit": 2, "pmap": 2, "zero1": 2, "fsdp": 3}, 1e-4)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(16, 1024, rngs=rngs), nnx.Linear(1024, 16, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.tanh(self.up(x)))


@pytest.mark.slow
def test_the_overrides_it_prints_do_fit():
    trainer = mlp(devices=2, model=deep, batch_size=4096, steps=1)
    plan = meshfit.plan(trainer, "12MiB")
    assert {c.remat for c in plan.candidates} == {(), ("Block",)}
    assert 1 <= sum(c.source == "compiled" for c in plan.candidates) <= 3
    assert plan.best.microbatches > 1 and "XLA for CPU" in str(plan)
    for flag in shlex.split(plan.advice.partition("with: ")[2]):
        apply_override(trainer.config, *flag.removeprefix("--config.").split("="))
    trainer.fit()
    again = meshfit.plan(trainer, "12MiB")
    assert again.overrides == {} and again.best.peak_bytes == plan.best.peak_bytes <= 12 * 2**20


def test_if_nothing_fits_it_says_how_many_devices_would():
    def model(rngs):
        return nnx.Sequential(
            *(nnx.Linear(n, 512, rngs=rngs) for n in [16] + [512] * 63),
            nnx.Linear(512, 8, rngs=rngs),
        )

    # 63 MiB of parameters, four times over with gradients and moments, in 12 MiB less some room.
    plan = meshfit.plan(mlp(model=model, **ADAM), "12MiB")
    assert plan.best is None and not any(c.fits or c.source == "compiled" for c in plan.candidates)
    assert plan.devices_needed == 32 and "About 32" in str(plan)


def test_auto_takes_the_least_traffic_that_fits_and_keeps_it(tmp_path, capsys):
    assert_close(trained("auto").state.params, plain_mlp(6))
    assert "auto chose jit" in capsys.readouterr().err
    for steps, said in [(1, "auto chose zero1"), (2, "auto keeps zero1")]:
        trainer = heavy(
            "auto", strategy__memory=int(4.2 * PARAMETERS), workdir=tmp_path, steps=steps
        )
        trainer.fit()
        assert said in capsys.readouterr().err
    assert not all(x.is_fully_replicated for x in jax.tree.leaves(trainer.state.opt_state))


def test_auto_advises_microbatches_but_does_not_take_them():
    trainer = heavy("auto", batch_size=2048, strategy__memory="12MiB")
    with pytest.raises(
        meshfit.UsageError,
        match=r"microbatches=1, remat=None, which you set.*--config.microbatches=\d+",
    ):
        trainer.fit()


def deep(rngs):
    return nnx.Sequential(*(Block(rngs) for _ in range(4)), nnx.Linear(16, 8, rngs=rngs))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["pmap", "auto"])
def test_auto_takes_the_fewest_microbatches_that_fit_and_learns_the_same(
    strategy, tmp_path, capsys
):
    data, budget = regression(2048), 6 * 2**20
    changes = {"batch_size": 2048, "microbatches": "auto", "strategy__memory": budget}
    for steps, said in [(1, "auto chose"), (2, "auto keeps")]:
        trainer = mlp(strategy, 2, model=deep, data=data, workdir=tmp_path, steps=steps, **changes)
        trainer.fit()
        out, err = capsys.readouterr()
        count = int(re.search(rf"{said} .*microbatches=(\d+)", err)[1])
        assert f"× {count} microbatches" in out
    # Each of the four blocks keeps 1,024 floats for a row, of which a device has 1,024.
    assert budget / 8 < 4 * 1024 * 4 * 1024 / count < budget
    loss = lambda model, batch: squared_error(model, batch, None).mean()  # noqa: E731
    assert_close(trainer.state.params, plain_loop(deep(nnx.Rngs(0)), data, loss, 2048, 2))
    assert type(trainer).load(tmp_path).config.microbatches == count


def test_remat_is_taken_only_when_it_is_needed():
    """By estimate, since the CPU's compiler holds as much with remat as without."""
    trainer = mlp(devices=2, model=deep, batch_size=2048, remat="auto")
    subject = trainer._engine.subject()
    for mebibytes, remat in [(1024, None), (24, "Block")]:
        planner = Planner(subject, mebibytes * 2**20)
        plan = planner.plan(planner.candidates(only_allowed=True), compile=False)
        assert plan.advice.endswith(f"auto takes remat={remat}.") and not plan.overrides


def test_auto_leaves_batch_statistics_alone_and_says_what_would_fit():
    def model(rngs):
        return nnx.Sequential(nnx.BatchNorm(16, rngs=rngs), deep(rngs))

    changes = {"batch_size": 4096, "microbatches": "auto", "strategy__memory": "8MiB"}
    with pytest.raises(
        meshfit.UsageError, match=r"statistics that are taken per microbatch.*microbatches=\d+"
    ):
        mlp(devices=2, model=model, **changes).fit()


@pytest.mark.parametrize("changes", [{"microbatches": "Auto"}, {"remat": ("auto", "Block")}])
def test_a_misspelt_auto_is_refused(changes):
    with pytest.raises(meshfit.UsageError, match=rf"{next(iter(changes))}=.*'auto'"):
        mlp(**changes)


def test_a_program_too_large_for_a_tpu_gets_the_compilers_figure():
    # From libtpu 0.0.42.1, for three arguments of 8 GiB.
    refusal = (
        "RESOURCE_EXHAUSTED: Ran out of memory on HBM, the total memory required for HLO "
        "temporaries (24.00G) exceeds available HBM (15.75G)."
    )
    assert refused_bytes(refusal) == 3 * 8 * 2**30
    assert refused_bytes("RESOURCE_EXHAUSTED: Out of memory.") is None


@pytest.mark.parametrize(
    "topology, message",
    [
        ("h10:1x8", "no known card. Did you mean 'h100'"),
        ("2x8", "no known card.*'h100:2x8'.*'v5e:4x4'"),
        *((text, "as in 'h100:1x8'") for text in ("h100", "h100:8", "h100:0x8", "h100:9999x9999")),
        ("H100:2x8", r"plan-cuda extra"),
        ("v5e:4x4", r"tpu extra"),
    ],
)
def test_a_topology_that_cannot_be_planned_for_gets_the_fix(topology, message, monkeypatch):
    for module in ("jax_cuda12_plugin", "jax_cuda13_plugin", "libtpu"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(meshfit.UsageError, match=message):
        meshfit.plan(mlp(), topology=topology)


class Squash(nnx.Module):
    def __call__(self, x):
        return nnx.tanh(x)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.squash = nnx.Linear(8, 8, rngs=rngs), Squash()

    def __call__(self, x):
        return self.squash(self.linear(self.squash(x)))


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(Layer)(rngs.split(3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.tanh(nn.Dense(8)(x)), None


class LinenScanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        scan = nn.scan(
            LinenLayer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return scan()(x, None)[0]


def two_stacks(rngs):
    return nnx.Sequential(*(meshfit.layers.Stack(Layer, 3, rngs=rngs) for _ in range(2)))


def linen_scanned(rngs):
    return meshfit.from_linen(LinenScanned(), np.zeros((1, 8), np.float32), rngs=rngs)


@pytest.mark.parametrize(
    "body, block", [(two_stacks, "Layer"), (Scanned, "Layer"), (linen_scanned, "LinenLayer")]
)
def test_the_block_to_rematerialise_is_the_one_that_a_scan_repeats(body, block):
    def model(rngs):
        return nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), body(rngs))

    plan = meshfit.plan(mlp(devices=1, model=model, batch_size=2), "1KB")
    assert {c.remat for c in plan.candidates} == {(), (block,)}


def test_auto_evaluates_a_model_that_it_refuses_to_train():
    trainer, data = mlp("auto", 2, strategy__memory="1KB"), regression()
    expected = squared_error(MLP(nnx.Rngs(0)), data, None).mean()
    assert trainer.evaluate("train")["loss"] == pytest.approx(float(expected), rel=1e-5)
    with pytest.raises(meshfit.UsageError, match="auto found nothing that fits"):
        trainer.fit()


def test_auto_keeps_the_widths_that_are_set():
    changes = {"strategy__tensor": 2, "strategy__rules": (("up/kernel", (None, "tensor")),)}
    trainer = mlp("auto", 4, batch_size=2, strategy__replicas=2, **changes)
    planner = Planner(trainer._engine.subject(), 2**30)
    widths = {c.arrangement.widths for c in planner.candidates(only_allowed=True)}
    assert {(each.tensor, each.replicas) for each in widths} == {(2, 2)}


def test_the_configs_own_row_is_shown_though_its_state_alone_does_not_fit():
    plan = meshfit.plan(mlp(devices=1, batch_size=2, microbatches=2), "1KB")
    assert re.search(r"^jit +2 ", str(plan), re.MULTILINE)
