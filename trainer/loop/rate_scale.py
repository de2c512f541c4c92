"""`run.learning_rate_scale`, which every host must hold at the same value."""

from collections.abc import Sequence

import jax
import numpy as np

from meshfit.configs.values import number, read_argument
from meshfit.engine.engine import Engine
from meshfit.errors import RunError
from meshfit.step import wrapped

# Each [step, value] that a host has set since the hosts last met.
Settings = list[list[float]]


class RateScale:
    """The state's `learning_rate_scale`, with a copy on the host so that reading it never waits."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.value = float(jax.device_get(engine.progress.state.learning_rate_scale))
        self.settings: Settings = []

    def set(self, value: float | jax.Array | np.ndarray) -> None:
        given = (
            value.item() if isinstance(value, jax.Array | np.ndarray) and not value.ndim else value
        )
        value = float(read_argument("run.learning_rate_scale", given, number(zero=True)))
        if value != self.value:
            wrapped.require_scalable(self._engine.progress.state.opt_state)
            self._engine.set_learning_rate_scale(value)
            self.value = value
            self.settings.append([self._engine.step, value])

    def agree(self, by_host: Sequence[Settings]) -> None:
        """Takes on what only some hosts have set, unless steps have been taken with it."""
        step = self._engine.step
        used = [[x for x in settings if x[0] < step] for settings in by_host]
        wanted = {settings[-1][1] for settings in by_host if settings and settings[-1][0] == step}
        if any(each != used[0] for each in used) or len(wanted) > 1:
            raise RunError(
                "The hosts set run.learning_rate_scale differently, so nothing since the last "
                "checkpoint is kept. Set it on every host, at the same step and to the same value."
            )
        if wanted:
            self.set(wanted.pop())
        self.settings = []
