"""The training state."""

import dataclasses

import jax

from meshfit.trees import PyTree, named


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """Everything that training changes, as global arrays. The same under every strategy."""

    step: jax.Array  # Batches done.
    params: PyTree  # Nested dicts, frozen parameters included.
    variables: PyTree  # Batch statistics and every other variable of the model.
    opt_state: PyTree
    ema: PyTree  # The moving average of the trained parameters, or None.
    skipped: jax.Array  # Steps left out for a non-finite loss or gradient.
    halted: jax.Array  # Set by the non-finite guard; from then on no step has any effect.
    # The batch statistics that go with `ema`, or with a schedule-free optimizer's own weights.
    ema_variables: PyTree = None

    def model_arrays(self) -> dict[str, jax.Array]:
        """The parameters and the variables, by path."""
        return named(self.params) | named(self.variables)
