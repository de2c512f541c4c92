"""A GAN, a loop of the user's own and the exact path, each as a ratio within one process."""

import argparse
import collections
import contextlib
import functools
import io
import os
import time
import warnings

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import compiled
import contenders
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from throughput import race, spread
from workloads import WORKLOADS, Workload, fitting, noise, seconds


def without_files(trainer):
    trainer.config.update(steps=0, workdir=None, eval_every=0)
    return fitting(trainer)


def compare(what, ours, theirs, rounds):
    """Prints how many steps ours takes for each of theirs."""
    for train in (ours, theirs):
        train(5)
    steps = 5 * max(1, round(1.5 / seconds(theirs, 5)))
    times = race({"ours": ours, "theirs": theirs}, rounds, steps)
    print(f"{what}: {spread(times['theirs'] / times['ours'])}", flush=True)


def alternating(trainer):
    """A compiled step for each player, on flat, donated state."""
    everywhere, split = contenders.shardings()
    graph, params = nnx.split(trainer.make_model(nnx.Rngs(0)))
    params, adam = nnx.to_pure_dict(params), optax.adam(1e-3, 0.5, 0.9)
    flat, tree = jax.tree.flatten((params, {n: adam.init(x) for n, x in params.items()}))
    Draws = collections.namedtuple("Draws", "rngs")

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1, out_shardings=everywhere)
    def step(player, flat, real, count):
        params, states = tree.unflatten(flat)
        key = jax.random.fold_in(jax.random.key(len(player)), count)

        def loss(own):
            model = nnx.merge(graph, params | {player: own})
            losses = getattr(trainer, f"{player}_loss")(model, real, Draws(nnx.Rngs(key)))
            return jnp.mean(losses["loss"] if player == "critic" else losses)

        value, grads = jax.value_and_grad(loss)(params[player])
        updates, states[player] = adam.update(grads, states[player])
        params[player] = optax.apply_updates(params[player], updates)
        return jax.tree.leaves((params, states)), value

    flat = jax.device_put(flat, everywhere)
    source = contenders.batches({"x": trainer.data["train"].astype("float32")}, (64,))

    def train(steps):
        nonlocal flat
        in_flight = collections.deque()
        for count in range(1, steps + 1):
            real = jax.device_put(next(source)["x"], split)
            flat, value = step("critic", flat, real, count)
            if count % 5 == 0:
                flat, value = step("generator", flat, real, count)
            in_flight.append(value)
            if len(in_flight) == 8:
                in_flight.popleft().block_until_ready()
        jax.block_until_ready(flat)

    return train


def gan(rounds):
    from gan import Gan, get_config

    trainer = type("Quiet", (Gan,), {"make_callbacks": lambda _: ()})(get_config())
    compare("The GAN ÷ an alternating loop", without_files(trainer), alternating(trainer), rounds)


def own_loop(rounds):
    workload = WORKLOADS["mlp512"]
    data = workload.data()
    trainer = contenders.make_trainer(workload, data)
    source = contenders.batches(data, (workload.batch_size,))

    def train(steps):
        trainer.config.steps += 1 + steps
        with contextlib.redirect_stdout(io.StringIO()), trainer.training() as run:
            float(run.train_on(next(source))["loss"])  # The first step is traced.
            began = time.perf_counter()
            while not run.finished:
                run.train_on(next(source))
        return time.perf_counter() - began

    compare("train_on ÷ one step a call", train, contenders.by_hand(workload, data), rounds)


def exact_path(rounds):
    """Two views through 8 layers of width 256, with 16 tokens in each of 512 examples."""

    def tower(rngs):
        layers = [nnx.Linear(256, 256, rngs=rngs) for _ in range(8)]
        return nnx.Sequential(*(x for layer in layers for x in (layer, nnx.gelu)))

    def loss(model, batch, ctx):
        a, b = (model(view).mean(1) for view in (batch["x"][:, :8], batch["x"][:, 8:]))
        return jax.nn.logsumexp(a @ b.T, -1) - (a * b).sum(-1)

    trainers, held = {}, {}
    for count in (1, 8):
        workload, data = Workload(tower, None, 512), noise((16, 256), count=1024)
        trainers[count] = trainer = contenders.make_trainer(workload, data, microbatches=count)
        trainer.loss = loss
        held[count] = compiled.lowered_step(trainer, None).compile().memory_analysis()
    share = held[8].temp_size_in_bytes / held[1].temp_size_in_bytes
    print(f"The exact path, compiled temporaries in 8 microbatches ÷ in 1: {share:.2f}")
    compare(
        "The exact path, time in 8 microbatches ÷ in 1",
        without_files(trainers[1]),
        without_files(trainers[8]),
        rounds,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gan, own_loop, exact_path)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Device .* holds")  # The other contenders' arrays.
    for name in options.only:
        parts[name](options.rounds)
