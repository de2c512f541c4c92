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
    learning_rate_scale: jax.Array  # Multiplies every update.
    loss_scale: jax.Array  # Multiplies the loss under `precision="float16"`.
    overflows: jax.Array  # Steps left out because that was too large.
    spikes: jax.Array  # Steps left out by `skip_spikes`.
    remainders: PyTree  # What rounding has left out of the 16-bit weights, or None.
    # The batch statistics that go with `ema`, or with a schedule-free optimizer's own weights.
    ema_variables: PyTree = None
    spike_history: PyTree = None  # The recent gradient norms, while `skip_spikes` is set.

    def model_arrays(self) -> dict[str, jax.Array]:
        """The parameters and the variables, by path."""
        return named(self.params) | named(self.variables)

    @property
    def sound_steps(self) -> jax.Array:
        """The steps that were not left out, which is what schedules count."""
        return self.step - self.skipped - self.overflows - self.spikes
