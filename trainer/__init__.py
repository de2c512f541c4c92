"""Train Flax models on any devices, with the same result, and never lose a run."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from meshfit import callbacks, data, layers, metrics, strategies
    from meshfit.cluster.joining import initialize
    from meshfit.configs import default_config, load_config
    from meshfit.errors import RunError, UsageError
    from meshfit.loop.interrupts import Preempted
    from meshfit.loop.run import Callback, Run
    from meshfit.metrics.mean import Mean
    from meshfit.model.context import Context
    from meshfit.model.linen.bridge import from_linen
    from meshfit.pretrained.published import from_hub
    from meshfit.reporting.writers import Writer
    from meshfit.step.phases import Phase
    from meshfit.trainer import Trainer, debug, plan, verify
    from meshfit.weights.reading import read_weights

__all__ = [
    "Callback",
    "Context",
    "Mean",
    "Phase",
    "Preempted",
    "Run",
    "RunError",
    "Trainer",
    "UsageError",
    "Writer",
    "callbacks",
    "data",
    "debug",
    "default_config",
    "from_hub",
    "from_linen",
    "initialize",
    "layers",
    "load_config",
    "metrics",
    "plan",
    "read_weights",
    "strategies",
    "verify",
]

# Imported on first use, so that `meshfit launch` and `meshfit --help` need not load JAX.
_MODULES = {
    "Callback": "loop.run",
    "Context": "model.context",
    "Mean": "metrics.mean",
    "Phase": "step.phases",
    "Preempted": "loop.interrupts",
    "Run": "loop.run",
    "RunError": "errors",
    "Trainer": "trainer",
    "UsageError": "errors",
    "Writer": "reporting.writers",
    "debug": "trainer",
    "default_config": "configs",
    "from_hub": "pretrained.published",
    "from_linen": "model.linen.bridge",
    "initialize": "cluster.joining",
    "load_config": "configs",
    "plan": "trainer",
    "read_weights": "weights.reading",
    "verify": "trainer",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"meshfit.{_MODULES[name]}"), name)
    if name in (*__all__, "configs"):
        return importlib.import_module(f"meshfit.{name}")
    raise AttributeError(f"module 'meshfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
