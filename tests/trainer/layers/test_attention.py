import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, configure, make, plain_loop

import meshfit
from meshfit.layers import Stack, attention, blockwise, fused, kernels
from meshfit.layers.blockwise import Pattern
from meshfit.model import site as sites
from meshfit.model.policy import AttentionCall
from meshfit.step import jaxprs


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
    interpreted = functools.partial(getattr(fused, kernel), interpret=True)
    got = with_gradients(
        lambda *x: fused.run(interpreted, *x, options.get("segments"), pattern), *inputs
    )
    assert_close(got, with_gradients(functools.partial(plain, **options), *inputs))


SCATTERED = np.random.default_rng(2).choice([-(2**31) + 1, -5, 0, 7, 2**31 - 1], (2, 131))


@pytest.mark.parametrize("longest_mask", [1000, 100], ids=["as a mask", "as depth"])
@pytest.mark.parametrize(
    "options",
    [
        {"segments": SCATTERED.astype(np.int32)},
        {"segments": np.arange(262, dtype=np.int32).reshape(2, 131) // 2, "causal": True},
        {"segments": documents(131), "causal": True, "window": 9},
    ],
    ids=["scattered", "many", "window"],
)
def test_what_cudnn_is_given_has_the_plain_forms_result(options, longest_mask, monkeypatch):
    """JAX's own reference stands in for the kernel."""
    reference = jax.nn.dot_product_attention

    def stand_in(q, k, v, mask, implementation, **given):
        assert q.shape[3] % 8 == 0 and (mask is None) == (longest_mask == 100)
        return reference(q, k, v, mask=mask, **given)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(fused, "LONGEST_MASK", longest_mask)
    inputs = arrays(131, heads=4, depth=12)
    pattern = Pattern(options.get("causal", False), options.get("window"), 12**-0.5)
    got = with_gradients(lambda *x: fused.cudnn(*x, options["segments"], pattern), *inputs)
    assert_close(got, with_gradients(functools.partial(plain, **options), *inputs))


def test_a_tpus_16_bit_kernel_keeps_its_precision_when_the_highest_is_asked_for():
    x = jax.ShapeDtypeStruct((1, 128, 1, 64), "bfloat16")

    def total(x):
        return fused.run(fused.splash, x, x, x, None, Pattern(True, None, 1.0)).sum()

    with jax.default_matmul_precision("highest"):
        trace = jax.make_jaxpr(jax.grad(total))(x)
    matmuls = [e for e in jaxprs.walk(trace) if e.primitive.name == "dot_general"]
    assert len(matmuls) > 4 and not any("HIGHEST" in str(e.params["precision"]) for e in matmuls)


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


H100, A100 = Card("NVIDIA H100 80GB HBM3", "9.0"), Card("NVIDIA A100-SXM4-80GB", "8.0")
PACKED = AttentionCall(2, 256, 256, 4, 128, jnp.dtype("bfloat16"), True, True, 64, 0.1)
LONG = {"queries": 2**15, "keys": 2**15}


@pytest.mark.parametrize(
    "card, changes, reason",
    [
        (A100, {}, ""),
        (H100, {"depth": 256}, ""),
        (H100, LONG, ""),
        (A100, {"depth": 256}, "at most 128"),
        (A100, LONG, "segments for 16,384 positions"),
        (H100, {"dtype": jnp.dtype("float32")}, "precision='bfloat16' would"),
        (H100, {"queries": 100, "keys": 100}, "fewer than 128"),
        (Card("Tesla T4", "7.5"), {}, "from Ampere on"),
        (Card("AMD Instinct MI300X", "gfx942"), {}, "an NVIDIA GPU"),
    ],
)
def test_what_no_kernel_takes_falls_back_and_says_why(card, changes, reason, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [card])
    chosen = kernels.choose(card, PACKED._replace(**changes))
    assert chosen.kernel is (blockwise.attend if reason else fused.cudnn) and reason in str(chosen)


@pytest.mark.parametrize(
    "length, depth, options",
    [
        (256, 64, {}),
        (256, 256, {"window": 100}),
        (255, 100, {"window": 100, "segments": documents(255, 1)}),
        (2**15, 128, {"segments": documents(2**15, 1)}),
    ],
)
def test_on_an_h100_all_the_work_is_left_to_cudnn(length, depth, options, monkeypatch):
    """`tests/compilers/test_cudnn.py` lowers the real kernels."""
    calls = set()

    def stand_in(q, k, v, implementation, **_):
        calls.add((implementation, q.shape[3] % 8, q.shape[3] <= 256))
        return q * (k * v).sum(2, keepdims=True)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(jax, "devices", lambda: [H100])
    q, kv = (jax.ShapeDtypeStruct((1, length, heads, depth), "bfloat16") for heads in (4, 2))
    gradient = jax.grad(lambda *x: attention(*x, causal=True, **options).sum(), (0, 1, 2))
    with sites.current(sites.Site(H100)):
        text = jax.jit(gradient).trace(q, kv, kv).lower(lowering_platforms=("cuda",)).as_text()
    assert calls == {("cudnn", 0, True)} and "dot_general" not in text
    assert f"{2**15}x{2**15}" not in text


def opaque(q, k, v, segments, pattern):
    """As a fused kernel is: with one derivative, and no other."""

    def on_host(function, like, *arrays):
        return jax.pure_callback(function, like, *arrays, vmap_method="sequential")

    def hidden(x):
        return on_host(np.asarray, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    @jax.custom_vjp
    def kernel(*qkv):
        return hidden(plain(*qkv, causal=True))

    def backward(qkv, pull):
        return tuple(map(hidden, jax.vjp(functools.partial(plain, causal=True), *qkv)[1](pull)))

    kernel.defvjp(lambda *qkv: (hidden(plain(*qkv, causal=True)), qkv), backward)
    return kernel(q, k, v)


@pytest.mark.parametrize("remat", [(), ("Block",)])
def test_a_gradient_penalty_through_stacked_fused_kernels_is_the_plain_one(remat, monkeypatch):
    monkeypatch.setattr(kernels, "choose", lambda *_: kernels.Choice(opaque, "opaque"))
    data = {"x": np.random.default_rng(0).normal(size=(4, 5 + len(remat), 2, 4)).astype("f")}

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x, attend):
            return x + attend(self.layer(x), x, x, causal=True)

    def model(rngs):
        return Stack(Block, 2, rngs=rngs)

    def penalty(model, batch, ctx=None, attend=attention):
        return (jax.grad(lambda x: jnp.sin(model(x, attend=attend)).sum())(batch["x"]) ** 2).mean()

    config = configure("jit", 1, steps=1, batch_size=4, remat=remat, optimizer__learning_rate=0.5)
    trainer = make(config, model, data, penalty)
    trainer.fit()
    by_hand = functools.partial(penalty, attend=plain)
    expected = plain_loop(model(nnx.Rngs(0)), data, by_hand, 4, 1, optax.sgd(0.5))
    assert_close(trainer.state.params, expected)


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
