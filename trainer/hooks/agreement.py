"""Turns what happens on one host (a signal, a timer, `run.stop()`) into a decision of all."""

import time

from meshfit.cluster import hosts
from meshfit.interrupts import Interrupts
from meshfit.run import Callback, Run

_SECONDS_BETWEEN_EXCHANGES = 0.5


class Agreement(Callback):
    def __init__(self, interrupts: Interrupts, save_every_seconds: float | None) -> None:
        self._interrupts = interrupts
        self._save_every = save_every_seconds
        self._is_alone = hosts.count() == 1
        self._calls, self._calls_between = 0, 1

    def on_start(self, run: Run) -> None:
        self._exchanged_at = time.monotonic()
        self._agree(run)

    def between_calls(self, run: Run) -> None:
        self._calls += 1
        if self._is_alone or self._calls >= self._calls_between or run._stepper.is_settled:
            self._agree(run)

    def _agree(self, run: Run) -> None:
        now = time.monotonic()
        save = bool(self._save_every and now - run._saved_at >= self._save_every)
        answers = [(self._interrupts.signal, run._wants_stop, save, now - self._exchanged_at)]
        if not self._is_alone:
            answers = hosts.exchange(answers[0])
        signals, stops, saves, seconds = zip(*answers, strict=True)
        run._signal, run._stopped = max(signals), any(stops)
        run._save_now |= any(saves)
        # Hosts must meet after the same number of calls, so the next gap comes from shared figures.
        fitting = int(self._calls * _SECONDS_BETWEEN_EXCHANGES / max(*seconds, 1e-6))
        self._calls_between = max(1, min(fitting, 2 * self._calls_between))
        self._calls, self._exchanged_at = 0, now
