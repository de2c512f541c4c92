"""The language model's held-out loss in 16 bits ÷ in float32, and the state's bytes a parameter.

Beside meshfit's way to train bfloat16 weights, it runs two others: rounding to the nearest, as
plain Optax does, and stochastic rounding.
"""

import argparse
import contextlib
import io
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import meshfit

EXAMPLE = Path(__file__).parent.parent / "examples/language_model.py"


def stochastically_rounded(inner):
    """`inner` in float32, for bfloat16 weights."""

    def wide(tree):
        return optax.tree.cast(tree, jnp.float32)

    def rounded(weights, update, key):
        noise = jax.random.bits(key, weights.shape, jnp.uint32) >> 16
        return (((weights + update).view(jnp.uint32) + noise) >> 16 << 16).view("float32") - weights

    def update(grads, state, params):
        updates, moments = inner.update(wide(grads), state[0], wide(params))
        keys = optax.tree.split_key_like(jax.random.key(state[1]), params)
        return jax.tree.map(rounded, wide(params), updates, keys), (moments, state[1] + 1)

    return optax.GradientTransformation(lambda params: (inner.init(wide(params)), 0), update)


def train(steps, rate, dtype="float32", precision="float32", wrap=None):
    config = meshfit.load_config(EXAMPLE)
    config.update(workdir=None, steps=steps, precision=precision, eval_every=0)
    config.optimizer.learning_rate = rate

    class Variant(config.trainer):
        def make_model(self, rngs):
            model = super().make_model(rngs)
            nnx.update(model, optax.tree.cast(nnx.state(model, nnx.Param), dtype))
            return model

        def make_optimizer(self):
            if wrap is None:
                return super().make_optimizer()
            schedule = optax.warmup_cosine_decay_schedule(0, rate, 50, steps)
            adamw = optax.adamw(schedule, weight_decay=0.1, mask=matrices)
            return wrap(optax.chain(optax.clip_by_global_norm(1.0), adamw))

        def make_callbacks(self):
            return ()

    with contextlib.redirect_stdout(io.StringIO()):
        (trainer := Variant(config)).fit()
    count = sum(x.size for x in jax.tree.leaves(trainer.state.params))
    size = sum(x.nbytes for x in jax.tree.leaves(trainer.state))
    return trainer.evaluate("test")["loss"], size / count


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


WAYS = {
    "float32": {},
    "precision float16": {"precision": "float16"},
    "bfloat16 weights": {"dtype": "bfloat16"},
    "  rounded to the nearest": {"dtype": "bfloat16", "wrap": lambda inner: inner},
    "  rounded stochastically": {"dtype": "bfloat16", "wrap": stochastically_rounded},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=5e-3)
    warnings.filterwarnings("ignore", ".*read by nothing")
    given, first = parser.parse_args(), None
    for name, way in WAYS.items():
        loss, size = train(given.steps, given.rate, **way)
        first = first or loss
        print(f"{name:26} {loss:.4f}  {loss / first:.3f}  {size:.0f} bytes", flush=True)
