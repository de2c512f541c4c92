"""Writes checkpoints in the background, and prunes only once the new one is safe."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator

import jax
from etils import epath

from meshfit.checkpoints import record as records
from meshfit.checkpoints import steps
from meshfit.checkpoints.checksums import checksums
from meshfit.checkpoints.record import Record
from meshfit.cluster import hosts
from meshfit.configs.errors import RunError, some_of
from meshfit.state import State


class Saver:
    def __init__(self, root: epath.Path, keep: int | None, trained: Collection[str]) -> None:
        import orbax.checkpoint as ocp

        self._root, self._keep = root, keep
        self._trained = {f"params/{name}" for name in trained}
        self._step = 0
        self._best: int | None = None
        self._checkpointer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.options.AsyncOptions(post_finalization_callback=self._prune),
        )

    def _prune(self) -> None:
        steps.prune(self._root, self._keep, spare=[self._best])

    def save(self, state: State, record: Record, best: int | None) -> None:
        """Returns once `state` has been copied, and may be donated."""
        import orbax.checkpoint as ocp

        self.wait()
        arrays = records.stored_arrays(state)
        sums, not_finite = checksums(arrays)
        if broken := sorted(not_finite & self._trained):
            raise RunError(
                f"At step {record.step} the optimizer had made {some_of(broken)} non-finite, from "
                "finite gradients. It was not saved. Lower optimizer.learning_rate."
            )
        described = {n: records.describe(x) | {"checksum": sums[n]} for n, x in arrays.items()}
        items = {
            records.STATE: ocp.args.StandardSave(records.nested(arrays)),
            records.RECORD: ocp.args.JsonSave(
                dataclasses.replace(record, arrays=described).to_json()
            ),
        }
        self._step, self._best = record.step, best
        folder = self._root / str(record.step)
        with self._explained():
            self._checkpointer.save(folder, args=ocp.args.Composite(**items))

    def check(self) -> None:
        """Raises if the save in progress has failed. Does not wait."""
        with self._explained():
            self._checkpointer.check_for_errors()

    def wait(self) -> None:
        with self._explained():
            self._checkpointer.wait_until_finished()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        # After a failure, the other hosts may never finish their part of a save in progress.
        if failure is None or hosts.count() == 1:
            with contextlib.suppress(*[RunError] * bool(failure)), self._explained():
                self._checkpointer.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:
            raise RunError(
                f"Saving step {self._step} to {self._root} failed: {_cause(error)}. The older "
                "checkpoints are intact. Fix the cause and run the same command again."
            ) from error


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    # TensorStore buries the system's own words in a long trail of context.
    said = re.search(r"OS error[^\]]*", str(error))
    return said[0] if said else f"{type(error).__name__}: {error!s:.300}"
