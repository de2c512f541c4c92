"""Ends a run that cannot end itself: one that has stalled, or does not get to its SIGTERM.

First it cuts the main thread's wait short, which leaves room for a save. Failing that, it exits.
"""

import contextlib
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import NoReturn, cast

from jax.experimental import multihost_utils

from meshfit.cluster import activity, failures, hosts
from meshfit.cluster.activity import CutShort, Doing
from meshfit.cluster.heartbeat import Heartbeat
from meshfit.console import say
from meshfit.engine.engine import Engine
from meshfit.errors import RunError, some_of
from meshfit.loop.interrupts import Interrupts, Preempted

_WARNING_SECONDS = 60
# After SIGTERM the run has the first of these to stop by itself. The others follow the cut.
_PATIENCE_SECONDS, _MEETING_SECONDS, _LAST_SECONDS = 15, 6, 10
# Devices count as hung after so many times their longest wait so far. A first step, which may
# compile too, has nothing to be compared with.
_LONGEST_WAITS, _FIRST_STEP_SECONDS = 5, 1800
_WAITS = (Doing.DATA, Doing.DEVICES, Doing.HOSTS, Doing.OWN_LOOP)


class Watchdog:
    def __init__(
        self,
        interrupts: Interrupts,
        heartbeat: Heartbeat | None,
        nodes: list[str],
        engine: Engine,
    ) -> None:
        self._outcome = "The steps since the last checkpoint could not be saved."
        self._interrupts, self._heartbeat, self._nodes = interrupts, heartbeat, nodes
        self._stall_seconds, self._has_workdir = engine.config.stall_seconds, bool(engine.workdir)
        self._is_saved = False
        self._activity, self._done = activity.own(), threading.Event()
        self._is_armed, self._has_met = True, heartbeat is None
        self._warned: set[Doing] = set()
        self._stall = ""
        self._activity.longest_wait = None

    def note_saved(self, outcome: str) -> None:
        self._outcome, self._is_saved = outcome, self._has_workdir

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="meshfit-watchdog", daemon=True)
        thread.start()
        try:
            yield
        except CutShort:
            if not self._has_met:
                thread.join()  # It ends every host at about the same time.
            if self._stall:
                raise RunError(self._message()) from None
            say(self._message())
            raise Preempted(self._is_saved) from None
        finally:
            self.disarm()
            self._done.set()
            thread.join()

    def disarm(self) -> None:
        """From here on the main thread is not cut short."""
        self._is_armed = self._activity.wants_cut = False

    def meet(self, step: int) -> bool:
        """After a cut, whether every host stands at `step` with devices that answer."""
        if self._heartbeat and hosts.meet(f"{self._heartbeat.folder}/{step}", _MEETING_SECONDS):
            multihost_utils.sync_global_devices("meshfit")
            self._has_met = True
        return self._has_met

    def _message(self) -> str:
        cause = self._stall or "Stopped for SIGTERM, without waiting any longer."
        return f"{cause} {self._outcome} Run the same command again to resume."

    def _run(self) -> None:
        while not self._done.wait(0.25):
            if self._interrupts.has_sigterm_come():
                self._announce("")
            elif stall := self._find_stall():
                self._announce(stall)
            elif self._heartbeat and (stall := self._heartbeat.read("ending")) is not None:
                self._stall = stall
            else:
                continue
            self._end()

    def _announce(self, stall: str) -> None:
        self._stall = stall
        if self._heartbeat:
            self._heartbeat.write("ending", stall)

    def _end(self) -> None:
        cut_at = time.monotonic() + (0 if self._stall else _PATIENCE_SECONDS)
        deadline, has_asked = cut_at + _LAST_SECONDS, False
        while not self._done.wait(0.1):
            now, own = time.monotonic(), self._activity
            if own.now()[0] is Doing.SAVING or (not self._stall and self._is_getting_on()):
                cut_at = cut_at if has_asked else max(cut_at, now + _PATIENCE_SECONDS / 3)
                deadline = max(deadline, max(now, cut_at) + _LAST_SECONDS)
            elif now > deadline:
                self._exit()
            elif now > cut_at and self._is_armed and (own.wants_cut or not has_asked):
                own.wants_cut = has_asked = True
                self._interrupts.break_in()

    def _is_getting_on(self) -> bool:
        """Whether some host's devices are at work that is likely to end, and none lacks data."""
        longest = self._activity.longest_wait
        limit = _FIRST_STEP_SECONDS if longest is None else _LONGEST_WAITS * longest
        everyone = [
            self._activity.now(),
            *(self._heartbeat.last_heard() if self._heartbeat else ()),
        ]
        if any(kind == Doing.DATA and seconds > _PATIENCE_SECONDS for kind, seconds in everyone):
            return False
        limits = {
            Doing.DEVICES: limit,
            Doing.COMPILING: _FIRST_STEP_SECONDS,
            Doing.SAVING: math.inf,
        }
        return any(seconds < limits.get(Doing(kind), 0) for kind, seconds in everyone)

    def _exit(self) -> NoReturn:
        doing = "" if self._stall else f" This host was {self._activity.now()[0]}."
        print(f"meshfit: error: {self._message()}{doing}", file=sys.stderr, flush=True)
        status = 1 if self._stall else cast(int, Preempted(self._is_saved).code)
        if self._heartbeat:
            failures.leave(status, patience=2)
        os._exit(status)

    def _find_stall(self) -> str | None:
        """Describes a stall that is to end the run. Without `stall_seconds`, it warns instead."""
        kind, seconds = own = self._activity.now()
        limit = self._stall_seconds or _WARNING_SECONDS
        # A loop of the user's own may rightly take long, unless they have said otherwise.
        is_excused = kind in self._warned or (kind is Doing.OWN_LOOP and not self._stall_seconds)
        if kind not in _WAITS or seconds < limit or is_excused:
            return None
        everyone = self._heartbeat.listen() if self._heartbeat else [own]
        # One host that compiles, saves or runs a callback keeps the others waiting rightly.
        if any(x and (x[0] not in _WAITS or x[1] < limit) for x in everyone):
            return None
        causes = [
            host for host, x in enumerate(everyone) if not x or x[0] in (Doing.DATA, Doing.OWN_LOOP)
        ]
        stall = "The run has stalled: " + some_of(
            f"host {host} ({self._nodes[host]}) "
            + (f"has been {x[0]} for {x[1]:.0f} s" if (x := everyone[host]) else "is silent")
            for host in causes or range(len(everyone))
        )
        if self._stall_seconds:
            return f"{stall}, with stall_seconds={limit:g}."
        self._warned.add(kind)
        if hosts.is_lead():
            warnings.warn(f"{stall}. To end such a run, set stall_seconds.", stacklevel=1)
        return None
