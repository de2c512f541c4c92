"""Reads and transforms examples, in parallel if asked."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from meshfit.data.fields import where
from meshfit.data.sources import Source
from meshfit.errors import UsageError
from meshfit.trees import Example

# A position, the index that it maps to, and the raw example if it has been read already.
Job = tuple[int, int, Example]


def _prepare(source: Source, split: str, seed: int, jobs: Sequence[Job]) -> list[Example]:
    examples = []
    for position, index, raw in jobs:
        try:
            example = raw if source.is_stream else source.raw[index]
            examples.append(source.transformed(example, seed, position))
        except Exception as error:
            raise UsageError(
                f"{where(split, None, source.label(index))}: reading or transforming the example "
                f"raised {type(error).__name__}: {error}"
            ) from error
    return examples


class Workers:
    """A pool of `count` threads or processes. With none, the caller's thread does the work."""

    def __init__(self, source: Source, split: str, seed: int, count: int, processes: bool) -> None:
        self._count = count
        self._prepare: Callable[..., list[Example]] = functools.partial(
            _prepare, source, split, seed
        )
        self._pool: Any = None
        if count and processes:
            import loky  # Unlike multiprocessing, it takes lambdas and needs no __main__ guard.

            self._pool = loky.ProcessPoolExecutor(
                count,
                initializer=_start_process,
                initargs=(loky.wrap_non_picklable_objects(self._prepare), os.getpid()),
                # A worker that opened an accelerator would take memory from the run.
                env={"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            )
            self._prepare = _prepare_in_process
        elif count:
            self._pool = ThreadPool(count)  # An executor's threads would be waited for at the exit.

    def prepare(self, jobs: Sequence[Job]) -> list[Example]:
        if not (self._pool and jobs):
            return self._prepare(jobs) if jobs else []
        size = -(-len(jobs) // (2 * self._count))
        parts = self._pool.map(
            self._prepare, [jobs[i : i + size] for i in range(0, len(jobs), size)]
        )
        return [example for part in parts for example in part]

    def close(self) -> None:
        """Ends the workers, without waiting for one whose source hangs."""
        if isinstance(self._pool, ThreadPool):
            self._pool.terminate()
        elif self._pool:
            self._pool.shutdown(kill_workers=True)


_in_this_process: list[Callable[..., list[Example]]] = []


def _start_process(prepare: Callable[..., list[Example]], parent: int) -> None:
    _in_this_process.append(prepare)
    # Schedulers signal the whole group. The run needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _prepare_in_process(jobs: Sequence[Job]) -> list[Example]:
    return _in_this_process[0](jobs)
