"""Whatever is done to runs, in any order, what comes out is what NumPy trains, or is refused.

To search for longer: MESHFIT_TEST_LIVES=100 pytest tests/trainer/test_life_of_a_run.py
"""

import contextlib
import copy
import dataclasses
import os
import shutil

import pytest
import safetensors.numpy
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from scaled import Scaled, first_params, forward, predictions, scaled, stepped, words
from support import assert_close, contents, saved_steps

import meshfit

LIVES = int(os.environ.get("MESHFIT_TEST_LIVES", 3))
FIRST = {"model__scale": 1.0, "data__name": "cats", "optimizer__learning_rate": 0.05, "seed": 0}
CHANGES = [
    {"model__scale": 0.5},
    {"data__name": "dogs"},
    {"optimizer__learning_rate": 0.02},
    {"seed": 1},
    {"log_every": 1},
    FIRST,
]
FIXED = {"freeze": ("base",), "checkpoint": {"every": 1, "keep": 2}}
NUMBER = st.integers(0, 7)


@dataclasses.dataclass
class Expected:
    """What a run directory should hold."""

    keys: dict  # For its next start.
    steps: dict  # The parameters after each step that was saved, and the keys that trained it.
    kept: set = dataclasses.field(default_factory=set)
    is_cut: bool = False  # Whether a damaged step follows the last of `steps`.

    @property
    def last(self):
        return max(self.steps, default=0)

    def changed(self):
        return {k for k in FIRST if self.steps and self.keys[k] != self.steps[self.last][1][k]}

    def train(self, until):
        keys = self.keys
        params = self.steps[self.last][0] if self.steps else first_params(keys["seed"])
        for step in range(self.last, until):
            params = stepped(params, step, *(keys[key] for key in list(FIRST)[:3]))
            self.steps[step + 1] = params, keys


class Crash(meshfit.Callback):
    every = 1

    def on_step(self, run):
        raise InterruptedError


