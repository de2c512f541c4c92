import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import (
    MLP,
    assert_close,
    configure,
    fit,
    make,
    mlp,
    plain_loop,
    regression,
    squared_error,
    trained,
)

import meshfit
from meshfit.planning.compiling import lower_step


def mean_error(model, batch):
    return squared_error(model, batch, None).mean()


def follows_a_plain_loop(trainer, model):
    assert_close(
        trainer.state.params, plain_loop(model(nnx.Rngs(0)), regression(), mean_error, 16, 6)
    )


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(16, 16, rngs=rngs)
        self.second = self.first
        self.head = nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        return self.head(self.second(jnp.tanh(self.first(x))))


def test_tied_weights_stay_tied(strategy):
    trainer = trained(strategy, model=Tied)
    model = trainer.model
    assert model.first is model.second
    follows_a_plain_loop(trainer, Tied)


class Running(nnx.Variable):
    pass


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_custom_variables_are_kept_and_sown_values_are_not(strategy):
    class Watching(MLP):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.calls = Running(0)
            self.mean = Running(jnp.zeros(16))
            self.scale = jnp.ones(8)

        def __call__(self, x):
            self.calls[...] += 1
            self.mean[...] = x.mean(0)
            self.sow(nnx.Intermediate, "inputs", x)
            assert len(self.inputs.get_value()) == 1
            return super().__call__(x) * self.scale

    trainer = trained(strategy, model=Watching, steps=3)
    trainer.evaluate("train")
    expected = {"calls": 3, "mean": regression()["x"][32:48].mean(0), "scale": np.ones(8)}
    assert_close(trainer.state.variables, expected)


def test_a_batch_norm_axis_left_from_a_pmap_loop_is_harmless(strategy):
    def model(rngs):
        return nnx.BatchNorm(16, momentum=0.0, axis_name="batch", rngs=rngs)

    trainer = fit(configure(strategy), model, regression(), lambda m, b, ctx: m(b["x"]))
    assert_close(trainer.state.variables["var"], regression()["x"][:32].var(0))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(16, 16, rngs=rngs)

    def __call__(self, x, mode="tanh"):
        return getattr(jnp, mode)(self.linear(x))


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(Block)(rngs.split(3))
        self.head = nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x):
        layer = nnx.remat(lambda x, block: block(x, mode="sin"))
        return self.head(nnx.scan(layer, out_axes=nnx.Carry)(x, self.blocks))


def test_a_model_that_uses_flax_transforms(strategy):
    follows_a_plain_loop(trained(strategy, model=Stack, microbatches=2, remat=Block), Stack)


def test_bfloat16_copes_with_a_scan_whose_carry_is_float32():
    narrow, wide = (trained(model=Stack, precision=p).state.params for p in ("bfloat16", "float32"))
    assert_close(narrow, wide, 0.02)
    assert (narrow["head"]["kernel"] != wide["head"]["kernel"]).any()


def test_remat_recomputes_and_changes_nothing():
    class Noisy(Block):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(super().__call__(x)))

    def model(rngs):
        return nnx.Sequential(Noisy(rngs), Noisy(rngs), nnx.Linear(16, 8, rngs=rngs))

    plain, remat = trained(model=model), trained(model=model, remat="Noisy")
    keeping = trained(model=model, remat="Noisy", remat_policy="matmuls")
    for trainer in (remat, keeping):
        assert_close(trainer.state.model_arrays(), plain.state.model_arrays())
    texts = [
        lower_step(t._engine.program, t._engine.example(), 1).as_text()
        for t in (plain, remat, keeping)
    ]
    matmuls, roots = ([text.count(name) for text in texts] for name in ("dot_general", "rsqrt"))
    assert matmuls[1] > matmuls[0] == matmuls[2] and roots[2] > roots[0]


def test_a_remat_policy_without_remat_gets_a_warning():
    with pytest.warns(UserWarning, match="remat_policy has no effect"):
        trained(remat_policy="matmuls")


def test_make_model_may_read_the_data():
    class Sized(meshfit.Trainer):
        def make_data(self):
            return {"train": {"x": np.asarray(jnp.ones((32, 5)))}}

        def make_model(self, rngs):
            return nnx.Linear(self.data["train"]["x"].shape[1], 1, rngs=rngs)

    assert Sized(configure()).model.kernel.shape == (5, 1)


def test_the_model_is_plain_and_in_eval_mode():
    model = trained("fsdp", model=lambda rngs: MLP(rngs, dropout=0.5), precision="bfloat16").model
    x = regression()["x"][:3]
    assert type(model) is MLP and model(x).dtype == jnp.float32
    np.testing.assert_array_equal(model(x), model(x))
    assert_close(jax.jit(lambda x: model(x))(x), model(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": "kernel"}, r"'kernel' matches no parameter. Did you mean '\*/kernel'"),
        ({"freeze": "*"}, "leaves no parameter"),
        ({"remat": "Lineer"}, "Did you mean 'Linear'"),
    ],
)
def test_names_that_match_nothing_are_refused(changes, message):
    with pytest.raises(meshfit.UsageError, match=message):
        mlp(**changes).fit()


def test_a_model_of_the_wrong_kind_is_refused():
    from flax import linen as nn

    with pytest.raises(meshfit.UsageError, match="from_linen"):
        make(configure(), lambda rngs: nn.Dense(3), regression(), squared_error).fit()


def test_a_type_error_of_the_users_own_is_traced_once():
    calls = []

    def loss(model, batch, ctx):
        calls.append(1)
        return len(3)

    with pytest.raises(TypeError, match="has no len"):
        make(configure(precision="bfloat16"), MLP, regression(), loss).fit()
    assert calls == [1]
