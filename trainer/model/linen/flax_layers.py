"""The ways in which a Linen module is told whether it is training."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import linen as nn

from meshfit.model import lora
from meshfit.model import policy as policies

Path = tuple[str, ...]


@dataclasses.dataclass
class DenseLayers:
    """Those that the calls of one module have shown."""

    matrices: dict[Path, lora.Matrix] = dataclasses.field(default_factory=dict)
    # The scale of each one's adapter, if it has one.
    scales: dict[Path, float] = dataclasses.field(default_factory=dict)
    _normalising: int = 0

    def around(self, module: Any, run: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of `run`, the `__call__` of `module`."""
        if isinstance(module, nn.WeightNorm | nn.SpectralNorm):
            return functools.partial(self._normalised, run)
        if not isinstance(module, nn.Dense | nn.DenseGeneral):
            return run
        is_plain = not (module.dot_general_cls or getattr(module, "batch_dims", ()))
        if module.is_initializing() and is_plain and not self._normalising:
            axes = np.size(getattr(module, "axis", -1)), np.size(module.features)
            self.matrices[module.path] = lora.Matrix(*axes)
        if module.path not in self.scales or not module.has_variable("params", lora.DOWN):
            return run
        adapter = [module.get_variable("params", name) for name in (lora.DOWN, lora.UP)]
        return lambda *args, **kwargs: lora.run_adapted(
            module, adapter, self.scales[module.path], lambda: run(*args, **kwargs)
        )

    def _normalised(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._normalising += 1
        try:
            return run(*args, **kwargs)
        finally:
            self._normalising -= 1


# Arguments that tell a Linen module its mode, and the value that means "training".
_LAYER_FLAGS = ("deterministic", "use_running_average")
_MODE_FLAGS = dict.fromkeys(("train", "training", "is_training"), True) | dict.fromkeys(
    _LAYER_FLAGS, False
)


def with_mode(
    module: nn.Module, method: Any, args: Any, kwargs: dict[str, Any], training: bool
) -> dict[str, Any]:
    function = getattr(type(module), method) if isinstance(method, str) else method
    names = list(inspect.signature(getattr(function, "__func__", function)).parameters)
    left_out = [
        n for n in names[1 + len(args) :] if n in _MODE_FLAGS and vars(module).get(n) is None
    ]
    return {name: _MODE_FLAGS[name] == training for name in left_out} | kwargs


def in_eval_mode(module: nn.Module) -> nn.Module:
    """For a module whose mode is a field, which its own random layers go by."""
    fields: dict[str, Any] = {
        name: not on for name, on in _MODE_FLAGS.items() if vars(module).get(name) is on
    }
    return module.clone(**fields) if fields else module


def _note_dropout(is_on: bool) -> None:
    if policy := policies.active.get():
        policy.findings.dropouts.append(is_on)


def for_layer(module: nn.Module, args: Any, kwargs: Any, is_eval: bool) -> tuple[Any, Any, Any]:
    """The arguments and attributes that fill in a Flax layer's mode, and enforce eval mode."""
    for flag in _LAYER_FLAGS:
        if flag in vars(module) and type(module).__module__.startswith("flax."):
            call = inspect.signature(type(module).__call__).bind(module, *args, **kwargs)
            unset = call.arguments.get(flag) is None and getattr(module, flag) is None
            if isinstance(module, nn.Dropout) and module.rate and not is_eval:
                _note_dropout(not (call.arguments.get(flag) or getattr(module, flag)))
            if unset or is_eval:
                call.arguments.pop(flag, None)
                return call.args[1:], call.kwargs, {flag: is_eval}
    return args, kwargs, {}
