"""A config as it stood at one moment."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from meshfit.checkpoints.workdir import Workdir
from meshfit.configs import stored
from meshfit.configs.defaults import flatten
from meshfit.configs.validation import validate
from meshfit.engine import fingerprints
from meshfit.step import optimizers
from meshfit.strategies import registry

# Keys that meshfit builds nothing from.
_HARMLESS = (
    "log_every",
    "eval_every",
    "writers",
    "shuffle",
    "steps_per_call",
    "workdir",
    "stall_seconds",
    "trainer",
)
_HARMLESS_SECTIONS = ("checkpoint.", "loader.", "profile.")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    config: ConfigDict  # A checked copy.
    saved: dict[str, Any]  # As JSON.
    devices: list[Any]
    workdir: Workdir | None
    _values: dict[str, Any]

    @classmethod
    def of(cls, given: ConfigDict) -> "Snapshot":
        config = validate(given)
        devices = registry.pick_devices(config.strategy.devices)
        if config.strategy.name != "auto":
            registry.find(config.strategy.name)
        optimizers.find_alias(config.optimizer)
        workdir = Workdir(config.workdir) if config.workdir else None
        saved = stored.to_json(config)
        if workdir:
            stored.dump(saved)  # Refuses now what could not be read back.
        return cls(config, saved, devices, workdir, _values(given))

    def changed_keys(self, given: ConfigDict) -> set[str]:
        old, new = self._values, _values(given)
        return {key for key in old | new if old.get(key) != new.get(key)}

    def is_harmless(self, key: str) -> bool:
        if key in ("steps", "epochs"):
            return self.config.optimizer.schedule == "constant"
        return key in _HARMLESS or key.startswith(_HARMLESS_SECTIONS)


def _values(config: ConfigDict) -> dict[str, Any]:
    return {key: fingerprints.of_value(value) for key, value in flatten(config)}
