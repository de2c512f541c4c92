"""Each platform's form of the step, run on the CPU."""

import jax
import numpy as np
import pytest
from flax import nnx
from support import MLP, assert_close, assert_same, logged, mlp, plain_mlp, regression, trained

import meshfit
from meshfit.strategies.xla_options import unless_set_by_user


class Steps(meshfit.Callback):
    def __init__(self, every):
        self.every, self.seen = every, []

    def on_step(self, run):
        self.seen.append((run.step, int(run.trainer.state.step)))


@pytest.mark.parametrize("name", ["pmap", "fsdp"])
def test_hooks_cut_a_call_anywhere_and_a_resume_is_bitwise(form, name, tmp_path):
    hook, options = Steps(3), {"steps_per_call": 8, "log_every": 5}
    whole = mlp(name, steps=13, **options)
    whole.fit([hook])
    assert hook.seen == [(n, n) for n in (3, 6, 9, 12)]
    assert_close(whole.state.params, plain_mlp(13))
    for steps in (7, 13):
        broken = trained(name, steps=steps, workdir=tmp_path, **options)
    assert_same(broken.state, whole.state)
    assert [line["step"] for line in logged(tmp_path)] == [5, 7, 10, 13]


def test_a_bad_step_changes_nothing_at_all(form):
    class Net(MLP):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.norm = nnx.BatchNorm(16, rngs=rngs)
            self.key = nnx.Variable(jax.random.key(0))

        def __call__(self, x):
            return super().__call__(self.norm(x))

    def after_update(model, ctx):
        model.key[...] = jax.random.fold_in(model.key[...], 1)

    data = regression()
    data["x"][40, 0] = np.inf
    options = {"model": Net, "data": data, "ema_decay": 0.5, "steps_per_call": 4}
    good, bad = (mlp(steps=n, methods={"after_update": after_update}, **options) for n in (2, 6))
    good.fit()
    with pytest.raises(meshfit.RunError, match="Step 3"):
        bad.fit()
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), bad.state, good.state))


@pytest.mark.parametrize("form", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    "every, said", [(None, "; 25 steps per call"), (10, "; 10 st"), (1, "rows\n")]
)
def test_a_gpu_takes_calls_that_no_hook_cuts_short(form, every, said, capsys):
    mlp(steps=1).fit([Steps(every)])
    assert said in capsys.readouterr().out


def test_the_users_own_flags_win(tmp_path, monkeypatch):
    ours = {"xla_first": 1, "xla_first_too": 2}
    (tmp_path / "flags").write_text("--xla_other=1\n--xla_first=0\n")
    for flags in ("--xla_other --xla_first=0", str(tmp_path / "flags")):
        monkeypatch.setenv("XLA_FLAGS", flags)
        assert unless_set_by_user(ours) == {"xla_first_too": 2}
