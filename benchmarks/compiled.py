"""Memory, traffic and FLOPs of steps that are compiled for absent devices. Nothing is run.

Needs the plan-cuda extra for GPUs, and the tpu extra for a TPU slice.
"""

import argparse
import contextlib
import json
import math
import os
import re
import tempfile
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import LLAMA_1B

import meshfit
from meshfit.data.shards import Shards
from meshfit.debugging.replay import Replay
from meshfit.planning.compiling import compile_alone, compiled_peak, lower_step
from meshfit.planning.planner import Planner
from meshfit.planning.topologies import absent_devices
from meshfit.planning.traffic import instructions, transfers
from meshfit.trainer import engine_of

EXAMPLES = Path(__file__).parent.parent / "examples"
LARGE_LLAMA = {"model": {"vocabulary": 128256, "hidden": 14336}, "data": {"length": 8192}}
BATCH = 64
# Nodes of 8 H100s, rows, microbatches and strategy.
SENDING = {
    "fsdp": (1, 16, 1, {"name": "fsdp"}),
    "accumulating": (1, 32, 4, {"name": "jit"}),
    "between nodes": (2, 64, 4, {"name": "fsdp", "replicas": 2}),
    "tensor": (1, 16, 1, {"name": "fsdp", "tensor": 4}),
    "pipeline": (1, 32, 16, {"name": "fsdp", "stages": 4}),
}
ALL_AUTO = {"strategy": {"name": "auto"}, "microbatches": "auto", "remat": "auto"}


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


