"""Reuses a compiled function when a new trace of it comes to the very same program."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax

from meshfit.trees import PyTree


def digest(lowered: jax.stages.Lowered) -> bytes | None:
    """Equal for programs that compute the same. None for one whose text does not show all that it
    does: it calls back into Python, or JAX has been told to pass constants as arguments."""
    text = lowered.as_text()
    if "callback" in text or jax.config.values.get("jax_use_simplified_jaxpr_constants"):
        return None
    return hashlib.sha256(text.encode()).digest()


class CompiledFunctions:
    """The last function that was compiled for each purpose. It outlives the traces."""

    def __init__(self, check: Callable[[jax.stages.Traced], None] | None = None) -> None:
        """`check` is shown each trace before it first runs."""
        self._check = check
        self._last: dict[tuple[Any, ...], tuple[bytes | None, Any]] = {}

    def reusing(self, purpose: tuple[Any, ...], function: Any) -> Callable[..., tuple[Any, PyTree]]:
        """`function`, which is jitted and gives (state, result), or an earlier one like it.

        `purpose` must hold whatever else it is compiled for, such as the devices.
        """
        chosen: list[Any] = []

        def call(*arguments: Any) -> tuple[Any, PyTree]:
            if not chosen:
                # JAX logs "Compiling" when it lowers, which this time may lead to nothing.
                with jax.log_compiles(jax.log_compiles.value and purpose not in self._last):
                    lowered = function.lower(*arguments)
                if arguments and self._check:
                    # A plug-in's strategy need only give something that has `lower`.
                    jitted = function if hasattr(function, "trace") else jax.jit(function)
                    self._check(jitted.trace(*arguments))
                new = digest(lowered), function
                if new[0] is None or new[0] != self._last.get(purpose, (None,))[0]:
                    self._last[purpose] = new
                # The result's tree holds the metrics' names and host functions, which may be new.
                chosen.extend((self._last[purpose][1], jax.tree.structure(lowered.out_info[1])))
            state, result = chosen[0](*arguments)
            return state, jax.tree.unflatten(chosen[1], jax.tree.leaves(result))

        return call
