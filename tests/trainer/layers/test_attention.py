import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import meshfit
from meshfit.layers import attention, blockwise, kernels
from meshfit.layers.blockwise import Pattern


def plain(q, k, v, causal=False, segments=None, window=None, scale=None):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    behind = np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    seen = (behind >= 0) | (not causal and window is None)
    seen = seen & (behind < (window or np.inf))
    if segments is not None:
        seen = seen & (segments[:, None, :, None] == segments[:, None, None])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)), v)


def arrays(length, heads=2, groups=2, depth=8, keys=None, rows=2):
    rng = np.random.default_rng(0)
    q, pull = rng.normal(size=(2, rows, length, heads, depth)).astype("f")
    k, v = rng.normal(size=(2, rows, keys or length, groups, depth)).astype("f")
    return q, k, v, pull


def documents(length, rows=2):
    return np.sort(np.random.default_rng(1).integers(-1, 3, (rows, length)), 1).astype(np.int32)


def with_gradients(function, q, k, v, pull):
    def both(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(jnp.asarray(pull, out.dtype))

    return jax.jit(both)(q, k, v)


CASES = {
    "one position": ({"length": 1}, {"causal": True}),
    "everything seen": ({"length": 131}, {"scale": 0.2}),
    "causal, in loops": ({"length": 1201, "heads": 1, "groups": 1, "rows": 1}, {"causal": True}),
    "grouped": ({"length": 200, "heads": 6}, {"causal": True}),
    "segments": ({"length": 259, "heads": 4}, {"segments": documents(259)}),
    "window of one": ({"length": 131}, {"window": 1}),
    "window past the start": ({"length": 20}, {"window": 50}),
    "all at once": ({"length": 389, "heads": 4}, {"window": 70, "segments": documents(389)}),
    "more keys": ({"length": 5, "keys": 140}, {}),
    "fewer keys, causal": ({"length": 300, "keys": 7}, {"causal": True, "scale": 0.1}),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_the_plain_form(name):
    sizes, options = CASES[name]
    inputs = arrays(**sizes)
    expected = with_gradients(functools.partial(plain, **options), *inputs)
    assert_close(with_gradients(functools.partial(attention, **options), *inputs), expected)


FUSED = {
    "causal, padded": (150, {"causal": True}),
    "everything seen, padded": (150, {}),
    "segments": (256, {"causal": True, "segments": documents(256, 1)}),
    "window": (150, {"causal": True, "window": 40, "segments": documents(150, 1)}),
}


@pytest.mark.parametrize(
    "kernel, name",
    [("splash", name) for name in FUSED]
    + [
        ("triton", name)
        for name in FUSED
        if name != "window" and importlib.util.find_spec(kernels.TRITON_KERNEL)
    ],
)
def test_the_fused_kernels_agree_when_interpreted(kernel, name):
    length, options = FUSED[name]
    inputs = arrays(length, heads=2, groups=1, depth=64, rows=1)
    pattern = Pattern(options.get("causal", False), options.get("window"), 0.125)
    fused = functools.partial(
        getattr(kernels, kernel), segments=options.get("segments"), pattern=pattern, interpret=True
    )
    expected = with_gradients(functools.partial(plain, **options), *inputs)
    assert_close(with_gradients(fused, *inputs), expected)


@pytest.mark.parametrize(
    "shape, dtype, is_fused",
    [((1, 200, 2, 128), "bfloat16", True), ((1, 200, 2, 24), "bfloat16", False)],
)
def test_the_kernel_follows_the_platform_that_is_compiled_for(shape, dtype, is_fused):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("one",))
    x = jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))
    gradient = jax.grad(lambda x: attention(x, x, x, causal=True).astype("float32").sum())
    traced = jax.jit(gradient).trace(x)
    assert ("tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()) == is_fused
    assert "custom_call" not in traced.lower().as_text()


class Card:
    platform = "gpu"

    def __init__(self, kind, capability):
        self.device_kind, self.compute_capability = kind, capability


@pytest.mark.parametrize(
    "card, dtype, segments, window, wants_cudnn",
    [
        (Card("NVIDIA H100 80GB HBM3", "9.0"), "bfloat16", None, 64, True),
        (Card("NVIDIA H100 80GB HBM3", "9.0"), "bfloat16", documents(256), 64, False),
        (Card("NVIDIA H100 80GB HBM3", "9.0"), "float64", None, None, False),
        (Card("Tesla T4", "7.5"), "bfloat16", None, None, False),
        (Card("AMD Instinct MI300X", "gfx942"), "bfloat16", None, None, False),
    ],
)
def test_what_no_kernel_takes_falls_back(card, dtype, segments, window, wants_cudnn, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [card])
    x = jax.ShapeDtypeStruct((2, 256, 4, 64), dtype)
    chosen = kernels.choose(card, x, x, segments, Pattern(True, window, 1.0))
    assert chosen is (kernels.cudnn if wants_cudnn else blockwise.attend)


def test_bfloat16_no_batch_axis_and_a_learned_scale():
    q, k, v, _ = arrays(140)
    rounded = attention(*(jnp.asarray(x[0], "bfloat16") for x in (q, k, v)), causal=True)
    assert rounded.dtype == jnp.bfloat16
    assert_close(rounded.astype("float32"), plain(q, k, v, causal=True)[0], 0.03)
    got, expected = (
        jax.grad(lambda scale, f=f: f(q, k, v, scale=scale).mean())(0.3) for f in (attention, plain)
    )
    assert_close(got, expected)


def test_a_gradient_can_be_differentiated_again():
    q, k, v, pull = arrays(131)

    def penalty(f):
        first = jax.grad(lambda q, k: (f(q, k, v, causal=True) * pull).sum())
        return jax.jit(jax.grad(lambda k: (first(q, k) ** 2).sum()))(k)

    assert_close(penalty(attention), penalty(plain), 1e-4)


def test_temporaries_at_8192_tokens_are_an_eighth_at_most():
    def temporaries(function):
        x = jax.ShapeDtypeStruct((1, 8192, 4, 64), "float32")
        gradient = jax.grad(lambda *a: function(*a).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    whole = temporaries(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    assert temporaries(functools.partial(attention, causal=True)) <= whole / 8


@pytest.mark.parametrize(
    "q, k, options, message",
    [
        ((4, 8), (4, 8), {}, r"axes \(batch, length, heads, depth\)"),
        ((2, 0, 2, 8), (2, 0, 2, 8), {}, "none empty"),
        ((2, 4, 2, 8), (2, 4, 2, 4), {}, "depth of q"),
        ((2, 4, 3, 8), (2, 4, 2, 8), {}, "3 query heads must be a multiple of the 2"),
        ((2, 4, 2, 8), (2, 4, 2, 8), {"window": 0}, "window=0"),
        ((2, 4, 2, 8), (2, 6, 2, 8), {"window": 2}, "same length"),
        ((2, 4, 2, 8), (2, 4, 2, 8), {"segments": np.zeros((2, 5), int)}, r"shape \(2, 4\)"),
        ((2, 4, 2, 8), (2, 4, 2, 8), {"segments": np.zeros((2, 4))}, "one integer"),
    ],
)
def test_shapes_that_make_no_sense_are_refused(q, k, options, message):
    with pytest.raises(meshfit.UsageError, match=message):
        attention(np.ones(q), np.ones(k), np.ones(k), **options)
