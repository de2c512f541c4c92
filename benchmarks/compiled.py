"""Memory of steps that are compiled for devices that are not there. Nothing is run.

Needs the plan-cuda extra for GPUs, and the tpu extra for a TPU slice.
"""

import argparse
import os
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import meshfit
from meshfit.planning.compiling import compile_alone, compiled_peak, lower_step
from meshfit.planning.planner import Planner
from meshfit.planning.topologies import absent_devices
from meshfit.trainer import engine_of

EXAMPLES = Path(__file__).parent.parent / "examples"
LARGE_LLAMA = {"model": {"vocabulary": 128256, "hidden": 14336}, "data": {"length": 8192}}
BATCH = 64


class Wide(meshfit.Trainer):
    """Square layers with Adam: nearly all of the memory is state and gradients."""

    def make_model(self, rngs):
        width, depth = self.config.model.width, self.config.model.depth
        layers = [
            (nnx.Linear(width, width, use_bias=False, rngs=rngs), nnx.tanh) for _ in range(depth)
        ]
        return nnx.Sequential(*(part for layer in layers for part in layer))

    def make_data(self):
        return {"train": np.zeros((BATCH, self.config.model.width), np.float32)}

    def loss(self, model, batch, ctx):
        return model(batch) ** 2


def wide(strategy, width=4096, depth=4, **changes):
    config = meshfit.default_config()
    config.update(batch_size=BATCH, model={"width": width, "depth": depth}, steps_per_call=1)
    config.update(strategy={"name": strategy}, **changes)
    return Wide(config)


def example(name, **changes):
    file, colon, variant = name.partition(":")
    config = meshfit.load_config(f"{EXAMPLES / file}.py{colon}{variant}")
    config.update({"workdir": None, **changes})
    return config.trainer(config)


def lowered_step(trainer, topology):
    """The trainer's own step, as `fit` would call it on those devices."""
    planner = Planner(engine_of(trainer).subject(), None, topology)
    program = planner.program(*planner.own)
    return lower_step(program, planner.example, planner.steps_per_call(program.config))


def lowered_by_hand(strategy, topology, width=4096, depth=4):
    """The step for `Wide` in plain JAX, with no guard and no metrics."""
    mesh, optimizer = Mesh(np.array(absent_devices(topology)), ("data",)), optax.adam(1e-3)
    rows, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())

    def loss(params, x):
        for kernel in params:
            x = jax.lax.with_sharding_constraint(jax.numpy.tanh(x @ kernel), rows)
        return (x**2).mean()

    def step(state, x):
        value, grads = jax.value_and_grad(loss)(state[0], x)
        updates, opt_state = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), value

    params = [jax.ShapeDtypeStruct((width, width), "float32")] * depth
    state = params, jax.eval_shape(optimizer.init, params)
    layout = jax.tree.map(lambda x: rows if x.ndim and strategy == "fsdp" else whole, state)
    jitted = jax.jit(
        step, in_shardings=(layout, rows), out_shardings=(layout, whole), donate_argnums=0
    )
    return jitted.lower(state, jax.ShapeDtypeStruct((BATCH, width), "float32"))


def peak(lowered, topology):
    platform = absent_devices(topology)[0].platform
    return compiled_peak(compile_alone(lowered, platform), platform)


def estimate_and_peak(trainer, topology):
    """For the config as it is."""
    planner = Planner(engine_of(trainer).subject(), None, topology)
    (estimate,) = (c.peak_bytes for c in planner.candidates() if c.choices == planner.own)
    return estimate, peak(lowered_step(trainer, topology), topology)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", default="h100:1x8")
    topology = parser.parse_args().topology
    print(f"jax {jax.__version__}, {topology}, MiB on each device")
    for strategy in ("jit", "pmap", "fsdp"):
        ours = peak(lowered_step(wide(strategy), topology), topology)
        theirs = peak(lowered_by_hand(strategy, topology), topology)
        print(
            f"{strategy}: {ours / 2**20:,.0f}, by hand {theirs / 2**20:,.0f}, {ours / theirs:.2f}"
        )
    names = ("digits", "resnet", "diffusion", "language_model", "finetune_gpt2", "llama")
    cases = [(name, {"strategy": {"name": s}}) for name in names for s in ("jit", "fsdp")]
    cases = [case for case in cases if case != ("llama", {"strategy": {"name": "jit"}})]
    for name, changes in [*cases, ("llama", LARGE_LLAMA)]:
        estimate, compiled = estimate_and_peak(example(name, **changes), topology)
        print(
            f"{name} {changes}: {compiled / 2**20:,.2f}; estimate {estimate / compiled:.2f} of it"
        )


if __name__ == "__main__":
    main()
