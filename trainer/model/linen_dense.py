"""Linen's linear layers, which exist only during a call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import linen as nn

from meshfit.model import lora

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