class Life(RuleBasedStateMachine):
    def __init__(self, root, cli):
        super().__init__()
        self.root, self.cli, self.runs, self.owners = root, cli, {}, {}
        (root / "out").mkdir()
        self.users = {}

    def add(self, expected):
        self.runs[workdir := self.root / str(len(self.runs))] = expected
        return workdir

    def pick(self, number):
        return list(self.runs.items())[-1 - number % len(self.runs)]

    def write_own(self, file):
        file.write_bytes(self.users.setdefault(file, os.fsencode(file)))

    @initialize()
    def begin(self):
        self.add(Expected(FIRST, {})).mkdir()
        self.write_own(self.root / "0/notes.txt")
        self.start(*self.pick(0), 2)

    def start(self, workdir, run, more, crash=False):
        trainer, changed = (
            scaled(workdir, steps=run.last + more, **run.keys, **FIXED),
            run.changed(),
        )
        if "seed" in changed or (changed and not more):
            before = {n: x for n, x in contents(workdir).items() if not n.startswith("checkpoints")}
            with pytest.raises(meshfit.UsageError, match="seed=|nothing left to train"):
                trainer.fit()
            assert before.items() <= contents(workdir).items()
        else:
            crash = crash and more > 0
            with pytest.raises(InterruptedError) if crash else contextlib.nullcontext():
                trainer.fit([Crash()] * crash)
            run.kept |= {run.last} if changed & {"model__scale", "data__name"} else set()
            run.train(run.last + (1 if crash else more))
            assert_close(trainer.state.params, run.steps[run.last][0])
        run.is_cut = False

    @rule(
        number=NUMBER,
        more=st.integers(0, 2),
        crash=st.booleans(),
        change=st.sampled_from([{}, {}, *CHANGES]),
    )
    def resume(self, number, more, crash, change):
        workdir, run = self.pick(number)
        run.keys = run.keys | change
        self.start(workdir, run, more, crash)
        if "seed" in run.changed():
            run.keys = run.keys | {"seed": run.steps[run.last][1]["seed"]}

    @rule(number=NUMBER, is_renamed=st.booleans())
    def kill_in_the_last_save(self, number, is_renamed):
        """Before its folder had its name, or as a power cut does: after, but with files cut off."""
        workdir, run = self.pick(number)
        if run.is_cut or len(saved_steps(workdir)) < 2:
            return
        step = workdir / f"checkpoints/{run.last}"
        for file in step.rglob("d/*"):
            os.truncate(file, file.stat().st_size // 2)
        if not is_renamed:
            step.rename(
                step.with_name(f"{step.name}.orbax-checkpoint-tmp-{len(os.listdir(step.parent))}")
            )
        before = max(saved for saved in saved_steps(workdir) if saved < run.last)
        run.steps = {saved: x for saved, x in run.steps.items() if saved <= before}
        run.kept, run.is_cut = {x for x in run.kept if x < before}, is_renamed

    @rule(number=NUMBER, step=NUMBER, change=st.sampled_from([{}, *CHANGES]))
    def fork(self, number, step, change):
        workdir, run = self.pick(number)
        step, before = self.step_of(workdir, run, step), contents(workdir)
        source = {"resume_from": str(workdir / f"checkpoints/{step}")}
        fork = Expected(run.steps[step][1] | change | source, {step: run.steps[step]})
        fork.train(step + 1)
        trainer = scaled(self.add(fork), steps=step + 1, **fork.keys, **FIXED)
        trainer.fit()
        assert_close(trainer.state.params, fork.steps[step + 1][0])
        assert contents(workdir) == before

    @rule(number=NUMBER)
    def copy(self, number):
        workdir, run = self.pick(number)
        shutil.copytree(workdir, self.add(copy.deepcopy(run)))

    def step_of(self, workdir, run, number):
        sound = [step for step in saved_steps(workdir) if step <= run.last]
        return sound[-1 - number % len(sound)]

    def outputs(self, run, step):
        params, keys = run.steps[step]
        return forward(params, keys["model__scale"], keys["data__name"])

    @rule(number=NUMBER, step=st.none() | NUMBER)
    def load(self, number, step):
        workdir, run = self.pick(number)
        chosen = run.last if step is None else self.step_of(workdir, run, step)
        trainer = Scaled.load(workdir, "latest" if step is None else chosen)
        assert trainer.step == chosen
        assert_close(trainer.predict("train"), self.outputs(run, chosen))

    @rule(
        number=NUMBER, name=st.sampled_from(["a.parquet", "a.safetensors"]), is_edited=st.booleans()
    )
    def predict_or_export(self, number, name, is_edited):
        """With a config file that knows none of the changes, and only a few names to write to."""
        (workdir, run), out = self.pick(number), self.root / "out" / name
        command = ["predict", "--split=train"] if out.suffix == ".parquet" else ["export"]
        command = words(command[0], workdir, *command[1:], "--out", out)
        if self.owners.setdefault(out, workdir) != workdir:
            before = out.read_bytes()
            assert "--overwrite" in self.cli(*command, status=2) and out.read_bytes() == before
            self.users.pop(out, None)
            command.append("--overwrite")
        self.cli(*command)
        self.owners[out], (params, keys) = workdir, run.steps[run.last]
        if out.suffix == ".parquet":
            assert_close(predictions(out), forward(params, keys["model__scale"]))
        else:
            flat = {f"{a}/{b}": x for a, layer in params.items() for b, x in layer.items()}
            assert_close(safetensors.numpy.load_file(out), flat)
        if is_edited:
            self.owners[out], self.users[out] = None, out.read_bytes() + b" "
            self.write_own(out)

    @invariant()
    def nothing_is_lost(self):
        assert {file: file.read_bytes() for file in self.users} == self.users
        for workdir, run in self.runs.items():
            assert {run.last, *run.kept} <= set(saved_steps(workdir))


@pytest.mark.filterwarnings("ignore:Checkpoint \\d+ is damaged")
def test_what_comes_out_is_what_was_trained(tmp_path_factory, cli, small_frozen):
    options = settings(
        max_examples=LIVES,
        stateful_step_count=12,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Shrinking would take hours.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Life(tmp_path_factory.mktemp("life"), cli), settings=options)
