"""Each rule is tried on real arrays: one position is changed, and no other may move."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name

from meshfit.analysis import primitives
from meshfit.step import jaxprs
from meshfit.step.microbatches import RowAxis

SHAPE = (4, 3, 3)
UNARY = """abs acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma erf
erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p logistic neg round rsqrt sign sin sinh
sqrt square stop_gradient tan tanh log2 one_minus_square"""
BINARY = "add atan2 complex div eq ge gt igamma igammac le lt max min mul ne nextafter pow rem sub"
ONLY_IN_THE_NEWER_JAX = ("fma", "fmuladd", "log2", "one_minus_square", "polynomial")
BITWISE = "shift_left shift_right_arithmetic shift_right_logical"


def ints(x):
    return (7 * x).astype(int)


def keys(x):
    return jax.vmap(jax.vmap(random.key))(ints(x[..., 0]))


def each(function):
    return lambda x, y: jax.vmap(function)(x, ints(y[:, 0, :2]) % 3)


def pooled(start, combine):
    return lambda x, y: lax.reduce_window(x, start, combine, (1, 2, 1), (1, 1, 1), "SAME")


def definite(x):
    return x @ x.mT + jnp.eye(3)


def on_one_device(x, y):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "all")
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))


# For each primitive, functions of two arrays that use it.
USES = {
    **{name: [lambda x, y, name=name: getattr(lax, name)(x)] for name in UNARY.split()},
    **{name: [lambda x, y, name=name: getattr(lax, name)(x, y[:1])] for name in BINARY.split()},
    **{n: [lambda x, y, n=n: getattr(lax, n)(ints(x), ints(y))] for n in BITWISE.split()},
    **{
        n: [lambda x, y, n=n: getattr(lax, f"bitwise_{n}")(ints(x), ints(y))]
        for n in ("and", "or", "xor")
    },
    **{n: [lambda x, y, n=n: getattr(lax, n)(ints(x))] for n in ("clz", "population_count")},
    **{n: [lambda x, y, n=n: getattr(lax, n)(x, y, y[:1])] for n in ("fma", "fmuladd")},
    **{n: [lambda x, y, n=n: getattr(lax, n)(x + 1j * y)] for n in ("conj", "imag", "real")},
    **{
        name: [lambda x, y, name=name: getattr(lax, name)(x, 1)]
        for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort")
    },
    **{
        f"reduce_{name}": [lambda x, y, name=name: getattr(lax, f"reduce_{name}")(ints(x), (1,))]
        for name in ("sum", "max", "min", "prod", "and", "or", "xor")
    },
    **{n: [lambda x, y, n=n: getattr(lax, n)(x, 1, "int32")] for n in ("argmax", "argmin")},
    **{
        name: [lambda x, y, name=name: getattr(lax.linalg, name)(definite(x))]
        for name in ("cholesky", "eigh", "lu", "qr", "svd")
    },
    **{
        f"scatter{suffix}": [
            each(lambda x, i, method=method: getattr(x.at[i[0]], method)(x[0])),
            lambda x, y, method=method: getattr(x.at[:, jnp.array([0, 2])], method)(y[:, :2]),
            lambda x, y, method=method: getattr(x[0].at[ints(y[:, 0, 0]) % 3], method)(y[:, 1]),
        ]
        for suffix, method in {"": "set", "-add": "add", "-max": "max", "-min": "min"}.items()
    },
    "acosh": [lambda x, y: lax.acosh(1 + x)],
    "add_any": [lambda x, y: jax.grad(lambda x: (jnp.sin(x) * x).sum())(x)],
    "bitcast_convert_type": [
        lambda x, y: lax.bitcast_convert_type(x, jnp.int16),
        lambda x, y: lax.bitcast_convert_type(x[..., :2].astype("float16"), jnp.int32),
    ],
    "broadcast_in_dim": [lambda x, y: lax.broadcast_in_dim(x, (2, 4, 3, 5, 3), (1, 2, 4))],
    "clamp": [lambda x, y: lax.clamp(0.3, x, y)],
    "concatenate": [lambda x, y: jnp.concatenate([x, y], 1)],
    "conv_general_dilated": [lambda x, y: lax.conv(x, y, (1,), "SAME")],
    "convert_element_type": [lambda x, y: ints(x)],
    "copy": [lambda x, y: jnp.copy(x)],
    "dot_general": [
        lambda x, y: jnp.einsum("abc,adc->abd", x, y),
        lambda x, y: lax.dot_general(x, y, (((0,), (0,)), ((2,), (1,)))),
    ],
    "dynamic_slice": [lambda x, y: lax.dynamic_slice(x, (1, 1, 1), (4, 2, 3))],
    "dynamic_update_slice": [lambda x, y: lax.dynamic_update_slice(x, y[:, :2], (1, 1, 1))],
    "fft": [lambda x, y: jnp.fft.rfft(x)],
    "gather": [
        lambda x, y: x[ints(y[..., 0]) % 4],
        lambda x, y: x[:, jnp.array([2, 0])],
        lambda x, y: jnp.take_along_axis(x, ints(y) % 3, 1),
        each(lambda x, i: lax.dynamic_slice(x, (i[0], i[1]), (2, 3))),
    ],
    "integer_pow": [lambda x, y: x**3],
    "name": [lambda x, y: checkpoint_name(x, "kept")],
    "not": [lambda x, y: ~ints(x)],
    "pad": [lambda x, y: jnp.pad(x, ((0, 0), (1, 0), (0, 0)))],
    "polygamma": [lambda x, y: lax.polygamma(1.0, x)],
    "polynomial": [lambda x, y: lax.polynomial(x, [1.0, y, y[:1]])],
    "random_bits": [lambda x, y: jax.vmap(lambda key: random.bits(key, (2,)))(keys(x)[:, 0])],
    "random_fold_in": [lambda x, y: jax.vmap(random.fold_in)(keys(x)[:, 0], ints(y[:, 0, 0]))],
    "random_seed": [lambda x, y: keys(x)],
    "random_split": [lambda x, y: jax.vmap(random.split)(keys(x)[:, 0])],
    "random_unwrap": [lambda x, y: random.key_data(keys(x))],
    "random_wrap": [lambda x, y: random.wrap_key_data(ints(x[..., :2]).astype("uint32"))],
    "reduce_precision": [lambda x, y: lax.reduce_precision(x, 5, 2)],
    "reduce_window_max": [pooled(-np.inf, lax.max)],
    "reduce_window_min": [pooled(np.inf, lax.min)],
    "reduce_window_sum": [pooled(0.0, lax.add)],
    "rev": [lambda x, y: x[:, ::-1]],
    "select_and_scatter_add": [
        lambda x, y: jax.vjp(lambda x: pooled(-np.inf, lax.max)(x, y), x)[1](y)
    ],
    "select_n": [lambda x, y: lax.select(x > y, x, y)],
    "sharding_constraint": [on_one_device],
    "slice": [lambda x, y: lax.slice(x, (0, 1, 0), SHAPE, (1, 1, 2))],
    "split": [lambda x, y: jnp.split(x, [1], 1)],
    "squeeze": [lambda x, y: x[:, :1].squeeze(1)],
    "stack": [lambda x, y: jnp.stack([x, y], 1)],
    "tile": [lambda x, y: jnp.tile(x, (1, 2, 1))],
    "top_k": [lambda x, y: lax.top_k(x, 2)],
    "transpose": [lambda x, y: x.transpose(1, 2, 0)],
    "triangular_solve": [lambda x, y: lax.linalg.triangular_solve(definite(x), y)],
    "unstack": [lambda x, y: jnp.unstack(x, axis=1)],
    "zeta": [lambda x, y: lax.zeta(2.0, x)],
}


def test_every_rule_is_tried():
    assert USES.keys() == primitives.RULES.keys()


def random_like(aval, seed):
    rng = np.random.default_rng(seed)
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return random.split(random.key(seed), aval.shape)
    if jnp.issubdtype(aval.dtype, jnp.inexact):
        return rng.uniform(0.1, 0.9, aval.shape).astype(aval.dtype)
    return rng.integers(3, size=aval.shape).astype(aval.dtype)


def at(array, axis, index):
    return array if axis is None else array[(slice(None),) * axis + (index,)]


def with_first_changed(array, other, axis):
    if axis is None:
        return array
    return jnp.concatenate([at(other, axis, slice(1)), at(array, axis, slice(1, None))], axis)


def plain(array):
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(random.key_data(array) if is_key else array)


def check(equation, dimension):
    sizes = [v.aval.shape[a] for v, a in zip(equation.invars, dimension.operands) if a is not None]  # noqa: B905
    given, others = (
        [random_like(v.aval, i + seed) for i, v in enumerate(equation.invars)] for seed in (0, 9)
    )
    rest = primitives.resized(equation, dimension, sizes[0], sizes[0] - 1)
    first = primitives.resized(equation, dimension, sizes[0], 1)

    def on(part, params):
        return jaxprs.bind(
            equation,
            [at(x, a, part) for x, a in zip(given, dimension.operands, strict=True)],
            params,
        )

    @jax.jit
    def run():
        changed = list(map(with_first_changed, given, others, dimension.operands))
        both = (jaxprs.bind(equation, x, equation.params) for x in (given, changed))
        return *both, on(slice(1), first), on(slice(1, None), rest)

    for axis, *found in zip(dimension.results, *run(), strict=True):
        before, after, head, tail = map(plain, found)
        if dimension.is_summed:
            start = given[0] if equation.primitive.name == "scatter-add" else 0
            np.testing.assert_allclose(head + tail - start, before, 1e-5)
        else:
            for others_rows in (at(after, axis, slice(1, None)), tail):
                np.testing.assert_allclose(
                    others_rows, at(before, axis, slice(1, None)), 1e-5, 1e-6
                )


@pytest.mark.parametrize("name", USES)
def test_a_rule_keeps_the_positions_of_its_dimensions_apart(name):
    if name in ONLY_IN_THE_NEWER_JAX and not hasattr(lax, name):
        pytest.skip(f"jax {jax.__version__} has no {name}")
    tried = 0
    for use in USES[name]:
        trace = jax.make_jaxpr(use)(*np.zeros((2, *SHAPE), "f"))
        equation = [x for x in jaxprs.walk(trace) if x.primitive.name == name][-1]
        dimensions = list(primitives.RULES[name](equation))
        for dimension in dimensions[:1] if name in primitives.ELEMENTWISE else dimensions:
            check(equation, dimension)
            tried += 1
    assert tried


@pytest.mark.parametrize(
    ("use", "start", "end"),
    [
        (lambda x: x.reshape(12, 3), (0, 1), (0, 3)),
        (lambda x: x.reshape(2, 2, 9), (0, 1), None),
        (lambda x: x.reshape(3, 4, 3), (0, 1), None),
        (lambda x: x.reshape(4, 9), (1, 1), (1, 3)),
        (lambda x: jnp.concatenate([x, x]), (0, 1), (0, 1)),
        (lambda x: x[:2], (0, 1), None),
        (lambda x: x[::-1], (0, 1), None),
    ],
)
def test_rows_are_followed_through_merged_axes(use, start, end):
    (equation,) = jax.make_jaxpr(use)(np.zeros(SHAPE, "f")).eqns
    rows = SHAPE[start[0]]
    passage = primitives.follow(equation, 0, RowAxis(*start), rows)
    assert (passage and passage.results[0]) == end
    if passage:  # Each element is given its row's number.
        numbers = np.indices(SHAPE)[start[0]]
        found = np.moveaxis(np.asarray(use(numbers)), end[0], -1)
        assert (found == np.arange(found.shape[-1]) // end[1] % rows).all()