class PlainBlock(nnx.Module):
    """Flax's own layers, with no word of meshfit."""

    def __init__(self, width, rngs):
        self.norms = nnx.List(nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attend = nnx.MultiHeadAttention(8, width, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attend(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def alone_and_split(model, shape, key, topology):
    """The compiled steps for one device, and for eight with `strategy.<key>=8`, on one batch."""

    class Given(meshfit.Trainer):
        def make_model(self, rngs):
            return model(rngs)

        def make_data(self):
            return {"train": np.zeros(shape, np.float32)}

        def loss(self, model, batch, ctx):
            return model(batch) ** 2

    devices = absent_devices(topology)
    for width in (1, 8):
        config = meshfit.default_config()
        config.update(batch_size=shape[0], strategy={key: width})
        trainer = Given(config)
        planner = Planner(engine_of(trainer).subject(), 2**36)
        planner.devices = devices[:width]
        lowered = lower_step(planner.program(planner.own), planner.example, 1)
        yield compile_alone(lowered, devices[0].platform)


def unedited_activations(topology, depth=4, length=8192):
    def model(rngs):
        return nnx.Sequential(*(PlainBlock(256, rngs) for _ in range(depth)))

    steps = alone_and_split(model, (1, length, 256), "sequence", topology)
    return [step.memory_analysis().temp_size_in_bytes for step in steps]


def expert_flops(topology):
    """A loop's body counts once, and so does one block beyond the experts' capacity."""

    def model(rngs):
        return meshfit.layers.Experts(1024, 2048, 8, 2, rngs=rngs)

    steps = alone_and_split(model, (8, 1024, 1024), "experts", topology)
    return [
        (step.cost_analysis() or {}).get("flops") or matmul_flops(step.as_text()) for step in steps
    ]


def matmul_flops(text):
    """From a compiled program's text, since an absent GPU gives no cost analysis."""
    shapes = {
        name: [int(size) for size in sizes.split(",")]
        for name, sizes in re.findall(r"(%\S+) = \(?\w+\[([\d,]+)\]", text)
    }
    matmul = r"(%\S+) = .* (?:dot|custom-call)\((%[^,]+),.*lhs_contracting_dim\w+\W+([\d,\"]+)"
    found = (
        (match, repeats)
        for line, repeats in instructions(text)
        if "attention" not in line and (match := re.search(matmul, line))
    )
    return sum(
        2
        * repeats
        * math.prod(shapes[match[1]])
        * math.prod(shapes[match[2]][int(i)] for i in re.findall(r"\d+", match[3]))
        for match, repeats in found
    )


@contextlib.contextmanager
def llama(case, size=LLAMA_1B, length=2048):
    """A trainer for one of `SENDING`'s steps, and its topology."""
    nodes, rows, microbatches, strategy = SENDING[case]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(size))

        class Llama(meshfit.Trainer):
            def make_model(self, rngs):
                return meshfit.from_hub(folder, rngs=rngs, pretrained=False)

            def make_data(self):
                tokens = np.ones((rows, length), np.int32)
                return {"train": {"inputs": tokens, "targets": tokens}}

            def loss(self, model, batch, ctx):
                return model.losses(batch)

        config = meshfit.default_config()
        config.update(batch_size=rows, microbatches=microbatches, strategy=strategy)
        config.update(precision="bfloat16", remat="DecoderBlock", steps_per_call=1)
        yield Llama(config), f"h100:{nodes}x8"


def step_and_replay(case, **sizes):
    """The peaks of a step, and of `meshfit debug` on it. Both count the whole state."""
    with llama(case, **sizes) as (trainer, topology):
        planner = Planner(engine_of(trainer).subject(), None, topology)
        program, config = planner.program(planner.own), trainer.config
        block = Shards(program.strategy, config.batch_size, config.microbatches).abstract
        step = compile_alone(lower_step(program, planner.example, 1), "gpu")
        replay = Replay(program, program.layout, block(planner.example), 1).lowered
        usage, state = compile_alone(replay, "gpu").memory_analysis(), step.memory_analysis()
    added = usage.temp_size_in_bytes + usage.output_size_in_bytes
    return compiled_peak(step, "gpu"), state.argument_size_in_bytes + added


def replays(_):
    for case in ("fsdp", "accumulating", "pipeline"):
        step, replay = step_and_replay(case)
        print(f"{case}: step {step / 2**20:,.0f}, replay {replay / 2**20:,.0f}", flush=True)


def llama_costs(case, size=LLAMA_1B, length=2048):
    """One of `SENDING`'s steps: its transfers, the model's parameters, and its matmuls ÷ 6ND."""
    nodes, rows, *_ = SENDING[case]
    with llama(case, size, length) as (trainer, topology):
        text = compile_alone(lowered_step(trainer, topology), "gpu").as_text()
        parameters = sum(map(math.prod, engine_of(trainer).spec.shapes.values()))
    multiplied = parameters - size["vocab_size"] * size["hidden_size"]
    work = matmul_flops(text) * 8 * nodes / (6 * multiplied * rows * length)
    # On two nodes, only what goes between them: a group of 8 is one node.
    sent = [x for x in transfers(text, 8 * nodes) if nodes == 1 or x.devices != 8]
    return sent, parameters, work


def example(name, **changes):
    file, colon, variant = name.partition(":")
    config = meshfit.load_config(f"{EXAMPLES / file}.py{colon}{variant}")
    config.update({"workdir": None, **changes})
    return config.trainer(config)


def lowered_step(trainer, topology):
    """The trainer's own step, as `fit` would call it on those devices."""
    planner = Planner(engine_of(trainer).subject(), None, topology)
    program = planner.program(planner.own)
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


def splits(topology):
    alone, split = unedited_activations(topology)
    print(
        f"unedited: {alone / 2**20:,.0f}, at sequence=8 {split / 2**20:,.0f}, {alone / split:.2f}"
    )
    alone, split = expert_flops(topology)
    print(f"GFLOP: {alone / 1e9:,.0f}, at experts=8 {split / 1e9:,.0f}, {alone / split:.2f}")


def large_models(topology):
    """Mixtral gets twice the nodes."""
    doubled = re.sub(r":(\d+)", lambda count: f":{2 * int(count[1])}", topology)
    for name, changes, where in [
        ("llama", LARGE_LLAMA, topology),
        ("llama", {"offload": ("optimizer",)}, topology),
        ("llama", {"strategy": {"stages": 4}, "microbatches": 8}, topology),
        ("llama:long", {}, topology),
        ("llama:long", {"offload": ("activations",)}, topology),
        ("llama:mixtral", {}, doubled),
    ]:
        compare(name, changes, where)


def compare(name, changes, topology):
    estimate, compiled = estimate_and_peak(example(name, **changes), topology)
    print(f"{name} {changes}: {compiled / 2**20:,.2f}; estimate {estimate / compiled:.2f} of it")


def against_by_hand(topology):
    for strategy in ("jit", "pmap", "fsdp"):
        ours = peak(lowered_step(wide(strategy), topology), topology)
        theirs = peak(lowered_by_hand(strategy, topology), topology)
        print(
            f"{strategy}: {ours / 2**20:,.0f}, by hand {theirs / 2**20:,.0f}, {ours / theirs:.2f}"
        )


def examples(topology):
    names = ("digits", "resnet", "diffusion", "language_model", "finetune_gpt2", "llama")
    cases = [(name, {"strategy": {"name": s}}) for name in names for s in ("jit", "fsdp")]
    cases = [case for case in cases if case != ("llama", {"strategy": {"name": "jit"}})]
    for name, changes in cases:
        compare(name, changes, topology)


def traffic(_):
    for case in SENDING:
        sent, parameters, work = llama_costs(case)
        each = sum(x.sent_bytes for x in sent) / parameters
        print(f"{case}: {each:.2f} bytes a parameter, {work:.2f} × 6ND")


def auto(_):
    """Within what JAX takes of a card by default."""
    for topology in ("h100:1x8", "h100:2x8"):
        print(topology, meshfit.plan(example("llama", **ALL_AUTO), "59GiB", topology).advice)


def main():
    parts = against_by_hand, examples, splits, large_models, traffic, auto, replays
    parts = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", default="h100:1x8")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    print(f"jax {jax.__version__}, {arguments.topology}, MiB on each device")
    for name in arguments.parts:
        parts[name](arguments.topology)


if __name__ == "__main__":
    main()
