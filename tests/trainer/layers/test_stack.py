import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, configure, lowered, make, plain_loop, regression

from meshfit import UsageError, trees
from meshfit.layers import Stack

X = jnp.asarray(regression(4)["x"])


class Block(nnx.Module):
    def __init__(self, rngs, rate=0.0):
        init = nnx.with_partitioning(nnx.initializers.normal(0.2), (None, "tensor"))
        with nnx.use_eager_sharding(False):
            self.up = nnx.Linear(16, 32, kernel_init=init, rngs=rngs)
        self.down = nnx.Linear(32, 16, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x, shift=None, *, scale=1.0):
        x = x if shift is None else x + shift
        return x + scale * self.dropout(self.down(jnp.tanh(self.up(x))))


def by_hand(stack, x, shift=0.0, scale=1.0):
    for i in range(len(stack.up.kernel[...])):
        x = x + shift
        hidden = jnp.tanh(x @ stack.up.kernel[i] + stack.up.bias[i])
        x = x + scale * (hidden @ stack.down.kernel[i] + stack.down.bias[i])
    return x


def three(rngs):
    with nnx.use_eager_sharding(False):
        return Stack(Block, 3, rngs=rngs)


def test_it_is_its_blocks_in_order_under_their_own_paths():
    stack = three(nnx.Rngs(0))
    shapes = jax.tree.map(jnp.shape, nnx.to_pure_dict(nnx.state(stack, nnx.Param)))
    assert shapes["up"] == {"kernel": (3, 16, 32), "bias": (3, 32)}
    assert not np.allclose(stack.up.kernel[0], stack.up.kernel[1])
    assert_close(stack(X, X[::-1], scale=0.5), by_hand(stack, X, X[::-1], 0.5))
    assert_close(jax.jit(lambda x: stack(x, None))(X), by_hand(stack, X))


def test_each_layer_and_call_drops_its_own_units_and_none_in_eval_mode():
    stack = Stack(lambda rngs: nnx.Dropout(0.5, rngs=rngs), 3, rngs=nnx.Rngs(0))
    ones = jnp.ones((8, 1000))
    first, second = stack(ones), stack(ones)
    assert (first > 0).mean() == pytest.approx(1 / 8, abs=0.02)
    assert (first * second > 0).mean() == pytest.approx(1 / 64, abs=0.01)
    stack.eval()
    assert_close(stack(ones), ones)


def test_each_layer_keeps_its_own_statistics():
    stack = Stack(lambda rngs: nnx.BatchNorm(16, momentum=0.0, rngs=rngs), 2, rngs=nnx.Rngs(0))
    stack(X)
    assert_close(stack.mean[...], np.stack([X.mean(0), np.zeros(16)]))


def loss(model, batch, ctx):
    return (model(batch["x"])[:, :8] - batch["y"]) ** 2


def test_it_trains_with_remat_annotations_and_rules():
    rules = (("down/kernel", ("tensor", None)),)
    config = configure("fsdp", 4, strategy__tensor=2, strategy__rules=rules, remat=(Block,))
    config.update(steps=2, batch_size=8, optimizer={"learning_rate": 0.1})
    config.optimizer.options = {"momentum": 0.9}
    trainer = make(config, three, regression(), loss)
    trainer.fit()

    def plain(model, batch):
        return ((by_hand(model, batch["x"])[:, :8] - batch["y"]) ** 2).mean()

    assert_close(trainer.state.params, plain_loop(three(nnx.Rngs(0)), regression(), plain, 8, 2))
    specs = {name: x.sharding.spec for name, x in trees.named(trainer.state.params).items()}
    assert (specs["up/kernel"][2], specs["down/kernel"][1]) == ("tensor", "tensor")


def test_the_program_is_as_long_at_any_depth_and_takes_bfloat16():
    def text(count):
        config = configure(devices=1, precision="bfloat16", remat="Block")
        return lowered(make(config, lambda r: Stack(Block, count, rngs=r), regression(), loss))

    shallow, deep = text(2).as_text(), text(50).as_text()
    matmuls = [line for line in deep.splitlines() if "dot_general" in line]
    assert len(matmuls) == shallow.count("dot_general")
    assert all("xbf16>" in line for line in matmuls)


@pytest.mark.parametrize(
    "act, message",
    [
        (lambda r: Stack(Block, 0, rngs=r), "count=0"),
        (lambda r: Stack(nnx.Linear(2, 2, rngs=r), 2, rngs=r), "Give a function"),
        (lambda r: Stack(lambda _: nnx.Linear(2, 2, rngs=r), 2, rngs=r), "not its own argument"),
        (lambda r: Stack(lambda _: jnp.tanh, 2, rngs=r), "Return an nnx.Module"),
        (lambda r: Stack(lambda r: nnx.Linear(16, 2, rngs=r), 2, rngs=r)(X), r"into \(4, 2\)"),
        (lambda r: three(r)(X, X[0]), "by keyword"),
        (lambda r: Stack(lambda _: nnx.Dropout(0.5), 2, rngs=r)(X, rngs=r), "does not hold"),
    ],
)
def test_misuse_is_named(act, message):
    with pytest.raises(UsageError, match=message):
        act(nnx.Rngs(0))
