"""`log_norms`, against NumPy on the steps of a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import configure, logged, make, mlp, product, regression, zero_weight

import meshfit
from meshfit import layers, trees
from meshfit.step.array_norms import is_norm

DATA = regression(32)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.mix = nnx.Linear(16, 16, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.mix(x))


class Group(nnx.Module):
    def __init__(self, rngs):
        self.inner = layers.Stack(Block, 3, rngs=rngs)

    def __call__(self, x):
        return self.inner(x)


class Deep(nnx.Module):
    def __init__(self, rngs):
        self.groups = layers.Stack(Group, 2, rngs=rngs)
        self.head = nnx.Linear(16, 8, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.head(self.groups(x))


def norms(line):
    return {name: value for name, value in line.items() if is_norm(name)}


def measured(weights, grads, updates):
    kinds = {"weight": weights, "grad": grads, "update": updates}
    return {
        f"{kind}_norm/{path}": np.linalg.norm(np.float64(x))
        for kind, tree in kinds.items()
        for path, x in trees.named(tree).items()
    }


@pytest.fixture(scope="module")
def expected():
    """The line after two steps of Adam, with each layer's kernel as an array of its own."""
    model, optimizer = Deep(nnx.Rngs(0)), optax.adam(0.1)
    kernels = model.groups.inner.mix.kernel[...]
    params = {f"groups/{i}/inner/{j}/mix/kernel": kernels[i, j] for i, j in np.ndindex(2, 3)}
    params["head/kernel"] = model.head.kernel[...]

    @jax.jit
    def step(params, state, x, y):
        def loss(params, x=x):
            *blocks, head = (params[name] for name in sorted(params))
            for kernel in blocks:
                x = x + jnp.tanh(x @ kernel)
            return ((x @ head - y) ** 2).mean()

        updates, state = optimizer.update(grads := jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state, grads, updates

    state, each = optimizer.init(params), []
    for rows in np.arange(32).reshape(2, 16):
        params, state, *rest = step(params, state, DATA["x"][rows], DATA["y"][rows])
        each.append(measured(params, *rest))
    means = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
    return each[1] | {name: x for name, x in means.items() if not name.startswith("weight")}


@pytest.mark.parametrize(
    "changes",
    [
        {"strategy": "pmap", "microbatches": 2},
        {"strategy": "fsdp", "strategy__stages": 2, "microbatches": 2},
        {"strategy": "zero1", "offload": "optimizer", "remat": Block, "steps_per_call": 1},
    ],
    ids=["pmap", "pipeline", "offload"],
)
def test_each_layer_of_nested_stacks_has_its_own(changes, expected, capsys):
    adam = {"optimizer__name": "adam", "optimizer__options": {}}
    trainer = mlp(devices=4, model=Deep, data=DATA, steps=2, log_norms=True, **adam, **changes)
    trainer.fit()
    assert norms(trainer.history[0]) == pytest.approx(expected, 1e-3)
    assert "grad_norm_max" in (said := capsys.readouterr().out) and "_norm/" not in said


def test_only_adapters_are_measured_and_without_the_loss_scale():
    changes = {"lora__rank": 2, "precision": "float16", "steps": 1, "log_norms": True}
    trainer = mlp(devices=1, data=DATA, **changes)
    before = jax.device_get(trainer.state.params)
    trainer.fit()
    old, new = (trees.named(jax.device_get(x)) for x in (before, trainer.state.params))
    moved = {name: new[name] - old[name] for name in new if "lora" in name}
    slopes = {name: x / 0.1 for name, x in moved.items()}  # The first step of SGD.
    wanted = measured({name: new[name] for name in moved}, slopes, moved)
    assert len(moved) == 4 and norms(trainer.history[0]) == pytest.approx(wanted, 1e-4)


def test_a_phase_is_measured_over_the_steps_that_it_took(form):
    def loss(model, batch, ctx):
        return (model.a[...].sum() + 2 * model.b[...].sum()) * batch

    phases = {"one": meshfit.Phase(loss, "a"), "two": meshfit.Phase(loss, "b", every=2)}
    members = {
        "make_model": lambda _, rngs: nnx.Dict({n: nnx.Param(jnp.zeros(4)) for n in "ab"}),
        "make_data": lambda _: {"train": np.float32([1, 2, np.nan, 4])},
        "make_phases": lambda _: phases,
    }
    changes = {"optimizer__learning_rate": 0.5, "skip_nonfinite": 1, "log_norms": True}
    config = configure(devices=1, batch_size=1, steps=4, **changes)
    with pytest.warns(UserWarning, match="Step 3"):
        (trainer := type("Phased", (meshfit.Trainer,), members)(config)).fit()
    assert norms(trainer.history[0]) == pytest.approx(
        {
            "weight_norm/a": 1 + 2 + 4,
            "one_grad_norm/a": (2 + 4 + 8) / 3,
            "one_update_norm/a": (1 + 2 + 4) / 3,
            "weight_norm/b": 4 + 8,
            "two_grad_norm/b": (8 + 16) / 2,
            "two_update_norm/b": (4 + 8) / 2,
        }
    )


def test_a_resume_between_two_lines_keeps_the_sums_or_starts_them(tmp_path):
    class Crash(meshfit.Callback):
        def on_step(self, run):
            if run.step < 4:
                raise InterruptedError

    for is_on in (False, True, True, True):
        config = configure(devices=1, batch_size=1, steps=4, workdir=tmp_path, log_norms=is_on)
        trainer = make(config, zero_weight, {"x": np.float32([1, 2, 4, 9])}, product)
        try:
            trainer.fit([Crash()])
        except InterruptedError:
            assert trainer.step < 4
    (line,) = logged(tmp_path)
    assert (line["grad_norm"], line["grad_norm/w"]) == (4, 5)
