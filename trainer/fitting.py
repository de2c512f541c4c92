"""Sets up one call of `fit`, in the order that keeps a run safe, and takes it down again."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from meshfit import trees
from meshfit.checkpoints import steps
from meshfit.checkpoints.saving import Saver
from meshfit.checkpoints.workdir import Workdir, append_line
from meshfit.cluster import failures, hosts, roll_call
from meshfit.configs import stored
from meshfit.configs.errors import RunError, UsageError
from meshfit.configs.validation import with_changes
from meshfit.data.prefetch import prefetched
from meshfit.data.shards import Shards
from meshfit.data.sources import Source
from meshfit.engine import Engine
from meshfit.hooks.agreement import Agreement
from meshfit.hooks.balance import Balance
from meshfit.hooks.best import Best
from meshfit.hooks.display import Display
from meshfit.hooks.evaluation import Evaluation
from meshfit.hooks.logging import Logging
from meshfit.hooks.profiling import Profiling
from meshfit.hooks.saving import Saving
from meshfit.interrupts import Interrupts, exception_for
from meshfit.reporting import summary, writers
from meshfit.reporting.console import quiet_libraries, say
from meshfit.reporting.writers import plain
from meshfit.run import Callback, Run
from meshfit.stepper import Stepper
from meshfit.survey import Survey, choose_steps_per_call

if TYPE_CHECKING:
    from meshfit.trainer import Trainer


@contextlib.contextmanager
def fitting(
    trainer: "Trainer", callbacks: Sequence[Callback]
) -> Iterator[tuple[Run, list[Callback]] | None]:
    """Gives the run and its hooks, or None if there is nothing left to train."""
    engine = trainer._engine
    if strangers := [c for c in callbacks if not isinstance(c, Callback)]:
        raise UsageError(f"{strangers[0]!r} is not an instance of a meshfit.Callback subclass.")
    with contextlib.ExitStack() as stack:
        answers = _enter(engine, stack)
        progress, total = engine.open(tidy=True), engine.total_steps()
        is_unsaved = engine.workdir and progress.step and progress.saved_step != progress.step
        if progress.step >= total and not is_unsaved:
            key = "steps" if engine.config.epochs is None else "epochs"
            say(f"Already at step {progress.step} of {total}. Raise {key} to train further.")
            yield None
            return
        interrupts = Interrupts()
        stack.enter_context(interrupts.held())
        stepper, facts = _start_stepping(engine, stack, answers, callbacks)
        display = Display(total, engine.config.batch_size)
        run = Run(trainer, stepper, total, _open_writers(engine, stack, display))
        hooks = _make_hooks(engine, stack, stepper, facts, [*callbacks, display], interrupts)
        try:
            yield run, hooks
        except BaseException as error:
            # Other hosts may be anywhere by now, so only a lone one can wait for its devices.
            if hosts.count() == 1:
                _salvage(run, hooks, error)
            raise
        finally:
            progress.hooks = _states(hooks)
    if best := progress.hooks.get("Saving"):
        say(f"Best so far: {steps.describe_best(best)}.")
    _conclude(run, engine.workdir, run._signal or interrupts.signal)


def _salvage(run: Run, hooks: Sequence[Callback], error: BaseException) -> None:
    """A bad example or a failing callback must not cost the steps that came before it."""
    with contextlib.suppress(RuntimeError, ValueError):
        run._stepper.settle()  # The guard may have held back steps that are already counted.
        is_theirs = isinstance(error, Exception) and not isinstance(error, RunError)
        if is_theirs and run.step and isinstance(saving := hooks[-1], Saving):
            saving.save_and_wait(run)


def _enter(engine: Engine, stack: contextlib.ExitStack) -> list[roll_call.Answer]:
    """Everything that can refuse a run before it has any state."""
    if engine.loaded_step is not None:
        raise UsageError("A trainer from load() is read-only. To train on, make one from a config.")
    if engine.is_fitting:
        raise UsageError("fit() is already running on this trainer. Let it finish first.")
    engine.refresh()
    engine.is_fitting = True
    stack.callback(setattr, engine, "is_fitting", False)
    for context in (failures.failing_together(), engine.working(), quiet_libraries()):
        stack.enter_context(context)
    answers = roll_call.take(engine.devices)
    roll_call.require_agreement(
        stored.flat_values(engine.saved_config), "Start every process with the same config."
    )
    if workdir := engine.workdir:
        stack.enter_context(workdir.locked())
        hosts.from_lead(lambda: steps.clear_leftovers(workdir.checkpoints))
    roll_call.require_agreement(
        {f"the length of split {name!r}": n for name, n in engine.splits.lengths.items()},
        "Give every host the whole dataset; each reads only its own rows.",
    )
    return answers


def _start_stepping(
    engine: Engine,
    stack: contextlib.ExitStack,
    answers: list[roll_call.Answer],
    callbacks: Sequence[Callback],
) -> tuple[Stepper, Survey]:
    config, program, progress, workdir = (
        engine.config,
        engine.program,
        engine.progress,
        engine.workdir,
    )
    shards = Shards(program.strategy, config.batch_size, config.microbatches)
    loader = stack.enter_context(engine.splits.training_loader(shards, config, progress.position))
    example = loader.example()
    roll_call.require_agreement(
        {f"field {n!r}": f"{x.dtype}{list(x.shape)}" for n, x in trees.named(example).items()},
        "Give every example the same fields, shapes and dtypes.",
    )
    facts = engine.survey(example)
    for split in engine.splits.held_out if config.eval_every else ():
        engine.metric_names(split)  # Better to fail now than at the first evaluation.
    if config.remat_policy and not config.remat and hosts.is_lead():
        warnings.warn("remat_policy has no effect until remat names a block.", stacklevel=1)
    for hazard in facts.hazards() if hosts.is_lead() else ():
        warnings.warn(hazard, stacklevel=1)
    per_call = _steps_per_call(engine, loader.source, facts, example, callbacks)
    blocks = loader.training_blocks(engine.total_steps() - progress.step, per_call, progress.step)
    stepper = Stepper(
        program, progress, stack.enter_context(prefetched(blocks, loader.cancelled)), per_call
    )

    stepper.entries = facts.entries
    stack.callback(stepper.close)

    say(summary.describe_start(program, shards, answers, per_call))
    changes = stored.describe_changes(progress.config or engine.saved_config, engine.saved_config)
    if progress.step:
        say(f"Resuming from step {progress.step}." + " Changed in the config:" * bool(changes))
        for line in changes:
            say(f"  {line}")
        if config.init_from and any(line.startswith("init_from:") for line in changes):
            say("A resume ignores init_from. To start from those weights, use a new workdir.")
    progress.config = engine.saved_config
    if workdir:
        start = summary.start_record(
            program,
            progress.step,
            changes=changes,
            auto=engine.chosen_layout,
            steps_per_call=per_call,
            call_basis=_call_basis(engine),
        )
        hosts.from_lead(lambda: _record_start(workdir, engine.saved_config, start))
    return stepper, facts


def _record_start(workdir: Workdir, config: dict[str, Any], start: dict[str, Any]) -> None:
    try:
        workdir.write_config(config)
        append_line(workdir.starts, start)
    except OSError as error:
        raise RunError(f"Writing to {workdir.path} failed: {error}.") from error


def _call_basis(engine: Engine) -> list[Any]:
    config = engine.config
    return [engine.devices[0].platform, config.batch_size, config.steps_per_call]


def _steps_per_call(
    engine: Engine, source: Source, facts: Survey, example: Any, callbacks: Sequence[Callback]
) -> int:
    config = engine.config
    # Looped and unlooped steps can differ in the last bit, so a run keeps what it began with.
    last = engine.workdir.last_start() if engine.workdir and engine.progress.step else {}
    if last.get("call_basis") == _call_basis(engine):
        config = with_changes(config, {"steps_per_call": last["steps_per_call"]})
    periods = [c.every for c in callbacks if type(c).on_step is not Callback.on_step]
    platform = engine.devices[0].platform
    return choose_steps_per_call(facts, config, source, example, platform, periods)


def _open_writers(
    engine: Engine, stack: contextlib.ExitStack, display: Display
) -> list[writers.Writer]:
    if not hosts.is_lead():
        return []
    workdir, step, wanted = engine.workdir, engine.progress.step, engine.config.writers
    opened: list[writers.Writer] = []

    def add(writer: writers.Writer) -> None:
        opened.append(stack.enter_context(contextlib.closing(writer)))

    add(display)
    if workdir:
        add(writers.JsonLines(workdir.metrics, step))
    if workdir and "tensorboard" in wanted:
        add(writers.TensorBoard(workdir.path / "tensorboard", step))
    if "wandb" in wanted:
        add(writers.WeightsAndBiases(workdir, stored.flat_values(engine.saved_config)))
    for writer in engine.trainer.make_writers():
        add(writer)
    return opened


def _make_hooks(
    engine: Engine,
    stack: contextlib.ExitStack,
    stepper: Stepper,
    facts: Survey,
    callbacks: Sequence[Callback],
    interrupts: Interrupts,
) -> list[Callback]:
    config, workdir, splits = engine.config, engine.workdir, engine.splits
    hooks: list[Callback] = [
        Logging(config.log_every, stepper, facts, not splits["train"][0].buckets),
        Evaluation(config.eval_every, splits.held_out),
        *callbacks,
        Balance(),
        Agreement(interrupts, config.checkpoint.every_seconds),
    ]
    if workdir and config.profile.start is not None:
        profiling = Profiling(
            workdir.path / "tensorboard", config.profile.start, config.profile.steps
        )
        hooks.append(stack.enter_context(contextlib.closing(profiling)))
    if workdir:
        options, best = config.checkpoint, None
        if options.best:
            best = Best(options.best, splits.held_out, "checkpoint.best")
        saver = stack.enter_context(
            Saver(workdir.checkpoints, options.keep, stepper.program.blueprint.trainable)
        )
        hooks.append(
            Saving(saver, options.every, best, engine.saved_config, lambda: _states(hooks))
        )
    stack.callback(hooks.clear)  # It refers to itself, which would keep the state alive.
    for name, hook in _named(hooks).items():
        if (state := stepper.progress.hooks.get(name)) is not None:
            hook.set_state(state)
    return hooks


def _named(hooks: Sequence[Callback]) -> dict[str, Callback]:
    """meshfit's own hooks go by class name; callbacks also by their number within their class."""
    named, counts = {}, collections.Counter[str]()
    for hook in hooks:
        name = type(hook).__name__
        if not type(hook).__module__.startswith("meshfit.hooks."):
            counts[name] += 1
            name += f"#{counts[name]}"
        named[name] = hook
    return named


def _states(hooks: Sequence[Callback]) -> dict[str, Any]:
    states = {name: hook.get_state() for name, hook in _named(hooks).items()}
    return {
        name: plain(state, f"The state of {name}")
        for name, state in states.items()
        if state is not None
    }


def _conclude(run: Run, workdir: Workdir | None, signal: int) -> None:
    saved = f" Saved in {workdir.path}." if workdir else " Nothing was saved, as workdir is None."
    if signal:
        say(
            f"Interrupted at step {run.step}.{saved}" + " The same command resumes." * bool(workdir)
        )
        raise exception_for(signal)
    if not run._is_ending and run.is_lead:
        warnings.warn(
            f"The 'train' stream ended at step {run.step} of {run.steps}, with too few examples "
            "for another batch. To train for longer, make it repeat.",
            stacklevel=1,
        )
    say(f"Finished at step {run.step}.{saved}")
