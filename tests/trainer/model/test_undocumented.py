"""What `model/` assumes of Flax and JAX that they do not document, one named function at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from meshfit.model import constraints, lora
from meshfit.model.interception import is_closed_over
from meshfit.model.linen import fixed_keys
from meshfit.model.linen.bridge import root_scope, unbound_method
from meshfit.model.policy import given_name, is_bound, overridden
from meshfit.model.site import Site
from meshfit.model.spec import annotation_of, claim_plain_arrays
from meshfit.model.stacked import Stacked, as_block

X = np.ones((4, 2), np.float32)


def linear(**options):
    return nnx.Linear(2, 2, rngs=nnx.Rngs(0), **options)


def test_flax_refuses_any_assignment_to_a_module_that_a_jax_transform_has_captured():
    layer, seen = linear(), []
    jax.grad(lambda x: seen.append(is_closed_over(layer)) or x)(1.0)
    nnx.grad(lambda layer: seen.append(is_closed_over(layer)) or 0.0)(layer)
    assert (is_closed_over(layer), *seen) == (False, True, False)


def test_all_of_a_modules_state_is_in_its_dict():
    class Holder(Stacked):
        def __init__(self, block):
            vars(self).update(vars(block))
            self.block_class = type(block)

    layer = linear()
    holder = nnx.clone(Holder(layer))
    block = as_block(holder)
    assert type(block) is nnx.Linear and (block(X) == layer(X)).all()
    block.seen = nnx.Intermediate(X)
    assert sorted(nnx.state(holder)) == ["bias", "kernel", "seen"]


def test_flax_takes_a_traced_array_for_a_static_value_until_it_is_claimed():
    class Table(nnx.Module):
        def __init__(self):
            self.table = jnp.ones(3)

    def make():
        model = Table()
        assert not nnx.state(model)
        claim_plain_arrays(model)
        return nnx.state(model)["table"]

    assert list(nnx.state(Table())) == ["table"]
    assert jax.jit(make)().shape == (3,)


def test_a_frozen_linen_module_reads_what_is_written_into_its_dict():
    layer = nn.Dense(2)
    bound = layer.bind(layer.init(jax.random.key(0), X))
    with pytest.raises(errors.SetAttributeFrozenModuleError):
        bound.dtype = jnp.bfloat16
    with overridden(bound, {"dtype": jnp.bfloat16}):
        assert bound(X).dtype == jnp.bfloat16
    assert bound(X).dtype == jnp.float32


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("intermediates", "key", self.make_rng("dropout"))
        return self.perturb("x", x)


class Outer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(Inner)(name="lifted")(Inner(name="plain")(x))


def intercepted_calls(action=lambda method, args, context: method(*args)):
    calls = []

    def interceptor(method, args, kwargs, context):
        if context.method_name != "setup":
            calls.append((context.module.name, context.method_name, root_scope(context.module)))
        return action(method, args, context)

    with nn.intercept_methods(interceptor):
        Outer().apply({}, X, rngs={"dropout": jax.random.key(0)})
    return calls


def test_only_a_lifted_transform_makes_a_new_root_scope():
    # The lifted module is intercepted twice: outside the transform, and as its copy inside.
    (_, _, top), (_, _, plain), *_, (name, _, lifted) = intercepted_calls()
    assert name == "lifted" and plain is top and lifted is not top


def test_interceptors_do_not_see_sow_perturb_or_make_rng():
    seen = {method for _, method, _ in intercepted_calls()}
    assert "__call__" in seen and not seen & {"sow", "perturb", "make_rng"}


def test_an_intercepted_method_can_be_called_on_a_module_without_being_intercepted_again():
    calls = intercepted_calls(
        lambda _, args, context: unbound_method(context)(context.module, *args)
    )
    assert [call[:2] for call in calls] == [call[:2] for call in intercepted_calls()]


def test_with_sharding_constraint_is_a_plain_function_whose_code_can_be_replaced():
    constrain, mesh = jax.lax.with_sharding_constraint, jax.sharding.Mesh(jax.devices()[:2], "rows")
    assert not constrain.__closure__ and not constrain.__defaults__ and not constrain.__kwdefaults__
    with constraints.translated(Site(mesh=mesh, batch_axes=("rows",))):
        (equation,) = jax.make_jaxpr(lambda x: constrain(x, jax.P("data")))(X).eqns
    assert equation.params["sharding"].shard_shape(X.shape) == (2, 2)
    with pytest.raises(RuntimeError, match="mesh"):
        jax.make_jaxpr(lambda x: constrain(x, jax.P("data")))(X)


def test_an_axis_that_is_not_bound_is_a_name_error():
    seen = []
    jax.vmap(lambda x: seen.extend(map(is_bound, ["rows", "other", None])), axis_name="rows")(X)
    assert seen == [True, False, False]


def test_a_checkpoint_name_shows_in_the_trace():
    traced = jax.make_jaxpr(lambda x: -checkpoint_name(x, "kept"))(X)
    assert [given_name(e.primitive, e.params) for e in traced.eqns] == ["kept", ""]


def test_a_key_that_every_row_of_a_vmap_would_share_is_marked():
    def draw(x):
        return x * jax.random.uniform(fixed_keys.fixed_key(jax.random.key(0), 0, x))

    assert fixed_keys.REPEATED not in str(jax.make_jaxpr(draw)(X))
    assert fixed_keys.REPEATED in str(jax.make_jaxpr(jax.vmap(draw))(X))


def test_a_sharding_annotation_is_kept_as_out_sharding():
    with nnx.use_eager_sharding(False):
        layer = linear(kernel_init=nnx.with_partitioning(nnx.initializers.ones, (None, "tensor")))
    assert (annotation_of(layer.kernel), annotation_of(layer.bias)) == ((None, "tensor"), None)


@pytest.mark.parametrize("cls", [nnx.Linear, nnx.LinearGeneral, nn.Dense, nn.DenseGeneral])
def test_a_linear_layer_multiplies_through_its_dot_general(cls):
    if issubclass(cls, nn.Module):
        layer = cls(2).bind(cls(2).init(jax.random.key(0), X))
    else:
        layer = cls(2, 2, rngs=nnx.Rngs(0))
    with lora.adapted(layer, jnp.ones((2, 1)), jnp.ones((1, 2)), 0.5, None):
        adapted = layer(X)
    np.testing.assert_allclose(adapted, layer(X) + 1, 1e-6)
