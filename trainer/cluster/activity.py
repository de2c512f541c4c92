"""What a thread is waiting for, so that another can tell a stall, and when to break in."""

import enum
import threading
import time


class Doing(enum.StrEnum):
    OWN_CODE = "running its own code"
    DATA = "waiting for data"
    HOSTS = "waiting for the other hosts"
    DEVICES = "waiting for its devices"
    COMPILING = "compiling"
    SAVING = "saving"


class CutShort(BaseException):
    """Ends a wait that has gone on too long. No `except Exception` of a user's swallows it."""


class Activity:
    """`with activity(kind):` marks a stretch of its thread's work."""

    def __init__(self) -> None:
        self._stack = [(Doing.OWN_CODE, 0.0)]
        self.wants_cut = False

    def __call__(self, kind: Doing) -> "Activity":
        self._next = kind
        return self

    def __enter__(self) -> None:
        self._stack.append((self._next, time.monotonic()))

    def __exit__(self, *_: object) -> None:
        self._stack.pop()

    def now(self) -> tuple[Doing, float]:
        """And for how many seconds."""
        stack = list(self._stack)
        kind, since = next((x for x in stack if x[0] is Doing.SAVING), stack[-1])
        return kind, time.monotonic() - since

    @property
    def can_be_cut(self) -> bool:
        """Not while the state is being changed or written."""
        return all(kind in (Doing.OWN_CODE, Doing.DATA, Doing.HOSTS) for kind, _ in self._stack)

    def cut_if_wanted(self) -> None:
        if self.wants_cut and self.can_be_cut:
            self.wants_cut = False
            raise CutShort


_threads = threading.local()


def own() -> Activity:
    """This thread's."""
    if not hasattr(_threads, "activity"):
        _threads.activity = Activity()
    return _threads.activity


def doing(kind: Doing) -> Activity:
    return own()(kind)
