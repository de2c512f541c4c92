"""Tracks what each thread is waiting for, so that the watchdog can see a stall and interrupt it."""

import enum
import threading
import time


class Doing(enum.StrEnum):
    OWN_CODE = "running its own code"
    OWN_LOOP = "waiting for the next call of train_on"
    DATA = "waiting for data"
    HOSTS = "waiting for the other hosts"
    DEVICES = "waiting for its devices"
    COMPILING = "compiling"
    SAVING = "saving"


BUSY = (Doing.DEVICES, Doing.COMPILING, Doing.SAVING)


class CutShort(BaseException):
    """Interrupts a stalled wait. Not an `Exception`, so that the user's code cannot swallow it."""


class Activity:
    """One thread's stack of what it is doing. `with activity(kind):` pushes onto it."""

    def __init__(self) -> None:
        self._stack = [(Doing.OWN_CODE, 0.0)]
        self.wants_cut = False
        self.longest_wait: float | None = None  # For a call of training steps, in seconds.

    def __call__(self, kind: Doing) -> "Activity":
        self._next = kind
        return self

    def __enter__(self) -> None:
        self._stack.append((self._next, time.monotonic()))

    def __exit__(self, *_: object) -> None:
        self._stack.pop()
        if self._stack[-1][0] is Doing.OWN_LOOP:  # The user's loop has just got something done.
            self._stack[-1] = Doing.OWN_LOOP, time.monotonic()

    def now(self) -> tuple[Doing, float]:
        """What the thread is doing, and for how many seconds. A save outranks what is inside it."""
        stack = list(self._stack)
        kind, since = next((x for x in stack if x[0] is Doing.SAVING), stack[-1])
        return kind, time.monotonic() - since

    @property
    def can_be_cut(self) -> bool:
        """Whether it is safe to interrupt the thread: not while state is changed or written."""
        return not any(kind in BUSY for kind, _ in self._stack)

    def cut_if_wanted(self) -> None:
        if self.wants_cut and self.can_be_cut:
            self.wants_cut = False
            raise CutShort


_threads = threading.local()


def own() -> Activity:
    """The current thread's `Activity`."""
    if not hasattr(_threads, "activity"):
        _threads.activity = Activity()
    return _threads.activity


def doing(kind: Doing) -> Activity:
    return own()(kind)
