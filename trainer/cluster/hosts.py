"""Small messages between hosts, through JAX's coordination service.

They need no device, so they work before the devices are up, from any thread, and without
waiting for the steps in flight.
"""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from meshfit.cluster import activity
from meshfit.errors import RunError, UsageError

T = TypeVar("T")
_channel_numbers: Iterator[object] = itertools.count()


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_lead() -> bool:
    """Whether this is the one host that prints and writes."""
    return count() == 1 or jax.process_index() == 0


def client() -> Any:
    """The client of JAX's coordination service: a key-value store with barriers."""
    import orbax.checkpoint as ocp  # JAX itself does not export its client.

    return ocp.multihost.get_jax_distributed_client()


class Channel:
    """A series of all-gathers of JSON. Hosts must make and use their channels in the same order."""

    def __init__(
        self, cancelled: threading.Event | None = None, place: tuple[int, int] | None = None
    ) -> None:
        """`place` is (this host, hosts), for use before JAX's backends are up."""
        self._host, self._hosts = place or (0 if is_lead() else jax.process_index(), count())
        self._name = f"meshfit/{next(_channel_numbers)}" if self._hosts > 1 else ""
        self._round = 0
        self._cancelled = cancelled

    def exchange(self, value: T) -> list[T]:
        """Returns every host's `value`, which must be JSON-serialisable, in host order."""
        if self._hosts == 1:
            return [value]
        store, self._round = client(), self._round + 1
        key = f"{self._name}/{self._round}"
        if self._host:
            store.key_value_set(f"{key}/{self._host}", json.dumps(value))
            return json.loads(self._wait(f"{key}/all"))
        parts = [json.dumps(value), *(self._wait(f"{key}/{h}") for h in range(1, self._hosts))]
        store.key_value_set(f"{key}/all", everything := f"[{','.join(parts)}]")
        # Everyone has answered in this round, so everyone has read the last.
        store.key_value_delete(f"{self._name}/{self._round - 1}/")
        return json.loads(everything)

    def _wait(self, key: str) -> str:
        # Short waits, so that signals and cancellation are seen. A dead host is JAX's to notice.
        with activity.doing(activity.Doing.HOSTS):
            while not (self._cancelled and self._cancelled.is_set()):
                try:
                    return client().blocking_key_value_get(key, 1000)
                except jax.errors.JaxRuntimeError as error:
                    if not is_timeout(error):
                        raise
        raise RunError("The exchange with the other hosts was cancelled.")


def is_timeout(error: BaseException) -> bool:
    """Whether a wait on the coordination service timed out, which only the error's text shows."""
    return "DEADLINE_EXCEEDED" in str(error)


def exchange(value: T) -> list[T]:
    """Returns every host's `value`, in host order. Every host must call it on its main thread."""
    return (Channel() if count() == 1 else _main_channel()).exchange(value)


@functools.cache
def _main_channel() -> Channel:
    return Channel()


def meet(name: str, seconds: float) -> bool:
    """Whether every host reaches the barrier `name` within `seconds`. If so, it resets the
    channels, so that hosts which were interrupted at different points can exchange again."""
    global _channel_numbers
    try:
        client().wait_at_barrier(name, int(seconds * 1000))
    except jax.errors.JaxRuntimeError:
        return False
    _channel_numbers = (f"{name}/{number}" for number in itertools.count())
    _main_channel.cache_clear()
    return True


def from_lead(function: Callable[[], T]) -> T:
    """Calls `function` on the lead host only. Every host gets its result, or its error."""
    if not is_lead():
        result, kind, message = exchange((None, "", ""))[0]
        if kind:
            raise (UsageError if kind == "usage" else RunError)(message)
        return result  # type: ignore[return-value]
    try:
        value = function()
    except Exception as error:
        exchange((None, "usage" if isinstance(error, UsageError) else "run", str(error)))
        raise
    exchange((value, "", ""))
    return value


@contextlib.contextmanager
def raising_together(kind: type[Exception]) -> Iterator[None]:
    """If the `with` block raises a `kind` on any host, it does so on all of them."""
    message = ""
    try:
        yield
    except kind as error:
        message = str(error)
    if message := next(filter(None, exchange(message)), ""):
        raise kind(message)
