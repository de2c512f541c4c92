"""A physics-informed network for u'' = -π² sin(πx) with u(-1) = u(1) = 0: Adam, then L-BFGS.

python examples/pinn.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit

POINTS = np.linspace(-1, 1, 64, dtype=np.float32)


class Poisson(meshfit.Trainer):
    def make_model(self, rngs):
        first, second = nnx.Linear(1, 16, rngs=rngs), nnx.Linear(16, 16, rngs=rngs)
        return nnx.Sequential(first, jnp.tanh, second, jnp.tanh, nnx.Linear(16, 1, rngs=rngs))

    def make_data(self):
        return {"train": POINTS}

    def loss(self, model, x, ctx):
        def u(point):
            return (1 - point**2) * model(point[None])[0]  # Zero at both ends.

        residual = jax.vmap(jax.grad(jax.grad(u)))(x) + jnp.pi**2 * jnp.sin(jnp.pi * x)
        return {"loss": residual**2, "error": jnp.abs(jax.vmap(u)(x) - jnp.sin(jnp.pi * x))}


def get_config(stage="adam"):
    config = meshfit.default_config()
    config.trainer = Poisson
    config.workdir = f"runs/pinn/{stage}"
    config.batch_size = len(POINTS)  # L-BFGS needs the same loss in every step.
    config.steps = 300
    config.optimizer.name = stage
    config.optimizer.learning_rate = 1e-2
    if stage == "lbfgs":
        config.init_from = "runs/pinn/adam"
        config.optimizer.learning_rate = 1.0  # The line search starts from here.
    return config


if __name__ == "__main__":
    for stage in ("adam", "lbfgs"):
        Poisson(get_config(stage)).fit()
