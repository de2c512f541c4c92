"""Ways to train a workload. Each returns `train(steps)`, which goes on from where it stopped and
returns when the devices are done. All use Adam, shuffle, and split the batch over all devices."""

import collections
import functools
import os

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import RATE, fitting, losses


def shardings(*axes):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec(*axes, "data"))


def batches(data, shape):
    rng, size = np.random.default_rng(0), int(np.prod(shape))
    while True:
        order = rng.permutation(len(data["x"]))
        for rows in order[: len(order) // size * size].reshape(-1, *shape):
            yield {name: column.take(rows, 0) for name, column in data.items()}


def by_hand(workload, data, unroll=1):
    """Flat, donated state; the cheapest feed; no waiting but to bound the steps in flight.

    With `unroll`, it also scans over that many steps in each call.
    """
    everywhere, split = shardings(*[None] * (unroll > 1))
    optimizer, parts = optax.adam(RATE), {}

    @functools.partial(jax.jit, out_shardings=everywhere)
    def create():
        parts["graph"], params, rest = nnx.split(workload.model(nnx.Rngs(0)), nnx.Param, ...)
        flat, parts["tree"] = jax.tree.flatten((params, rest, optimizer.init(params)))
        return flat

    def one_step(flat, batch):
        params, rest, opt_state = parts["tree"].unflatten(flat)

        def loss(params):
            model = nnx.merge(parts["graph"], params, rest, copy=True)
            return losses(model, batch).mean(), nnx.split(model, nnx.Param, ...)[2]

        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, opt_state)), value

    function = one_step if unroll == 1 else functools.partial(jax.lax.scan, one_step)
    step = jax.jit(function, donate_argnums=0, out_shardings=everywhere)
    state = create()
    source = batches(data, (unroll, workload.batch_size)[unroll == 1 :])

    def train(steps):
        nonlocal state
        in_flight = collections.deque()
        assert steps % unroll == 0
        for _ in range(steps // unroll):
            batch = {
                name: jax.make_array_from_callback(x.shape, split, x.__getitem__)
                for name, x in next(source).items()
            }
            state, value = step(state, batch)
            in_flight.append(value)
            if len(in_flight) == 8:
                in_flight.popleft().block_until_ready()
        jax.block_until_ready(value)

    return train


def tutorial(workload, data):
    """As the Flax NNX tutorial writes it, with the batch sharded."""
    everywhere, split = shardings()
    model = workload.model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(RATE), wrt=nnx.Param)
    nnx.update((model, optimizer), jax.device_put(nnx.state((model, optimizer)), everywhere))
    source = batches(data, (workload.batch_size,))

    @nnx.jit
    def step(model, optimizer, batch):
        value, grads = nnx.value_and_grad(lambda model: losses(model, batch).mean())(model)
        optimizer.update(model, grads)
        return value

    def train(steps):
        for i in range(steps):
            value = step(model, optimizer, jax.device_put(next(source), split))
            if i % 8 == 7:
                value.block_until_ready()
        value.block_until_ready()

    return train


def make_trainer(workload, data, **changes):
    import meshfit

    class Benchmarked(meshfit.Trainer):
        def make_model(self, rngs):
            return workload.model(rngs)

        def make_data(self):
            return {"train": data}

        def loss(self, model, batch, ctx):
            return losses(model, batch)

    config = meshfit.default_config()
    config.update(steps=0, batch_size=workload.batch_size, optimizer={"learning_rate": RATE})
    config.update(changes)
    return Benchmarked(config)


def with_meshfit(workload, data, strategy, **changes):
    """With the default settings."""
    return fitting(make_trainer(workload, data, strategy={"name": strategy}, **changes))


def torch(workload, data):
    """Eager, with fused Adam. It takes all cores, or one GPU."""
    import in_pytorch

    model = (
        in_pytorch.mlp(workload.width)
        if workload.width
        else in_pytorch.Transformer(**workload.sizes)
    )
    return in_pytorch.loop(model, batches(data, (workload.batch_size,)), RATE)


def keras(workload, data):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    hidden = [keras.layers.Dense(workload.width, "relu") for _ in range(2)]
    inputs = [keras.Input((784,), dtype="uint8"), keras.layers.Rescaling(1 / 255)]
    model = keras.Sequential([*inputs, *hidden, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(RATE), loss)
    source = ((batch["x"], batch["y"]) for batch in batches(data, (workload.batch_size,)))
    return lambda steps: model.fit(source, steps_per_epoch=steps, shuffle=False, verbose=0)


def kauldron(workload, data):
    """Its own loader and step in the custom loop that its docs give, which skips its logging."""
    from flax import linen as nn
    from kauldron import kd

    class MLP(nn.Module):
        x: kd.kontext.Key = "batch.x"

        @nn.compact
        def __call__(self, x):
            x = nn.relu(nn.Dense(workload.width)(x / 255))
            x = nn.relu(nn.Dense(workload.width)(x))
            return {"logits": nn.Dense(10)(x)}

    columns = {"x": data["x"], "y": data["y"][:, None]}
    trainer = kd.train.Trainer(
        workdir=os.devnull,
        train_ds=kd.data.InMemoryPipeline(
            loader=lambda: columns, batch_size=workload.batch_size, shuffle=True, seed=0
        ),
        model=MLP(),
        train_losses={
            "loss": kd.losses.SoftmaxCrossEntropyWithIntLabels(
                logits="preds.logits", labels="batch.y"
            )
        },
        optimizer=optax.adam(RATE),
    )
    state = trainer.init_state()
    source = iter(trainer.train_ds)

    def train(steps):
        nonlocal state
        for i in range(steps):
            batch = kd.sharding.device_put(next(source), trainer.sharding.batch)
            state, _ = trainer.trainstep.step(state, batch)
            if i % 8 == 7:
                jax.block_until_ready(state.step)
        jax.block_until_ready(state)

    return train
