"""The training state."""

import dataclasses
from typing import Any

import jax

from meshfit import trees


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """Everything that training changes, as global arrays. The same under every strategy."""

    step: jax.Array  # Batches done.
    params: Any  # Nested dicts, frozen parameters included.
    variables: Any  # Batch statistics and every other variable of the model.
    opt_state: Any
    ema: Any  # The moving average of the trained parameters, or None.
    skipped: jax.Array  # Steps left out for a non-finite loss or gradient.
    halted: jax.Array  # Set by the guard; from then on no step has any effect.
    # The batch statistics that go with `ema`, or with a schedule-free optimizer's own weights.
    ema_variables: Any = None

    def model_arrays(self) -> dict[str, jax.Array]:
        return trees.named(self.params) | trees.named(self.variables)
