"""Warns when a callback changes something that the compiled step has already read."""

import warnings

from meshfit.engine.watch import Watch
from meshfit.errors import some_of
from meshfit.loop.run import Callback, Run


class Staleness(Callback):
    """Looks when a training line is logged, and warns once."""

    def __init__(self, methods: Watch) -> None:
        self._methods, self._has_warned = methods, False

    def between_calls(self, run: Run) -> None:
        if "train" in run.metrics and not self._has_warned and (changed := self._methods.changed()):
            self._has_warned = True
            warnings.warn(
                f"Something behind {some_of(changed, 4)} changed during fit(), but the compiled "
                "step keeps what it first read until the next fit(). To vary a value in a run, "
                "compute it from ctx.step, or keep it in an nnx.Variable that after_update writes.",
                stacklevel=1,
            )
