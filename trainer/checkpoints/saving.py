"""Writes checkpoints in the background, and prunes only once the new one is safe."""

import contextlib
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from etils import epath

from meshfit import trees
from meshfit.checkpoints import frozen, steps
from meshfit.checkpoints import record as records
from meshfit.checkpoints.checksums import checksums
from meshfit.checkpoints.record import Record
from meshfit.cluster import attempts, hosts
from meshfit.cluster.activity import Doing, doing
from meshfit.console import quiet_abandoned_transfers
from meshfit.errors import NonFiniteError, RunError, some_of
from meshfit.model.state import State

_GRACE_SECONDS = 30
# Orbax gives up after 20 minutes, which a large state on a slow disk can take.
_TIMEOUT_SECONDS = 7 * 24 * 3600
# Files are written side by side. With Orbax's own size, a gigabyte would be one of them.
_FILE_BYTES = 2**27


class Saver:
    """Saves the steps of one start into the folder `root`."""

    def __init__(
        self,
        root: epath.Path,
        keep: int | None,
        trained: Collection[str],
        copies_of: Callable[[Mapping[str, str]], int],
    ) -> None:
        """`copies_of` says how many copies to keep of the frozen weights with some digests."""
        self.root, self._keep, self._copies_of = root, keep, copies_of
        self._trained = {f"params/{name}" for name in trained}
        self._what = ""
        self._finishing: threading.Thread | None = None
        self._failure: Exception | None = None
        # Made by the first save, so that importing Orbax does not delay the first step.
        self._checkpointer: Any = None

    def save(self, state: State, record: Record, spare: Collection[int | None] | None) -> Record:
        """Starts a save, and returns the whole record once `state` has been copied and may be
        donated. Old steps are then pruned, except those in `spare`; with None, nothing is.

        `record.frozen` has the digests of the arrays that had not changed by the last save.
        """
        self.wait()
        arrays = records.stored_arrays(state)
        sums, not_finite = checksums(arrays)
        if broken := sorted(not_finite & self._trained):
            raise NonFiniteError(
                f"At step {record.step} the optimizer had made {some_of(broken)} non-finite, from "
                "finite gradients. It was not saved. Lower optimizer.learning_rate."
            )
        described = {n: records.describe(x) | {"checksum": sums[n]} for n, x in arrays.items()}
        unchanged = frozen.unchanged(arrays, record.frozen)
        record = dataclasses.replace(record, arrays=described, frozen=unchanged)
        self.store_frozen(state, record)
        own = {name: x for name, x in arrays.items() if name not in unchanged}
        self._what = f"step {record.step}"
        self._write(self.root / str(record.step), own, record)
        self._finishing = threading.Thread(target=self._finish, args=(spare,), daemon=True)
        self._finishing.start()
        if any(map(trees.is_offloaded, own.values())):
            # Orbax writes these from the very memory that the next step is given. A copy would
            # double what was offloaded for being large.
            self.wait()
        return record

    def store_frozen(self, state: State, record: Record) -> None:
        """Writes whatever copies of a record's frozen weights are missing or damaged."""
        if record.frozen:
            arrays = {n: x for n, x in records.stored_arrays(state).items() if n in record.frozen}
            write = functools.partial(self._write_and_wait, arrays=arrays)
            frozen.ensure(self.root, record, self._copies_of(record.frozen), write)

    def _write(
        self, folder: epath.Path, arrays: Mapping[str, jax.Array], record: Record | None = None
    ) -> None:
        import orbax.checkpoint as ocp

        if self._checkpointer is None:
            quiet_abandoned_transfers()
            self._checkpointer = ocp.AsyncCheckpointer(
                ocp.CompositeCheckpointHandler(handler_registry=_handlers()),
                timeout_secs=_TIMEOUT_SECONDS,
            )
        items = {
            records.STATE: ocp.args.PyTreeSave(
                records.nested(arrays), ocdbt_target_data_file_size=_FILE_BYTES
            )
        }
        if record:
            items[records.RECORD] = ocp.args.JsonSave(record.to_json())
        with self._explained():
            self._checkpointer.save(folder, args=ocp.args.Composite(**items))

    def _write_and_wait(self, folder: epath.Path, arrays: Mapping[str, jax.Array]) -> None:
        self._what = "the frozen weights"
        self._write(folder, arrays)
        with self._explained():
            try:
                self._checkpointer.wait_until_finished()
            except Exception as error:
                self._failure = error
                raise

    def _finish(self, spare: Collection[int | None] | None) -> None:
        try:
            self._checkpointer.wait_until_finished()
            attempts.report(attempts.Event.SAVED)
            if hosts.is_lead() and spare is not None:
                steps.prune(self.root, self._keep, spare)
                frozen.prune(self.root)
        except Exception as error:
            self._failure = error

    def check(self) -> None:
        """Raises if the save in progress has failed. Does not wait."""
        if self._failure:
            with self._explained():
                raise self._failure

    def wait(self) -> None:
        if self._finishing:
            with doing(Doing.SAVING):
                self._finishing.join()
        self.check()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if self._finishing:
            # After a failure on one host, the others may never finish their part of the save.
            self._finishing.join(_GRACE_SECONDS if failure and hosts.count() > 1 else None)
        is_busy = self._finishing and self._finishing.is_alive()
        if self._checkpointer is not None and not (self._failure or is_busy):
            try:
                with self._explained():
                    self._checkpointer.close()
            except RunError:
                if failure is None:  # Otherwise it would hide the cause.
                    raise

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, RunError):
            raise
        except Exception as error:
            raise RunError(
                f"Saving {self._what} to {self.root} failed: {_cause(error)}. The older "
                "checkpoints are intact. Fix the cause and run the same command again."
            ) from error


def _handlers() -> Any:
    import orbax.checkpoint as ocp

    # By default each replica writes a slice of a replicated array. Orbax compiles a program for
    # each array and device to cut it, which stalls the loop for far longer than it saves.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    registry = ocp.DefaultCheckpointHandlerRegistry()
    state = ocp.PyTreeCheckpointHandler(
        type_handler_registry=types,
        use_compression=False,  # It takes 1.7 times as long, to save 7% of the bytes.
        enable_pinned_host_transfer=False,  # That pool has a fixed size, which a state can exceed.
    )
    registry.add(records.STATE, ocp.args.PyTreeSave, state)
    registry.add(records.RECORD, ocp.args.JsonSave, ocp.JsonCheckpointHandler())
    return registry


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    # TensorStore buries the system's error in a long trail of context.
    code = re.search(r"(?:os_error_code='|OS error )(\d+)", str(error))
    return os.strerror(int(code[1])) if code else f"{type(error).__name__}: {error!s:.1000}"
