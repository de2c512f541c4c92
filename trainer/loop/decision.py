"""Whether to stop or save. What happens on one host becomes a decision of all."""

import time

from meshfit.cluster import hosts
from meshfit.loop.interrupts import Interrupts
from meshfit.loop.rate_scale import RateScale

_SECONDS_BETWEEN_EXCHANGES = 0.5


class Decision:
    """Whether a run is to stop or to save. Its attributes are the same on every host."""

    def __init__(
        self, interrupts: Interrupts, save_every_seconds: float | None, rate_scale: RateScale
    ) -> None:
        self.rate_scale = rate_scale
        self.signal, self.seconds_since_signal = 0, 0.0
        self.is_stopped = False
        self.is_time_to_save = False
        self._interrupts, self._save_every = interrupts, save_every_seconds
        self._wants_stop = False
        self._calls, self._calls_between = 0, 1
        self._saved_at = self._exchanged_at = time.monotonic()

    def ask_to_stop(self) -> None:
        self._wants_stop = True
        self.is_stopped |= hosts.count() == 1

    def restart_pace(self) -> None:
        """Has the hosts meet after the next call, since calls may now take much longer."""
        self._calls_between = 1

    def note_saved(self) -> None:
        self.is_time_to_save, self._saved_at = False, time.monotonic()

    def after_call(self, is_settled: bool) -> None:
        """Has the hosts agree now and then, and whenever they wait for the devices anyway."""
        self._calls += 1
        if is_settled or hosts.count() == 1 or self._calls >= self._calls_between:
            self.agree()

    def agree(self) -> None:
        now = time.monotonic()
        save = bool(self._save_every and now - self._saved_at >= self._save_every)
        own = (self._interrupts.signal, self._wants_stop, save, now - self._exchanged_at)
        answers = hosts.exchange((*own, self.rate_scale.settings))
        signals, stops, saves, seconds, settings = zip(*answers, strict=True)
        self.rate_scale.agree(settings)
        self.seconds_since_signal += max(seconds) if self.signal else 0
        self.signal, self.is_stopped = max(signals), any(stops)
        self.is_time_to_save |= any(saves)
        # Hosts must meet after the same number of calls, so the next gap comes from shared figures.
        fitting = int(self._calls * _SECONDS_BETWEEN_EXCHANGES / max(*seconds, 1e-6))
        self._calls_between = max(1, min(fitting, 2 * self._calls_between))
        self._calls, self._exchanged_at = 0, now
