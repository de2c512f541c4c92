"""Sets up one call of `fit`, in the order that keeps a run safe, and takes it down again."""

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from meshfit.checkpoints.record import BEST_KEY, DATA_KEY
from meshfit.checkpoints.steps import describe_best
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.cluster.activity import CutShort, Doing, doing
from meshfit.cluster.roll_call import Answer
from meshfit.configs import stored
from meshfit.console import say
from meshfit.data.shards import Shards
from meshfit.engine import vocabularies
from meshfit.engine.engine import UNKNOWN_STEPS, Engine
from meshfit.engine.stepper import BadStepError, Stepper
from meshfit.errors import NonFiniteError, RunError, UsageError
from meshfit.loop import bad_batch, changes, checkpointing, starting
from meshfit.loop.best import Best
from meshfit.loop.checkpointing import Saving
from meshfit.loop.decision import Decision
from meshfit.loop.feeding import Feeding
from meshfit.loop.hooks.cautions import Balance, Staleness
from meshfit.loop.hooks.data_place import DataPlace
from meshfit.loop.hooks.display import Display
from meshfit.loop.hooks.evaluation import Evaluation
from meshfit.loop.hooks.logging import Logging
from meshfit.loop.hooks.profiling import Profiling
from meshfit.loop.interrupts import Interrupts, exception_for
from meshfit.loop.loop import Loop
from meshfit.loop.rate_scale import RateScale
from meshfit.loop.run import Callback, Run
from meshfit.loop.watchdog import Watchdog
from meshfit.reporting import writers

_EVALUATION_KEY = "Evaluation"


@contextlib.contextmanager
def fitting(
    trainer: Any, engine: Engine, callbacks: Sequence[Callback], is_fed: bool = False
) -> Iterator[Loop | None]:
    """Gives the loop, started, and ends it after the block. Callbacks are shown `trainer`.

    With `is_fed`, the user gives the batches. Otherwise it gives None if there is nothing to do.
    """
    if strangers := [c for c in callbacks if not isinstance(c, Callback)]:
        raise UsageError(f"{strangers[0]!r} is not an instance of a meshfit.Callback subclass.")
    with contextlib.ExitStack() as stack:
        answers, heartbeat = starting.enter(engine, stack, is_fed)
        engine.open(for_training=True)
        first_step = engine.step
        if is_fed and engine.total_steps() == UNKNOWN_STEPS:
            raise UsageError("epochs needs a length in a loop of your own. Set steps.")
        changes.refuse_another_seed(engine)
        vocabularies.refuse_another(engine.progress, engine.data.all_encoders)
        if first_step >= engine.total_steps():
            changes.refuse_another_experiment(engine)
        checkpointing.mend_frozen_weights(engine)
        if not (is_fed or _has_work(engine)):
            yield None
            return
        interrupts, nodes = Interrupts(), [answer["node"] for answer in answers]
        watchdog = Watchdog(interrupts, heartbeat, nodes, engine)
        stack.enter_context(interrupts.held())
        stack.enter_context(watchdog.watching())
        loop = _make_loop(trainer, engine, stack, callbacks, answers, interrupts, is_fed)
        with _keeping_progress(loop, engine, watchdog, interrupts, is_fed):
            loop.start()
            with doing(Doing.OWN_LOOP) if is_fed else contextlib.nullcontext():
                yield loop
            is_over = (loop.run.finished or not is_fed) and not loop.decision.signal
            if is_over and engine.step == first_step:
                changes.refuse_another_experiment(engine)
            loop.end()
    if best := engine.progress.hooks.get(BEST_KEY):
        say(f"Best so far: {describe_best(best)}.")
    _conclude(loop, engine.workdir, loop.decision.signal or interrupts.signal)


def _has_work(engine: Engine) -> bool:
    progress, total = engine.progress, engine.total_steps()
    is_unsaved = engine.workdir and progress.step and not progress.is_saved
    if progress.step < total or is_unsaved or _EVALUATION_KEY in progress.hooks:
        return True
    key = "steps" if engine.config.epochs is None else "epochs"
    changes.report_changes(
        engine, f"Already at step {progress.step} of {total}. Raise {key} to train further."
    )
    return False


def _make_loop(
    trainer: Any,
    engine: Engine,
    stack: contextlib.ExitStack,
    callbacks: Sequence[Callback],
    answers: list[Answer],
    interrupts: Interrupts,
    is_fed: bool,
) -> Loop:
    config = engine.config
    shards = Shards(engine.program.strategy, config.batch_size, engine.program.config.microbatches)
    feeding = Feeding(engine, shards) if is_fed else None
    if feeding:
        stepper, loader = feeding.stepper, None
    else:
        stepper, loader = starting.start_reading(engine, stack, shards, callbacks)
    stack.callback(stepper.close)
    starting.announce(engine, shards, answers, stepper)
    decision = Decision(interrupts, config.checkpoint.every_seconds, RateScale(engine))
    display = Display(stepper, engine.total_steps(), config.batch_size)
    opened = _open_writers(trainer, engine, stack, display)
    run = Run(trainer, engine, stepper, decision, opened, feeding.take_step if feeding else None)
    hooks: dict[str, Callback] = {
        "Logging": Logging(
            engine, stepper, decision, None if is_fed else engine.splits["train"][0]
        ),
        _EVALUATION_KEY: Evaluation(engine, run.held_out, decision),
        **_other_hooks(engine, stack, stepper, callbacks, display),
    }
    if loader and loader.source.has_stream:
        hooks[DATA_KEY] = DataPlace(engine, loader)
    loop = Loop(run, stepper, decision, hooks, _start_saving(engine, stack, run))
    loop.set_states(engine.progress.hooks)
    if feeding:
        feeding.loop = loop
    return loop


