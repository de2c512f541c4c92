"""Explains the step that stopped a run: it replays the step, and names the batch's examples."""

import concurrent.futures
import contextlib
import functools
import json
import shlex
import threading
import time
from collections.abc import Callable

from meshfit.cluster import hosts
from meshfit.configs.validation import with_changes
from meshfit.console import notice
from meshfit.data.shards import Shards
from meshfit.debugging.diagnosis import Examples
from meshfit.debugging.replay import Replay
from meshfit.engine import kept_batch
from meshfit.engine.engine import Engine
from meshfit.engine.replaying import data_state, next_examples
from meshfit.engine.stepper import BadStepError
from meshfit.errors import UsageError, some_of
from meshfit.trees import Batch

REPLAY_SECONDS = 180
_MOST_SHOWN = 32


class _NoResultError(Exception):
    """The replay has nothing to say. The message says why."""


def explain(
    engine: Engine, error: BadStepError, is_saved: bool, is_fed: bool, gives_up: Callable[[], bool]
) -> str:
    """The message that the run stops with. It stands just before the bad step.

    The replay is dropped once `gives_up()`, as after a signal. Every host must call this.
    """
    block, examples = error.block(), next_examples(engine, is_fed)
    kept_batch.keep(engine, block if is_fed else None)
    skip = f"raise skip_nonfinite (now {engine.config.skip_nonfinite})"
    weights = f"The weights are those of step {engine.step}."
    weights += " They are saved, beside the older checkpoints." if is_saved else ""
    try:
        result = _replay(engine, block, examples, gives_up)
        lead = f"{result}\n{error} as a result. {weights} To skip such steps, {skip}."
        more, is_explained = "For each module's activations and gradients", True
    except _NoResultError as why:
        lead = (
            f"{error}. Lower optimizer.learning_rate, set optimizer.clip_norm, check the data, or "
            f"{skip} to skip such steps. {weights}"
        )
        more, is_explained = f"Its replay {why}. To find the layer and the line", False
    describe = functools.partial(_describe_batch, engine, examples, is_explained)
    batch = [] if is_fed else [hosts.from_lead(describe)]
    return " ".join([lead, *batch, f"{more}, {_command(engine)}"])


def _replay(engine: Engine, block: Batch, examples: Examples, gives_up: Callable[[], bool]) -> str:
    notice(f"Step {engine.step + 1} is not finite. Replaying it, to find out why.")
    deadline, compiled = time.monotonic() + REPLAY_SECONDS, concurrent.futures.Future[object]()

    def compile_it() -> None:
        try:
            compiled.set_result(replay.lowered.compile())
        except Exception as error:
            compiled.set_exception(error)

    # Whatever goes wrong here must not hide the run's own error.
    with hosts.raising_together(_NoResultError):
        try:
            replay = Replay(engine.program, engine.progress.state, block, engine.step + 1)
            # The compiler cannot be interrupted, only left behind.
            threading.Thread(target=compile_it, name="meshfit-replay", daemon=True).start()
            while not (compiled.done() or gives_up() or time.monotonic() > deadline):
                concurrent.futures.wait([compiled], timeout=0.2)
            compiled.result(timeout=0)
        except TimeoutError:
            why = "was interrupted" if gives_up() else f"took over {REPLAY_SECONDS} s to compile"
            raise _NoResultError(why) from None
        except Exception as error:
            raise _NoResultError(_failed(error)) from None
    with hosts.raising_together(_NoResultError):
        try:
            found = replay.diagnose(examples)
        except Exception as error:
            raise _NoResultError(_failed(error)) from None
    if found.ok:
        raise _NoResultError("was finite, so the fault depends on rounding or on the hardware")
    return " ".join([found.headline, *found.notes])


def _failed(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"failed ({type(error).__name__}: {first_line:.200})"


def _command(engine: Engine) -> str:
    if engine.workdir is None or not engine.config.trainer:
        return "call print(meshfit.debug(trainer))."
    return f"run: meshfit debug --config {shlex.quote(str(engine.workdir.config))}"


def _describe_batch(engine: Engine, examples: Examples, is_explained: bool) -> str:
    """Names the batch's examples and, unless the fault `is_explained`, those that hold a NaN."""
    config, progress = with_changes(engine.config, {"loader.workers": 0}), engine.progress
    names = examples.names
    if engine.splits["train"][0].has_stream:  # Its examples have no indices.
        return f"The batch had the examples at position {names[0]} to {names[-1]} of 'train'."
    text = f"The batch had the examples at index {some_of(names, _MOST_SHOWN)} of 'train'"
    if len(names) > _MOST_SHOWN and (workdir := engine.workdir):
        file = workdir.path / f"bad-batch-{progress.step + 1}.json"
        with contextlib.suppress(OSError):
            workdir.store.write_whole(file, json.dumps(names).encode())
            text += f", all listed in {file.name}"
    if is_explained:
        return f"{text}."
    shards, stored = Shards(engine.program.strategy, config.batch_size), data_state(engine)
    with engine.splits.training_loader(shards, config, progress.position, stored) as loader:
        try:
            suspects = loader.suspects()
        except UsageError as error:
            return f"{text}. It could not be read again: {error}"
    return f"{text}." + (f" These are not finite: {some_of(suspects)}." if suspects else "")
