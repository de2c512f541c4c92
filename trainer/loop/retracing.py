"""Takes a run's steps again, from a checkpoint up to the one to debug. It writes nothing."""

import contextlib
import math
from typing import NamedTuple

from meshfit.checkpoints import steps
from meshfit.checkpoints.lines import read_lines
from meshfit.checkpoints.record import DATA_KEY
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.configs import roles
from meshfit.console import notice
from meshfit.data.shards import Shards
from meshfit.engine import kept_batch, loading, vocabularies
from meshfit.engine.engine import Engine
from meshfit.engine.replaying import data_state
from meshfit.engine.stepper import BadStepError, Stepper
from meshfit.errors import UsageError, some_of
from meshfit.loop import starting
from meshfit.loop.hooks.data_place import DataPlace
from meshfit.step.phases import prefixed
from meshfit.trees import Json
from meshfit.units import plural

_ROUNDING = 1e-3
_LENGTHS = ("steps", "epochs")  # They matter only to a schedule, and then the log shows it.


class Past(NamedTuple):
    """What a workdir says of the way to a step."""

    checkpoint: int | None  # The nearest before it.
    config: Json | None  # As saved, the one that the step was trained with.
    log: list[Json]  # The training lines.
    was_fed: bool  # Whether a loop of the user's own took it.


def past_of(workdir: Workdir | None, step: int) -> Past:
    if workdir is None or not hosts.from_lead(workdir.starts.exists):
        return Past(None, None, [], False)
    listed = hosts.from_lead(lambda: steps.list_steps(workdir.checkpoints))
    starts = hosts.from_lead(lambda: read_lines(workdir.starts))
    lines = hosts.from_lead(lambda: read_lines(workdir.metrics))
    # The start that took the step is the last that began before it. Its config is in its
    # checkpoints, or in the workdir if it was the last of all.
    own = max((i for i, x in enumerate(starts) if x.get("step", 0) < step), default=0)
    began = starts[own].get("step", 0)
    ended = min((x.get("step", 0) for x in starts[own + 1 :]), default=None)
    if ended is None:
        config: Json | None = hosts.from_lead(workdir.read_config)
    else:
        witnesses = [x for x in listed if x > began] or listed
        config = loading.config_at(workdir, witnesses[0]) if witnesses else None
    before = max((x for x in listed if x < step), default=None)
    for start in (x for x in starts[1 : own + 1] if (before or 0) < x.get("step", 0) <= began):
        keys = (line.partition(":")[0] for line in start.get("changes", ()))
        if changed := [key for key in keys if roles.defines_a_step(key) and key not in _LENGTHS]:
            raise UsageError(
                f"Step {step} cannot be replayed: {some_of(changed)} changed at step "
                f"{start['step']}, and no checkpoint from then to step {step - 1} is left. Choose "
                f"a step after one of these: {some_of(listed, 20)}. checkpoint.keep keeps more."
            )
    log = [line for line in lines if line.get("split") == "train"]
    return Past(before, config, log, bool(starts[own].get("own_loop")))


def retrace(engine: Engine, step: int, past: Past) -> list[str]:
    """Trains `engine` up to just before `step`. Returns what the user should know of that."""
    first = engine.step
    vocabularies.refuse_another(engine.progress, engine.data.all_encoders)
    if first >= step:
        raise UsageError(
            f"--step {step} is before this run began, at step {first}. Debug its parent."
        )
    if step > max(engine.total_steps(), first + 1):
        raise UsageError(
            f"--step {step} is beyond the run's {plural(engine.total_steps(), 'step')}."
        )
    if past.was_fed and (first + 1 < step or kept_batch.read(engine) is None):
        raise UsageError(
            f"A loop of your own took step {step}, and only the batch that stopped it is kept."
        )
    if first + 1 == step:
        return []
    notice(f"Taking {plural(step - 1 - first, 'step')} again, from step {first}.")
    engine.note_hooks(engine.progress.hooks | {DATA_KEY: data_state(engine)})
    config = engine.program.config
    shards = Shards(engine.program.strategy, config.batch_size, config.microbatches)
    with contextlib.ExitStack() as stack:
        stepper, loader = starting.start_reading(engine, stack, shards, ())
        stack.callback(stepper.close)
        stepper.stored_window, place = (
            engine.progress.hooks.get("Logging"),
            DataPlace(engine, loader),
        )
        notes = []
        for line in (x for x in past.log if first < x["step"]):
            notes += _follow_the_rate(engine, line, step)
            _advance(engine, stepper, min(line["step"], step - 1))
            if line["step"] >= step:
                break
            notes += _compare(stepper, line)
        _advance(engine, stepper, step - 1)
        engine.note_hooks(engine.progress.hooks | {DATA_KEY: place.get_state()})
    return notes[:1]


def _follow_the_rate(engine: Engine, line: Json, step: int) -> list[str]:
    """Sets `learning_rate_scale` for the steps of a line. The log has only its last value."""
    before, scale = (
        float(engine.progress.state.learning_rate_scale),
        line.get("learning_rate_scale", 1),
    )
    engine.set_learning_rate_scale(scale)
    # A line before `step` shows by its loss whether this was right.
    if math.isclose(before, scale, rel_tol=1e-6) or not engine.step + 1 < step <= line["step"]:
        return []
    return [
        f"This replay takes learning_rate_scale={scale:g} from step {engine.step + 1} on. If the "
        f"run set it later, before step {line['step']}, its figures differ."
    ]


def _advance(engine: Engine, stepper: Stepper, until: int) -> None:
    try:
        while engine.step < until:
            if not stepper.advance(until):
                raise UsageError(f"The 'train' stream ends at step {engine.step}.")
        stepper.settle()
    except BadStepError as error:
        raise UsageError(f"{error}, so the run ends there. Use --step {engine.step + 1}.") from None


def _compare(stepper: Stepper, line: Json) -> list[str]:
    """A note, if the steps since the last line of the log have not given the losses in `line`."""
    if not stepper.window or stepper.window.is_empty:
        return []
    values = stepper.window.values()
    stepper.window.clear()
    return [
        f"This is not the run in the log: at step {line['step']}, {name} is {value:.6g} and was "
        f"{line[name]:.6g}. The code, the data, the config or the layout has changed, or a "
        "callback changed the run."
        for name in (prefixed(phase.name, "loss") for phase in stepper.program.phases)
        if isinstance(line.get(name), float) and (value := values.get(name)) is not None
        if not math.isclose(value, line[name], rel_tol=_ROUNDING, abs_tol=1e-6)
    ]
