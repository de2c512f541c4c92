"""Sets up one call of `fit`, in the order that keeps a run safe, and takes it down again."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from meshfit.checkpoints.record import BEST_KEY
from meshfit.checkpoints.saving import Saver
from meshfit.checkpoints.steps import describe_best
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.configs import stored
from meshfit.configs.errors import UsageError
from meshfit.console import say
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import Stepper
from meshfit.loop import starting
from meshfit.loop.best import Best
from meshfit.loop.decision import Decision
from meshfit.loop.hooks.balance import Balance
from meshfit.loop.hooks.display import Display
from meshfit.loop.hooks.evaluation import Evaluation
from meshfit.loop.hooks.logging import Logging
from meshfit.loop.hooks.profiling import Profiling
from meshfit.loop.hooks.staleness import Staleness
from meshfit.loop.interrupts import Interrupts, exception_for
from meshfit.loop.loop import Loop
from meshfit.loop.run import Callback, Run
from meshfit.loop.saving import Saving
from meshfit.reporting import writers


@contextlib.contextmanager
def fitting(trainer: Any, engine: Engine, callbacks: Sequence[Callback]) -> Iterator[Loop | None]:
    """Gives the loop, or None if there is nothing left to train. Callbacks are shown `trainer`."""
    if strangers := [c for c in callbacks if not isinstance(c, Callback)]:
        raise UsageError(f"{strangers[0]!r} is not an instance of a meshfit.Callback subclass.")
    with contextlib.ExitStack() as stack:
        answers = starting.enter(engine, stack)
        if not _has_work(engine):
            yield None
            return
        interrupts = Interrupts()
        stack.enter_context(interrupts.held())
        stepper = starting.start_stepping(engine, stack, answers, callbacks)
        decision = Decision(interrupts, engine.config.checkpoint.every_seconds)
        display = Display(stepper, engine.total_steps(), engine.config.batch_size)
        run = Run(
            trainer, engine, stepper, decision, _open_writers(trainer, engine, stack, display)
        )
        hooks = _make_hooks(engine, stack, stepper, decision, callbacks, display)
        loop = Loop(run, stepper, decision, hooks, _start_saving(engine, stack, run))
        loop.set_states(engine.progress.hooks)
        try:
            yield loop
        except BaseException as error:
            # Other hosts may be anywhere by now, so only a lone one can wait for its devices.
            if hosts.count() == 1:
                loop.salvage(error)
            raise
        finally:
            engine.note_hooks(loop.get_states())
    if best := engine.progress.hooks.get(BEST_KEY):
        say(f"Best so far: {describe_best(best)}.")
    _conclude(loop, engine.workdir, decision.signal or interrupts.signal)


def _has_work(engine: Engine) -> bool:
    progress, total = engine.open(tidy=True), engine.total_steps()
    if progress.step < total or (engine.workdir and progress.step and not progress.is_saved):
        return True
    key = "steps" if engine.config.epochs is None else "epochs"
    say(f"Already at step {progress.step} of {total}. Raise {key} to train further.")
    return False


def _open_writers(
    trainer: Any, engine: Engine, stack: contextlib.ExitStack, display: Display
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
        add(writers.WeightsAndBiases(workdir, stored.flat_values(engine.snapshot.saved)))
    for writer in trainer.make_writers():
        add(writer)
    return opened


def _make_hooks(
    engine: Engine,
    stack: contextlib.ExitStack,
    stepper: Stepper,
    decision: Decision,
    callbacks: Sequence[Callback],
    display: Display,
) -> dict[str, Callback]:
    """By the key of their state, which is part of the stored format."""
    config, splits = engine.config, engine.splits
    flops = None if splits["train"][0].buckets else stepper.facts.flops
    hooks: dict[str, Callback] = {
        "Logging": Logging(config.log_every, stepper, decision, flops),
        "Evaluation": Evaluation(config.eval_every, splits.held_out, decision),
    }
    counts = collections.Counter[str]()
    for callback in callbacks:
        counts[name := type(callback).__name__] += 1
        hooks[f"{name}#{counts[name]}"] = callback
    hooks |= {"Display": display, "Balance": Balance(stepper)}
    if callbacks:
        hooks["Staleness"] = Staleness(engine.build.methods)
    if engine.workdir and config.profile.start is not None:
        folder, window = engine.workdir.path / "tensorboard", config.profile
        profiling = Profiling(folder, window.start, window.steps)
        hooks["Profiling"] = stack.enter_context(contextlib.closing(profiling))
    return hooks


def _start_saving(engine: Engine, stack: contextlib.ExitStack, run: Run) -> Saving | None:
    if engine.workdir is None:
        return None
    options, trained = engine.config.checkpoint, engine.program.blueprint.trainable
    best = Best(options.best, run, "checkpoint.best") if options.best else None
    saver = stack.enter_context(Saver(engine.workdir.checkpoints, options.keep, trained))
    return Saving(engine, saver, options.every, best)


def _conclude(loop: Loop, workdir: Workdir | None, signal: int) -> None:
    run = loop.run
    saved = f"Saved in {workdir.path}." if workdir else "Nothing was saved, as workdir is None."
    if signal:
        resumes = " The same command resumes." if workdir else ""
        say(f"Interrupted at step {run.step}. {saved}{resumes}")
        raise exception_for(signal)
    if not loop.is_ending and run.is_lead:
        warnings.warn(
            f"The 'train' stream ended at step {run.step} of {run.steps}, with too few examples "
            "for another batch. To train for longer, make it repeat.",
            stacklevel=1,
        )
    say(f"Finished at step {run.step}. {saved}")
