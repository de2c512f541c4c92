"""Reads and transforms examples, in parallel if asked."""

import collections
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, Generic, TypeVar

from meshfit.data.batched import read_many
from meshfit.data.fields import where
from meshfit.data.keeping import kept_fields
from meshfit.data.sources import Source
from meshfit.errors import UsageError
from meshfit.trees import Example

T = TypeVar("T")
R = TypeVar("R")
# A position, the index that it maps to, and the raw example if a stream has given it already.
Job = tuple[int, int, Example]


class Pool(Generic[T, R]):
    """Runs `function` on `count` threads or processes. With none, the caller does the work."""

    def __init__(self, function: Callable[[T], R], count: int, processes: bool) -> None:
        self.count, self._function = count, function
        self._pool: Any = None
        if count and processes:
            import loky  # Unlike multiprocessing, it takes lambdas and needs no __main__ guard.

            self._pool = loky.ProcessPoolExecutor(
                count,
                initializer=_start_process,
                initargs=(loky.wrap_non_picklable_objects(function), os.getpid()),
                # A worker that opened an accelerator would take memory from the run.
                env={"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            )
        elif count:
            self._pool = ThreadPool(count)  # An executor's threads would be waited for at the exit.

    def submit(self, task: T) -> Callable[[], R]:
        """Starts on `task`, and returns a function that waits for the result."""
        if isinstance(self._pool, ThreadPool):
            return self._pool.apply_async(self._function, (task,)).get
        if self._pool:
            return self._pool.submit(_call_in_process, task).result
        return functools.partial(self._function, task)

    def map(self, tasks: Iterable[T]) -> Iterator[R]:
        """The results in order. Tasks are taken only as fast as the workers need them."""
        return in_order(map(self.submit, tasks), self.count)

    def close(self) -> None:
        """Ends the workers, without waiting for one that hangs."""
        if isinstance(self._pool, ThreadPool):
            self._pool.terminate()
        elif self._pool:
            self._pool.shutdown(kill_workers=True)


def in_order(started: Iterable[Callable[[], R]], ahead: int) -> Iterator[R]:
    """Waits for each of `started` in turn, once `ahead` more have been started."""
    waiting: collections.deque[Callable[[], R]] = collections.deque()
    for result in started:
        waiting.append(result)
        if len(waiting) > ahead:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()


class Workers(Pool[Sequence[Job], list[Example]]):
    """A pool that makes the examples of jobs. With `keep`, each is paired with those fields."""

    def __init__(
        self,
        source: Source,
        split: str,
        seed: int,
        count: int = 0,
        processes: bool = False,
        keep: Sequence[str] = (),
    ) -> None:
        super().__init__(functools.partial(_prepare, source, split, seed, keep), count, processes)

    def start(self, jobs: Sequence[Job]) -> Callable[[], list[Example]]:
        """Shares `jobs` among the workers, and returns a function that waits for the examples."""
        size = -(-len(jobs) // max(self.count, 1)) or 1
        parts = [self.submit(jobs[i : i + size]) for i in range(0, len(jobs), size)]
        return lambda: [example for part in parts for example in part()]

    def prepare(self, jobs: Sequence[Job]) -> list[Example]:
        return self.start(jobs)()


def _prepare(
    source: Source, split: str, seed: int, keep: Sequence[str], jobs: Sequence[Job]
) -> list[Example]:
    def failure(index: int, error: Exception) -> UsageError:
        return UsageError(
            f"{where(split, None, source.label(index))}: reading or transforming the example "
            f"raised {type(error).__name__}: {error}"
        )

    unread = [] if source.is_stream else [index for _, index, raw in jobs if raw is None]
    try:
        fresh = iter(read_many(source.raw, unread))
    except Exception as error:
        for index in unread:  # One at a time, to name it.
            try:
                source.raw[index]
            except Exception as own:
                raise failure(index, own) from own
        raise failure(unread[0], error) from error
    examples = []
    for position, index, raw in jobs:
        raw = next(fresh, None) if raw is None else raw
        try:
            example = source.transformed(raw, seed, position)
        except Exception as error:
            raise failure(index, error) from error
        if keep:
            example = example, kept_fields(keep, source, split, index, raw, example)
        examples.append(example)
    return examples


_in_this_process: list[Callable[[Any], Any]] = []


def _start_process(function: Callable[[Any], Any], parent: int) -> None:
    _in_this_process.append(function)
    # Schedulers signal the whole group. The run needs its workers until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def _call_in_process(task: object) -> object:
    return _in_this_process[0](task)
