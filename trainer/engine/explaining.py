"""Turns JAX's errors into ones that give the way out."""

import contextlib
from collections.abc import Iterator

import jax
from ml_collections import ConfigDict

from meshfit.cluster import hardware
from meshfit.errors import RunError, UsageError, outages_explained


@contextlib.contextmanager
def explained(config: ConfigDict) -> Iterator[None]:
    try:
        with outages_explained("The object store"):
            yield
    except jax.errors.UnexpectedTracerError as error:
        raise UsageError(
            "An array made in make_model or loss was kept outside the model's attributes, in "
            "a closure or on the trainer. Those methods are traced: store it in an "
            "nnx.Variable, or compute it with NumPy."
        ) from error
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise RunError(_out_of_memory_message(config, error)) from error


def _out_of_memory_message(config: ConfigDict, error: BaseException) -> str:
    return (
        f"Out of memory ({str(error).splitlines()[0]:.200}). To hold fewer activations, raise "
        f"microbatches (now {config.microbatches}), set remat, or set precision='bfloat16'. To "
        f"hold less state, set strategy.name='fsdp' (now {config.strategy.name!r}) or add devices. "
        "`meshfit plan` shows what fits."
    )
