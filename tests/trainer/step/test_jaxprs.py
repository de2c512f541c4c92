"""What JAX does not document of its traces. These fail if a new version changes it."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np

from meshfit.step import jaxprs

X = np.arange(6, dtype="f").reshape(2, 3)


def test_a_scan_takes_its_constants_then_its_carry_then_what_it_steps_through():
    def function(a, b, c, x):
        return jax.lax.scan(lambda s, x: ((s[0] * a, s[1] + x), x), (b, c), x)

    trace = jax.make_jaxpr(function)(X[0], X[0], X[0], X)
    assert jaxprs.scanned(trace.eqns[0]) == (slice(1, 3), 3)
    assert trace.eqns[0].invars == trace.jaxpr.invars


def test_the_users_line_is_found_behind_a_function_that_jax_has_traced_before():
    jax.make_jaxpr(jnp.std)(X)
    trace, line = jax.make_jaxpr(lambda x: jnp.std(x))(X), inspect.currentframe().f_lineno
    calls = [trace.eqns[0], next(jaxprs.walk(jaxprs.bodies(trace.eqns[0])[0]))]
    assert jaxprs.users_line(calls) == f"{__file__}:{line}"


def test_a_custom_derivative_can_be_traced_from_its_equation():
    @jax.custom_vjp
    def tripled_backward(x, n):
        return x

    tripled_backward.defvjp(lambda x, n: (x, None), lambda _, g: (3 * g, None))
    trace, results, operands = jaxprs.pullback(jax.make_jaxpr(tripled_backward)(X, 1).eqns[0])
    assert (results, operands) == ([0], [0])
    np.testing.assert_array_equal(jax.core.eval_jaxpr(trace.jaxpr, trace.consts, X, 1, X)[0], 3 * X)


def test_an_input_is_followed_through_calls_loops_and_branches():
    def function(a, b):
        a, b = jax.checkpoint(lambda a, b: (a, b + 1))(a, b)
        a = jax.lax.scan(lambda _, row: (None, row), None, a)[1]
        return jax.lax.cond(b.sum() > 0, lambda: (a, a), lambda: (a, b))

    assert jaxprs.copied_inputs(jax.make_jaxpr(function)(X, X)) == [0, None]
