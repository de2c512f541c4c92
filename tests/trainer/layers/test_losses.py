import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close

import meshfit
from meshfit.layers import cross_entropy

CLASSES = 5000


def plain(head, hidden, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(head(hidden), jnp.maximum(labels, 0))
    return losses * (labels >= 0)


def inputs(*shape):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(shape) < 0.2, -100, rng.integers(CLASSES, size=shape))
    return rng.normal(size=(*shape, 8)).astype("f"), labels


@pytest.mark.parametrize("shape", [(2, 3), (2, 101), (67,), (2, 2, 60)])
def test_values_and_gradients_are_those_of_the_plain_form(shape):
    hidden, labels = inputs(*shape)
    graph, params = nnx.split(nnx.Linear(8, CLASSES, rngs=nnx.Rngs(0)))
    pull = np.random.default_rng(1).random(shape, "f")

    @jax.jit(static_argnums=0)
    def both(f):
        losses, back = jax.vjp(lambda p, h: f(nnx.merge(graph, p), h, labels), params, hidden)
        return losses, back(pull)

    assert_close(both(cross_entropy), both(plain))


def test_a_head_inside_a_linen_module():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, f, hidden, labels):
            return f(nn.Dense(CLASSES), hidden, labels)

    got, expected = (
        Net().init_with_output(jax.random.key(0), f, *inputs(2, 101))
        for f in (cross_entropy, plain)
    )
    assert_close(got, expected)


def test_a_label_past_the_classes_is_nan_and_an_excluded_class_is_harmless():
    logits = jnp.array([[[0.0, -jnp.inf, 0.0]] * 3])
    losses = cross_entropy(lambda x: x, logits, np.array([[0, 3, -1]]))
    np.testing.assert_allclose(losses, [[np.log(2), np.nan, 0]], 1e-6)


def test_temporaries_at_8192_tokens_are_an_eighth_at_most():
    def temporaries(function):
        def loss(weights, hidden, labels):
            return function(lambda x: x @ weights, hidden, labels).sum()

        shapes = [((256, 32000), "float32"), ((1, 8192, 256), "float32"), ((1, 8192), "int32")]
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(cross_entropy) <= temporaries(plain) / 8


def test_mistakes_are_named():
    hidden, labels = inputs(2, 101)
    rngs = nnx.Rngs(0)
    head = nnx.Linear(8, CLASSES, rngs=rngs)
    for arguments, message in [
        ((head, hidden, labels[:, 1:]), "one label for each position"),
        ((head, hidden, labels * 1.0), "integer class"),
        ((lambda x: x.sum(-1), hidden, labels), "last axis only"),
        ((nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), head), hidden, labels), "dropout"),
    ]:
        with pytest.raises(meshfit.UsageError, match=message):
            cross_entropy(*arguments)


def test_an_fp8_head_gets_the_scales_of_the_plain_form():
    hidden, labels = inputs(2, 60)
    head = nn.Dense(CLASSES, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables = head.init(jax.random.key(0), hidden)
    got, expected = (
        jax.jit(jax.grad(lambda v, f=f: f(lambda h: head.apply(v, h), hidden, labels).mean()))(
            variables
        )
        for f in (cross_entropy, plain)
    )
    assert_close(got["_overwrite_with_gradient"], expected["_overwrite_with_gradient"])
