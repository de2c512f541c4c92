"""Records a profiler trace over a window of steps."""

import jax
from etils import epath

from meshfit.console import notice
from meshfit.loop.run import Callback, Run


class Profiling(Callback):
    def __init__(self, folder: epath.Path, start: int, steps: int) -> None:
        self._folder, self._start, self._end = folder, start, start + steps
        self._is_on = False

    def next_step(self, run: Run) -> int | None:
        # One step per call inside the window, so that each gets a mark of its own.
        return max(self._start, run.step + 1) if run.step < self._end else None

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step >= self._end:
            self.close()
        elif run.step >= self._start and not self._is_on:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the loop that is being measured.
            jax.profiler.start_trace(
                str(self._folder), create_perfetto_trace=True, profiler_options=options
            )
            self._is_on = True

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
            notice(f"Wrote a profile to {self._folder / 'plugins' / 'profile'}.")
