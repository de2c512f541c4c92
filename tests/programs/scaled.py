"""Two linear layers times `model.scale`, and the same in NumPy. No array shows that scale."""

import zlib

import jax
import numpy as np
import pyarrow.parquet as pq
from flax import nnx

import meshfit

BATCH, COUNT = 4, 12


def rows(name="cats"):
    x = np.random.default_rng(zlib.crc32(name.encode())).normal(size=(COUNT, 4)).astype("f")
    return {"x": x, "y": np.cos(x[:, :2])}


class Net(nnx.Module):
    def __init__(self, rngs, scale=1.0):
        self.base, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.scale = scale

    def __call__(self, x):
        return self.scale * self.head(self.base(x))


class Scaled(meshfit.Trainer):
    def make_model(self, rngs):
        return Net(rngs, self.config.model.scale)

    def make_data(self):
        if table := self.config.data.table:
            x = np.array(pq.read_table(table)["output"].to_pylist(), "f").repeat(2, 1)
            return {"train": rows() | {"x": x}}
        return {"train": rows(self.config.data.name)}

    def loss(self, model, batch, ctx):
        return (model(batch["x"]) - batch["y"]) ** 2

    def outputs(self, model, batch, ctx):
        return model(batch["x"])


def get_config():
    config = meshfit.default_config()
    config.update(trainer=Scaled, model={"scale": 1.0}, data={"name": "cats", "table": None})
    config.update(steps=2, steps_per_call=1, batch_size=BATCH, shuffle=False, writers=())
    config.optimizer.update(name="sgd", learning_rate=0.05)
    config.strategy.devices = (0,)
    return config


def scaled(workdir, cls=Scaled, **changes):
    """`a__b=1` sets the key a.b."""
    config = get_config()
    for key, value in {"workdir": workdir, **changes}.items():
        config[key.replace("__", ".")] = value
    return cls(config)


def fitted(workdir, **changes):
    (trainer := scaled(workdir, **changes)).fit()
    return trainer


def words(command, workdir, *more):
    return [command, "--config", __file__, f"--config.workdir={workdir}", *more]


def predictions(file):
    return np.array(pq.read_table(file)["output"].to_pylist())


def first_params(seed=0):
    return jax.device_get(nnx.to_pure_dict(nnx.state(Net(nnx.Rngs(seed)))))


def through(layer, x, lora_scale=1.0):
    change = lora_scale * layer["lora_a"] @ layer["lora_b"] if "lora_a" in layer else 0
    return x @ (layer["kernel"] + change) + layer["bias"]


def forward(params, scale=1.0, name="cats", lora_scale=1.0):
    params = jax.device_get(params)
    hidden = through(params["base"], rows(name)["x"], lora_scale)
    return scale * through(params["head"], hidden, lora_scale)


def stepped(params, step, scale=1.0, name="cats", rate=0.05):
    """The parameters after the step that follows `step`, with the base frozen."""
    batch = {key: x[BATCH * step % COUNT :][:BATCH] for key, x in rows(name).items()}
    hidden, head = through(params["base"], batch["x"]), params["head"]
    slope = 2 * scale * (scale * through(head, hidden) - batch["y"]) / batch["y"].size
    kernel, bias = head["kernel"] - rate * hidden.T @ slope, head["bias"] - rate * slope.sum(0)
    return params | {"head": {"kernel": kernel, "bias": bias}}


def plain(steps, params=None):
    params = params or first_params()
    for step in range(steps):
        params = stepped(params, step)
    return params
