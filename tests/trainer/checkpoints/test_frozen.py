"""Frozen weights are stored once, and are as safe as the steps that need them."""

import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from scaled import Net, Scaled, first_params, fitted, plain, scaled
from support import assert_close, configure, contents, fit, saved_steps, stored_state

import meshfit

OPTIONS = {"freeze": ("base",), "checkpoint__every": 1}


def copies(workdir):
    return sorted(workdir.glob("checkpoints/frozen-*"))


def damage(copy):
    for file in copy.rglob("d/*"):
        os.truncate(file, file.stat().st_size // 2)


@pytest.fixture
def run(tmp_path, small_frozen):
    fitted(tmp_path / "run", **OPTIONS)
    return tmp_path / "run"


def test_three_saves_of_adapters_take_the_room_of_one_model_whose_every_bit_is_checked(tmp_path):
    config = configure(devices=1, workdir=tmp_path, steps=3, batch_size=8, steps_per_call=1)
    config.update(lora={"rank": 1}, checkpoint={"every": 1}, optimizer={"learning_rate": 1e-3})
    parts = lambda r: nnx.Linear(512, 512, rngs=r), np.ones((8, 512)), lambda m, x, _: m(x) ** 2
    params = fit(config, *parts).state.params
    (copy,) = copies(tmp_path)
    assert saved_steps(tmp_path) == [1, 2, 3]
    assert sum(map(len, contents(tmp_path).values())) < 1.2 * 512 * 512 * 4

    file = max(copy.rglob("d/*"), key=lambda x: x.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.warns(UserWarning, match="checksum of params/kernel is wrong"):
        assert_close(fit(config, *parts).state.params, params, 0)


def test_a_copy_and_a_fork_stand_alone_and_pruning_keeps_what_is_needed(run, tmp_path):
    assert stored_state(run)["params"].keys() == {"head"}
    copy = shutil.copytree(run, tmp_path / "copy")
    fitted(fork := tmp_path / "fork", resume_from=str(run), steps=3, **OPTIONS)
    shutil.rmtree(run)
    assert_close(Scaled.load(fork).state.params, plain(3))
    assert_close(scaled(None, init_from=str(copy)).state.params, plain(2))

    # Once the base trains, its first weights go with the last step that had them.
    (first,) = copies(copy)
    fitted(copy, steps=3, checkpoint__every=1)
    assert copies(copy) == [first]
    assert_close(Scaled.load(copy, 2).state.params, plain(2))
    fitted(copy, steps=5, checkpoint__every=1)
    assert saved_steps(copy) == [3, 4, 5] and copies(copy) == []


@pytest.mark.parametrize("harm", [damage, shutil.rmtree])
def test_a_lost_copy_is_made_again_from_the_starting_weights(run, harm):
    (copy,) = copies(run)
    harm(copy)
    # What a kill leaves of an earlier attempt to mend it.
    (leftover := copy.with_name(f"{copy.name}-2.orbax-checkpoint-tmp-0")).mkdir()
    before = contents(run)
    with pytest.warns(UserWarning, match="Using the starting weights, which match"):
        assert_close(Scaled.load(run).state.params, plain(2))
    assert contents(run) == before
    with pytest.warns(UserWarning, match="damaged|missing"):
        fitted(run, **OPTIONS)  # With nothing left to train, too.
    assert len(copies(run)) == 1 and not leftover.exists()
    assert_close(scaled(None, init_from=str(run)).state.params, plain(2))


def test_a_copy_that_is_damaged_during_a_run_is_written_again_by_it(run):
    class Damage(meshfit.Callback):
        def on_start(self, _):
            damage(*copies(run))

    with pytest.warns(UserWarning, match="was damaged.*stored anew"):
        scaled(run, steps=3, **OPTIONS).fit([Damage()])
    assert_close(scaled(None, init_from=str(run / "checkpoints/1")).state.params, plain(1))


def test_with_other_starting_weights_it_is_an_error_and_nothing_moves(tmp_path, small_frozen):
    run, file = tmp_path / "run", tmp_path / "start.safetensors"

    def publish(seed):
        arrays = {
            f"{a}/{b}": x for a, layer in first_params(seed).items() for b, x in layer.items()
        }
        safetensors.numpy.save_file(arrays, file)

    publish(0)
    fitted(run, init_from=str(file), steps=1, **OPTIONS)
    damage(*copies(run))
    before = contents(run)
    for change, cause in [
        (lambda: publish(1), "no longer the same"),
        (file.unlink, "do not exist"),
    ]:
        change()
        with pytest.raises(meshfit.RunError, match=f"cannot be made again.*{cause}.*Nothing was"):
            fitted(run, init_from=str(file), **OPTIONS)
    assert contents(run) == before
    publish(0)
    with pytest.warns(UserWarning, match="damaged"):
        assert_close(fitted(run, init_from=str(file), **OPTIONS).state.params, plain(2))


class Unseeded(Scaled):
    def make_model(self, rngs):
        model = Net(rngs)
        model.base.bias[...] = np.random.default_rng().random(4, "f")
        return model


def test_weights_that_cannot_be_made_again_are_kept_twice(tmp_path, small_frozen):
    params = fitted(tmp_path, cls=Unseeded, **OPTIONS).state.params
    first, second = copies(tmp_path)
    damage(first)
    assert_close(scaled(None, init_from=str(tmp_path)).state.params, params, 0)
    with pytest.warns(UserWarning, match="was damaged"):
        assert_close(fitted(tmp_path, cls=Unseeded, **OPTIONS).state.params, params, 0)
    assert second in copies(tmp_path) and len(copies(tmp_path)) == 2


def test_a_frozen_weight_that_the_users_code_writes_is_saved_as_it_is(tmp_path, small_frozen):
    class Shrinking(Scaled):
        def after_update(self, model, ctx):
            model.base.kernel[...] *= 0.5

    fitted(tmp_path, cls=Shrinking, **OPTIONS)
    for step in (1, 2):
        kernel = Scaled.load(tmp_path, step).state.params["base"]["kernel"]
        assert_close(kernel, first_params()["base"]["kernel"] / 2**step, 0)
