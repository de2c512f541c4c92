"""A config as it stood at one moment."""

import dataclasses
from typing import Any

import jax
from ml_collections import ConfigDict

from meshfit.checkpoints import steps
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import agreement, hosts
from meshfit.configs import stored
from meshfit.configs.defaults import flatten
from meshfit.configs.validation import validate
from meshfit.engine.fingerprints import Fingerprinter
from meshfit.step import aliases
from meshfit.strategies import registry
from meshfit.trees import Json


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A config that has been checked, with the devices and the run directory that it names."""

    config: ConfigDict  # A checked copy.
    saved: Json  # As it is stored.
    devices: list[jax.Device]
    workdir: Workdir | None
    _values: dict[str, Any]

    @classmethod
    def of(cls, given: ConfigDict) -> "Snapshot":
        config = validate(given)
        devices = registry.pick_devices(config.strategy.devices)
        if config.strategy.name != "auto":
            registry.find(config.strategy.name)
        aliases.find_alias(config.optimizer)
        workdir = Workdir(config.workdir) if config.workdir else None
        saved = stored.to_json(config)
        if workdir:
            stored.dump(saved)  # Refuses now what could not be read back.
        return cls(config, saved, devices, workdir, _values(given))

    @property
    def runs(self) -> list[Workdir]:
        """The run that the config names, and then the one that it is forked from."""
        parent = self.config.resume_from and Workdir(steps.locate(self.config.resume_from)[0])
        return [run for run in (self.workdir, parent) if run]

    def require_the_same_on_every_host(self) -> None:
        if hosts.count() > 1:
            values = stored.flat_values(self.saved)
            agreement.require_equal(values, "Start every process with the same config.")

    def changed_keys(self, given: ConfigDict) -> set[str]:
        old, new = self._values, _values(given)
        return {key for key in old | new if old.get(key) != new.get(key)}

    def names_the_run_of(self, given: ConfigDict) -> bool:
        """Whether `given` still has the same `workdir` and `resume_from`."""
        return all(self._values[k] == Fingerprinter()(given[k]) for k in ("workdir", "resume_from"))


def _values(config: ConfigDict) -> dict[str, Any]:
    return {key: Fingerprinter()(value) for key, value in flatten(config)}
