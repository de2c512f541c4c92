"""What comes before a run's first step: the checks, the data, and saying what will happen."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

from meshfit import trees
from meshfit.analysis.survey import Survey, choose_steps_per_call
from meshfit.checkpoints.lines import add_lines, read_lines
from meshfit.checkpoints.record import refuse_colliding_names
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import agreement, failures, hosts, roll_call
from meshfit.cluster.heartbeat import Heartbeat
from meshfit.configs.validation import with_changes
from meshfit.console import quiet_libraries, say
from meshfit.data.loader import Loader
from meshfit.data.prefetch import prefetched
from meshfit.data.shards import Shards
from meshfit.engine import beginning, inference
from meshfit.engine.engine import Engine
from meshfit.engine.replaying import data_state
from meshfit.engine.stepper import Stepper
from meshfit.errors import RunError
from meshfit.loop.changes import report_changes
from meshfit.loop.run import Callback
from meshfit.metrics.totals import require_room
from meshfit.reporting import summary
from meshfit.trees import Example, Json


def enter(
    engine: Engine, stack: contextlib.ExitStack, is_fed: bool
) -> tuple[list[roll_call.Answer], Heartbeat | None]:
    """Everything that can refuse a run before it has any state."""
    heartbeat = stack.enter_context(failures.failing_together())
    for context in (engine.fitting, engine.working, quiet_libraries):
        stack.enter_context(context())
    answers = roll_call.take(engine.devices)
    engine.snapshot.require_the_same_on_every_host()
    if workdir := engine.workdir:
        stack.enter_context(workdir.locked())
    if not is_fed:
        engine.splits["train"]  # Raises if there is none.
    splits = engine.data.any_splits
    agreement.require_equal({"the splits": list(splits.sources)}, "Give every host all of them.")
    for name in splits.sources:
        splits.compare_hosts(name)
    if workdir:
        refuse_colliding_names(engine.program.layout)
    return answers, heartbeat


def start_reading(
    engine: Engine, stack: contextlib.ExitStack, shards: Shards, callbacks: Sequence[Callback]
) -> tuple[Stepper, Loader]:
    """A stepper on the training split, and the loader that feeds it."""
    step, position, stored = engine.step, engine.progress.position, data_state(engine)
    # For a stream on each host, in a run that has stored no place of its own.
    is_streamed = position and engine.splits["train"][0].is_stream
    if is_streamed and (count := summary.hosts_in(engine.last_start().get("devices", ""))):
        stored["hosts"] = count
    loader = stack.enter_context(
        engine.splits.training_loader(shards, engine.config, position, stored)
    )
    example = loader.example()
    survey = check_step(engine, example)
    per_call = _steps_per_call(engine, survey, example, callbacks)
    blocks = loader.training_blocks(engine.total_steps() - step, per_call, step)
    ahead = stack.enter_context(prefetched(blocks, loader.cancelled))
    return Stepper(engine, survey, loader.fields, ahead, per_call), loader


def check_step(engine: Engine, example: Example) -> Survey:
    """Traces the loss, refuses what could not run or be logged, and warns of the rest."""
    agreement.require_equal(
        {f"field {n!r}": f"{x.dtype}{list(x.shape)}" for n, x in trees.named(example).items()},
        "Give every example the same fields, shapes and dtypes.",
    )
    agreement.require_equal(
        {f"the revision of {name}": commit for name, commit in engine.origins.revisions.items()},
        "Name one, as in org/name@commit.",
    )
    survey = engine.analysis.survey(example)
    for split in engine.data.any_splits.held_out if engine.config.eval_every else ():
        # Better to fail now than at the first evaluation.
        _check_evaluation(engine, split)
    config = engine.config
    logged_steps = min(config.log_every or engine.total_steps(), engine.total_steps())
    require_room(survey.entries, logged_steps * config.batch_size, is_for_log=True)
    for hazard in survey.hazards() if hosts.is_lead() else ():
        warnings.warn(hazard, stacklevel=1)
    if hosts.is_lead() and (unread := engine.unread_optimizer_keys()):
        warnings.warn(
            f"{', '.join(unread)}: set, but read by nothing, since the trainer makes its own "
            "optimizer. Read it there, build on super().make_optimizer(), or leave it unset.",
            stacklevel=1,
        )
    return survey


def _check_evaluation(engine: Engine, split: str) -> None:
    try:
        inference.metrics_of(engine, engine.splits[split])
    except KeyError as error:
        error.add_note(
            f"This was in the split {split!r}: every split is evaluated with loss. If it is only "
            "for predictions, set eval_every=0, or leave it out of make_data and give it to "
            "trainer.predict."
        )
        raise


def _call_basis(engine: Engine) -> list[Any]:
    config = engine.config
    return [engine.devices[0].platform, config.batch_size, config.steps_per_call]


def _steps_per_call(
    engine: Engine, survey: Survey, example: Example, callbacks: Sequence[Callback]
) -> int:
    source, config = engine.splits["train"][0], engine.config
    # Looped and unlooped steps can differ in the last bit, so a run keeps what it began with.
    last = engine.last_start() if engine.progress.step else {}
    if last.get("call_basis") == _call_basis(engine):
        config = with_changes(config, {"steps_per_call": last["steps_per_call"]})
    periods = [c.every for c in callbacks if type(c).on_step is not Callback.on_step]
    platform = engine.devices[0].platform
    if engine.program.training_route(example).prints:
        return 1  # A longer call may take steps whose results it drops, and those would print too.
    return choose_steps_per_call(survey, config, source, example, platform, periods)


def announce(
    engine: Engine, shards: Shards, answers: list[roll_call.Answer], stepper: Stepper
) -> None:
    """Says what will happen and what has changed, and notes this start in the workdir."""
    step, workdir = engine.step, engine.workdir
    per_call, survey = stepper.per_call, stepper.survey
    say(summary.describe_start(engine.program, shards, answers, per_call, survey))
    parent = f" of {other.path}" if (other := engine.progress.parent) else ""
    changes = report_changes(engine, f"Resuming from step {step}{parent}." if step else "")
    engine.note_start(data_state(engine))
    if workdir:
        start = summary.start_record(
            engine.program,
            step,
            changes=changes,
            auto=engine.choice,
            revisions=engine.origins.revisions,
            steps_per_call=per_call,
            call_basis=_call_basis(engine),
            own_loop=survey is None,
        )
        hosts.from_lead(lambda: _record_start(engine, workdir, start))


def _record_start(engine: Engine, workdir: Workdir, start: Json) -> None:
    read_lines(workdir.starts)  # A file that is refused must not be added to first.
    try:
        beginning.write_files(engine.progress.origins, engine.recall_origins()[1], workdir)
        workdir.write_config(engine.snapshot.saved)
        add_lines(workdir.starts, [start])
    except OSError as error:
        raise RunError(f"Writing to {workdir.path} failed: {error}.") from error
