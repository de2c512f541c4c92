"""Every layer that the installed Flax has, NNX and Linen, against a plain loop."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from support import assert_close, configure, make

import meshfit

pytestmark = pytest.mark.libraries
STEPS = 3
X = np.random.default_rng(0).normal(size=(8 * STEPS, 3, 4)).astype("f")
ABSTRACT = {"nnx.Module", "nnx.RNNCellBase", "linen.Module", "linen.RNNCellBase"}


def alone(layer, x):
    return layer(x)


def in_turn(layers, x):
    for layer in layers.values() if isinstance(layers, nnx.Dict) else layers:
        x = layer(x)
    return x


def embed(layer, x):
    return layer.attend(layer((x[..., 0] > 0).astype(int)))


def one_step(cell, x):
    carry = cell.initialize_carry(jax.random.key(0), x.shape)
    return cell(cell(carry, x)[0], x)[1]


def linear(rngs):
    return nnx.Linear(4, 4, rngs=rngs)


def rnn(rngs, cell=nnx.GRUCell):
    return nnx.RNN(cell(4, 4, rngs=rngs))


# Each makes the layer, and may say how it is called. Dropout's draws have tests of their own.
NNX = {
    "Dict": (lambda r: nnx.Dict(a=linear(r), b=linear(r)), in_turn),
    "List": (lambda r: nnx.List([linear(r), linear(r)]), in_turn),
    "Sequential": lambda r: nnx.Sequential(linear(r), jnp.tanh, linear(r)),
    "PReLU": lambda r: nnx.PReLU(),
    "MultiHeadAttention": lambda r: nnx.MultiHeadAttention(2, 4, decode=False, rngs=r),
    "RNN": rnn,
    "Bidirectional": lambda r: nnx.Bidirectional(rnn(r), rnn(r)),
    **{
        name: lambda r, name=name: rnn(r, getattr(nnx, name))
        for name in ("LSTMCell", "GRUCell", "OptimizedLSTMCell", "SimpleCell")
    },
    "Conv": lambda r: nnx.Conv(4, 4, (2,), rngs=r),
    "ConvTranspose": lambda r: nnx.ConvTranspose(4, 4, (2,), 2, rngs=r),
    "Embed": (lambda r: nnx.Embed(2, 4, rngs=r), embed),
    "Linear": linear,
    "LinearGeneral": lambda r: nnx.LinearGeneral((3, 4), (2, 2), axis=(1, 2), rngs=r),
    "Einsum": lambda r: nnx.Einsum("btd,de->bte", (4, 4), (4,), rngs=r),
    "LoRA": lambda r: nnx.LoRA(4, 2, 4, base_module=linear(r), rngs=r),
    "LoRALinear": lambda r: nnx.LoRALinear(4, 4, lora_rank=2, rngs=r),
    **{
        name: lambda r, name=name: getattr(nnx, name)(4, rngs=r)
        for name in ("BatchNorm", "LayerNorm", "RMSNorm", "InstanceNorm")
    },
    "GroupNorm": lambda r: nnx.GroupNorm(4, 2, rngs=r),
    "SpectralNorm": lambda r: nnx.SpectralNorm(linear(r), rngs=r),
    "WeightNorm": lambda r: nnx.WeightNorm(linear(r), rngs=r),
    "Dropout": lambda r: nnx.Sequential(linear(r), nnx.Dropout(0.0, rngs=r)),
}
LINEN = {
    **{
        name: lambda name=name: getattr(nn, name)()
        for name in ("PReLU", "LayerNorm", "RMSNorm", "InstanceNorm")
    },
    **{
        name: lambda name=name: getattr(nn, name)(2)
        for name in ("MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention")
    },
    **{
        name: lambda name=name: getattr(nn, name)(4, (2,))
        for name in ("Conv", "ConvLocal", "ConvTranspose")
    },
    **{
        name: (lambda name=name: getattr(nn, name)(4), one_step)
        for name in ("GRUCell", "LSTMCell", "MGUCell", "OptimizedLSTMCell", "SimpleCell")
    },
    **{
        name: lambda name=name: nn.Dense(4, dot_general_cls=getattr(nn, name))
        for name in ("Fp8DirectDotGeneralOp", "Fp8DotGeneral", "Fp8DotGeneralOp")
    },
    "NANOOFp8DotGeneralOp": lambda: nn.Dense(4, dot_general_cls=nn.NANOOFp8DotGeneralOp),
    "Fp8Einsum": (nn.Fp8Einsum, lambda layer, x: layer("btd,de->bte", x, jnp.ones((4, 2)))),
    "ConvLSTMCell": (lambda: nn.ConvLSTMCell(4, (2,)), one_step),
    "Sequential": lambda: nn.Sequential([nn.Dense(4), jnp.tanh, nn.Dense(4)]),
    "Dense": lambda: nn.Dense(4),
    "DenseGeneral": lambda: nn.DenseGeneral((2, 2), axis=(1, 2)),
    "Einsum": lambda: nn.Einsum((4, 4), "btd,de->bte"),
    "Embed": (lambda: nn.Embed(2, 4), embed),
    "BatchNorm": (nn.BatchNorm, lambda layer, x: layer(x, not layer.parent.train_now)),
    "GroupNorm": lambda: nn.GroupNorm(2),
    "SpectralNorm": (
        lambda: nn.SpectralNorm(nn.Dense(4)),
        lambda layer, x: layer(x, update_stats=layer.parent.train_now),
    ),
    "WeightNorm": lambda: nn.WeightNorm(nn.Dense(4)),
    "RNN": lambda: nn.RNN(nn.GRUCell(4)),
    "Bidirectional": lambda: nn.Bidirectional(nn.RNN(nn.GRUCell(4)), nn.RNN(nn.GRUCell(4))),
    "Dropout": lambda: nn.Dropout(0.0, deterministic=False),
}
LAYERS = {
    f"{family}.{name}": entry if isinstance(entry, tuple) else (entry, alone)
    for family, table in {"nnx": NNX, "linen": LINEN}.items()
    for name, entry in table.items()
}
GROUPS = [
    [name for name in LAYERS if name.startswith(family) and "Fp8" not in name][i::2]
    for family in ("nnx", "linen")
    for i in range(2)
] + [[name for name in LAYERS if "Fp8" in name]]


def suits(arrangement):
    return True


def test_no_layer_is_left_out():
    found = {
        f"{family}.{name}"
        for family, module in {"nnx": nnx, "linen": nn}.items()
        for name, thing in vars(module).items()
        if inspect.isclass(thing) and issubclass(thing, module.Module)
    }
    assert found - ABSTRACT <= set(LAYERS)


def error(y):
    return ((y.astype("float32") - 0.5) ** 2).reshape(len(y), -1).mean(-1)


class AllNnx(nnx.Module):
    def __init__(self, names, rngs):
        self.names = tuple(names)
        self.layers = nnx.List(LAYERS[name][0](rngs) for name in names)

    def __call__(self, x):
        pairs = zip(self.names, self.layers, strict=True)
        return sum(error(LAYERS[name][1](layer, x)) for name, layer in pairs)


class AllLinen(nn.Module):
    names: tuple

    @nn.compact
    def __call__(self, x, train):
        vars(self)["train_now"] = train
        return sum(error(LAYERS[name][1](LAYERS[name][0](), x)) for name in self.names)


def batches(microbatches):
    return ([x[i::microbatches] for i in range(microbatches)] for x in X.reshape(STEPS, 8, 3, 4))


def once_a_step(path, first, latest):
    """Only BatchNorm's variables pass from one microbatch to the next, and not SpectralNorm's."""
    return latest if re.search(r"'(mean|var)'", jax.tree_util.keystr(path)) else first


def plain_nnx(names, microbatches):
    graph, params, rest = nnx.split(jax.jit(lambda: AllNnx(names, nnx.Rngs(0)))(), nnx.Param, ...)

    @jax.jit(static_argnums=3)
    def loss(params, rest, x, train):
        model = nnx.merge(graph, params, rest, copy=True)
        model.train() if train else model.eval()
        return model(x).mean(), nnx.split(model, nnx.Param, ...)[2]

    gradient = jax.jit(jax.grad(loss, has_aux=True), static_argnums=3)
    for parts in batches(microbatches):
        before, first = params, rest
        for x in parts:
            rest = jax.tree.map_with_path(once_a_step, first, rest)
            grads, rest = gradient(before, rest, x, True)
            params = jax.tree.map(lambda p, g: p - 0.05 * g / microbatches, params, grads)
    return nnx.to_pure_dict(params), loss(params, rest, X, False)[0]


def plain_linen(names, microbatches, state):
    """It starts from the trainer's own first state, as the two derive their keys differently."""
    module, fp8 = AllLinen(tuple(names)), "_overwrite_with_gradient"
    given = {
        jax.tree_util.keystr(p): x for tree in state for p, x in jax.tree.leaves_with_path(tree)
    }
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), X[:1], False))
    variables = jax.tree.map_with_path(lambda p, _: given[jax.tree_util.keystr(p[1:])], shapes)
    rest = {"batch_stats": variables.pop("batch_stats", {})}
    train = TrainState.create(
        apply_fn=None,
        params=variables if fp8 in variables else variables["params"],
        tx=optax.sgd(0.05),
    )

    @jax.jit(static_argnums=3)
    def loss(params, rest, x, training):
        own = params if fp8 in params else {"params": params}
        losses, rest = module.apply(own | rest, x, training, mutable="batch_stats")
        return losses.mean() / (microbatches if training else 1), rest

    def combine(path, *grads):
        return jnp.stack(grads).max(0) if fp8 in jax.tree_util.keystr(path) else sum(grads)

    gradient = jax.jit(jax.grad(loss, has_aux=True), static_argnums=3)
    for parts in batches(microbatches):
        each, first = [], rest
        for x in parts:
            rest = jax.tree.map_with_path(once_a_step, first, rest)
            grads, rest = gradient(train.params, rest, x, True)
            each.append(grads)
        train = train.apply_gradients(grads=jax.tree.map_with_path(combine, *each))
    return train.params.get("params", train.params), loss(train.params, rest, X, False)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_trains_resumes_and_evaluates_as_in_a_plain_loop(group, arrangement, tmp_path):
    is_nnx, count = group[0].startswith("nnx"), arrangement["microbatches"]

    def model(rngs):
        if is_nnx:
            return AllNnx(group, rngs)
        return meshfit.from_linen(AllLinen(tuple(group)), X[:1], rngs=rngs)

    remat = ("AllNnx" if is_nnx else "AllLinen") if arrangement["remat"] else ()
    options = {"microbatches": count, "precision": arrangement["precision"], "remat": remat}
    options |= {"batch_size": 8, "steps_per_call": 1, "optimizer__learning_rate": 0.05}
    start = None
    for steps in (STEPS - 1, STEPS):
        config = configure(arrangement["strategy"], 2, steps=steps, workdir=tmp_path, **options)
        trainer = make(config, model, X, lambda model, batch, ctx: model(batch))
        start = start or jax.tree.map(np.array, (trainer.state.params, trainer.state.variables))
        trainer.fit()
    params, loss = plain_nnx(group, count) if is_nnx else plain_linen(group, count, start)
    tolerance = 1e-5 if arrangement["precision"] == "float32" else 0.02
    assert_close(trainer.state.params, params, tolerance)
    assert trainer.evaluate("train")["loss"] == pytest.approx(float(loss), tolerance)
