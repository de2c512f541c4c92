"""PPO on Gymnasium's CartPole: a loop of your own, in which the model makes its own data.

    meshfit train --config examples/ppo.py

A rollout depends only on the weights and the step, and checkpoints fall between rollouts, so there
is no buffer to save.
"""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import meshfit

ENVIRONMENTS, HORIZON, PASSES = 8, 512, 4
DISCOUNT, SMOOTHING, CLIP = 0.98, 0.9, 0.2


class Agent(nnx.Module):
    def __init__(self, rngs):
        self.policy, self.value = (
            nnx.Sequential(nnx.Linear(4, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, n, rngs=rngs))
            for n in (2, 1)
        )

    def __call__(self, seen):
        return nnx.log_softmax(self.policy(seen)), self.value(seen)[:, 0]


think = jax.jit(Agent.__call__)


def collect(model, rng):
    """A rollout's examples, and the mean length of its episodes."""
    options = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    worlds = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, "sync", vector_kwargs=options)
    seen, _ = worlds.reset(seed=int(rng.integers(2**31)))
    moves = []
    for _ in range(HORIZON):
        odds, value = map(np.asarray, think(model, seen))
        action = np.argmax(odds + rng.gumbel(size=odds.shape), -1)
        after, reward, fell, timed_out, _ = worlds.step(action)
        reward = reward / 10 + DISCOUNT * value * timed_out  # It could have gone on.
        moves.append((seen, action, np.choose(action, odds.T), value, reward, fell | timed_out))
        seen = after
    later, gain, rows = np.asarray(think(model, seen)[1]), 0, []
    for seen, action, odds, value, reward, ended in reversed(moves):
        gain = reward + DISCOUNT * ~ended * (later + SMOOTHING * gain) - value
        rows.append((seen, action, odds, gain, gain + value))
        later = value
    seen, action, odds, gain, worth = map(np.concatenate, zip(*rows, strict=True))
    episodes = sum(move[-1].sum() for move in moves)
    return (seen, action, odds, (gain - gain.mean()) / gain.std(), worth), len(seen) / episodes


class Ppo(meshfit.Trainer):
    def make_model(self, rngs):
        return Agent(rngs)

    def loss(self, model, batch, ctx):
        seen, action, old_odds, gain, worth = batch
        odds, value = model(seen)
        ratio = jnp.exp(jnp.take_along_axis(odds, action[:, None], -1)[:, 0] - old_odds)
        clipped = jnp.minimum(ratio * gain, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * gain)
        return 0.5 * (value - worth) ** 2 - clipped

    def fit(self, callbacks=()):
        with self.training(callbacks) as run:
            while not run.finished:
                rng = np.random.default_rng([self.config.seed, run.step])
                rollout, length = collect(self.model, rng)
                order = [rng.permutation(ENVIRONMENTS * HORIZON) for _ in range(PASSES)]
                for rows in np.reshape(order, (-1, self.config.batch_size)):
                    run.train_on(tuple(column[rows] for column in rollout))
                run.log({"episode_length": length})


def get_config():
    config = meshfit.default_config()
    config.trainer = Ppo
    config.workdir = "runs/ppo"
    config.batch_size = 512
    config.log_every = config.checkpoint.every = PASSES * ENVIRONMENTS * HORIZON // 512
    config.steps = 15 * config.log_every
    config.optimizer.update(learning_rate=1e-2, clip_norm=1.0)
    return config