@contextlib.contextmanager
def _keeping_progress(
    loop: Loop, engine: Engine, watchdog: Watchdog, interrupts: Interrupts, is_fed: bool
) -> Iterator[None]:
    """However the block ends, saves what can be saved."""
    try:
        try:
            yield
            watchdog.note_saved(_saved(engine.workdir))
        finally:
            watchdog.disarm()
    except CutShort:
        if watchdog.meet(engine.step):
            loop.save_now()
            watchdog.note_saved(f"It is at step {engine.step}. {_saved(engine.workdir)}")
        raise
    except BadStepError as error:
        is_saved = False
        # This step may be past saving too, so it displaces no older one.
        with contextlib.suppress(RunError):
            is_saved = loop.save_now(prune=False)
        text = bad_batch.explain(engine, error, is_saved, is_fed, lambda: bool(interrupts.signal))
        raise NonFiniteError(text) from None
    except BaseException as error:
        # Other hosts may be anywhere by now, so only a lone one can wait for its devices.
        if hosts.count() == 1:
            loop.salvage(error)
        raise
    finally:
        loop.decision.is_stopped |= is_fed
        engine.note_hooks(loop.get_states())


def _open_writers(
    trainer: Any, engine: Engine, stack: contextlib.ExitStack, display: Display
) -> list[writers.Writer]:
    workdir, step, wanted = engine.workdir, engine.progress.step, engine.config.writers
    opened: list[writers.Writer] = [] if workdir else [writers.Lines(engine.progress.log)]
    if not hosts.is_lead():
        return opened

    def add(writer: writers.Writer) -> None:
        opened.append(stack.enter_context(contextlib.closing(writer)))

    add(display)
    if workdir:
        redone = engine.progress.hooks.get(_EVALUATION_KEY, ())
        add(log := writers.JsonLines(workdir.metrics, step, redone))
        engine.flush_log = log.flush
        stack.callback(setattr, engine, "flush_log", None)
    if workdir and "tensorboard" in wanted:
        add(writers.TensorBoard(workdir.path / "tensorboard", step))
    if "wandb" in wanted:
        add(writers.WeightsAndBiases(workdir, stored.flat_values(engine.snapshot.saved)))
    for writer in trainer.make_writers():
        add(writer)
    return opened


def _other_hooks(
    engine: Engine,
    stack: contextlib.ExitStack,
    stepper: Stepper,
    callbacks: Sequence[Callback],
    display: Display,
) -> dict[str, Callback]:
    """The user's callbacks and the remaining hooks, by the key that their state is stored under."""
    config, hooks = engine.config, dict[str, Callback]()
    counts = collections.Counter[str]()
    for callback in callbacks:
        counts[name := type(callback).__name__] += 1
        hooks[f"{name}#{counts[name]}"] = callback
    hooks |= {"Display": display, "Balance": Balance(stepper)}
    if callbacks or stepper.survey is None:  # Then the user's code runs between steps.
        hooks["Staleness"] = Staleness(engine)
    if engine.workdir and config.profile.start is not None:
        folder, window = engine.workdir.path / "tensorboard", config.profile
        profiling = Profiling(folder, window.start, window.steps)
        hooks["Profiling"] = stack.enter_context(contextlib.closing(profiling))
    return hooks


def _start_saving(engine: Engine, stack: contextlib.ExitStack, run: Run) -> Saving | None:
    if engine.workdir is None:
        return None
    metric = engine.config.checkpoint.best
    best = Best(metric, run, "checkpoint.best") if metric else None
    return Saving(engine, stack.enter_context(checkpointing.make_saver(engine)), best)


def _saved(workdir: Workdir | None) -> str:
    return f"Saved in {workdir.path}." if workdir else "Nothing was saved, as workdir is None."


def _conclude(loop: Loop, workdir: Workdir | None, signal: int) -> None:
    run = loop.run
    saved = _saved(workdir) if run.step else "There was nothing to save."
    if signal:
        resumes = " The same command resumes." if workdir else ""
        say(f"Interrupted at step {run.step}. {saved}{resumes}")
        raise exception_for(signal, is_saved=workdir is not None)
    if not run.finished and run.steps != UNKNOWN_STEPS and run.is_lead:
        warnings.warn(
            f"The 'train' stream ended at step {run.step} of {run.steps}, with too few examples "
            "for another batch. To train for longer, set epochs, or let its function take `epoch`.",
            stacklevel=1,
        )
    say(f"Finished at step {run.step}. {saved}")
