"""Records a profiler trace over a window of steps."""

import tempfile
import time
from pathlib import Path

import jax
from etils import epath

from meshfit.cluster import hosts
from meshfit.console import notice
from meshfit.loop.run import Callback, Run
from meshfit.store import store_of


class Profiling(Callback):
    """Each host records on its own disk. JAX refuses a folder that holds another host's trace, and
    has a client of its own for buckets."""

    def __init__(self, folder: epath.Path, start: int, steps: int) -> None:
        self._folder, self._start, self._end = folder / "plugins" / "profile", start, start + steps
        self._local: tempfile.TemporaryDirectory[str] | None = None

    def next_step(self, run: Run) -> int | None:
        # One step per call inside the window, so that each gets a mark of its own.
        return max(self._start, run.step + 1) if run.step < self._end else None

    def on_start(self, run: Run) -> None:
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if run.step >= self._end:
            self.close()
        elif run.step >= self._start and not self._local:
            self._session = self._folder / hosts.exchange(time.strftime("%Y_%m_%d_%H_%M_%S"))[0]
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the loop that is being measured.
            local = tempfile.TemporaryDirectory(prefix="meshfit-")
            jax.profiler.start_trace(
                local.name, create_perfetto_trace=True, profiler_options=options
            )
            self._local = local

    def close(self) -> None:
        local, self._local = self._local, None
        if local:
            jax.profiler.stop_trace()
            prefix = "" if hosts.is_lead() else f"host{jax.process_index()}-"
            with local:
                for file in Path(local.name).glob("plugins/profile/*/*"):
                    store_of(self._folder).upload(file, self._session / f"{prefix}{file.name}")
            notice(f"Wrote a profile to {self._folder}.")
