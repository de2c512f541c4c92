"""CPU-seconds to trace and compile the training step of a model with very many small arrays."""

import argparse
import os
import time

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax
import optax
from contenders import make_trainer, shardings
from flax import nnx
from workloads import RATE, ManyArrays, Workload, losses, noise

from meshfit.planning.compiling import lower_step
from meshfit.planning.planner import Planner
from meshfit.trainer import engine_of


def lower_by_hand(workload, data):
    """A plain Optax step: no guard, norm or metrics."""
    everywhere, split = shardings()
    optimizer = optax.adam(RATE)
    graph, params = nnx.split(nnx.eval_shape(lambda: workload.model(nnx.Rngs(0))))

    def step(state, batch):
        value, grads = jax.value_and_grad(lambda p: losses(nnx.merge(graph, p), batch).mean())(
            state[0]
        )
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    batch = {name: x[: workload.batch_size] for name, x in data.items()}
    jitted = jax.jit(
        step, in_shardings=(everywhere, split), out_shardings=everywhere, donate_argnums=0
    )
    return jitted.lower((params, jax.eval_shape(optimizer.init, params)), batch)


def lower_ours(workload, data):
    """With the default settings, and all that `fit` traces before its first step."""
    trainer = make_trainer(workload, data, steps=1000)
    engine = engine_of(trainer)
    subject = engine.subject()
    count = Planner(subject, 1).steps_per_call(engine.config)
    return lower_step(engine.program, subject.example, count)


def seconds(lower, *arguments):
    jax.clear_caches()
    began = time.process_time()
    lowered = lower(*arguments)
    traced = time.process_time()
    lowered.compile()
    return traced - began, time.process_time() - traced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arrays", type=int, default=3000, help="a multiple of 100")
    count = parser.parse_args().arrays
    workload = Workload(lambda rngs: ManyArrays(rngs, count // 100), lambda: noise((100,)), 256)
    print(f"jax {jax.__version__}, {jax.device_count()} devices, {count:,} arrays, CPU-seconds")
    totals = []
    for name, lower in {"by hand": lower_by_hand, "meshfit": lower_ours}.items():
        tracing, compiling = seconds(lower, workload, workload.data())
        totals.append(tracing + compiling)
        print(f"{name}: {totals[-1]:.1f} (tracing {tracing:.1f}, compiling {compiling:.1f})")
    print(f"ratio: {totals[1] / totals[0]:.2f}")


if __name__ == "__main__":
    main()
