"""Takes the config of a checkpoint from the checkpoint itself."""

from collections.abc import Callable, Collection

import jax
from ml_collections import ConfigDict

from meshfit.checkpoints import steps
from meshfit.checkpoints.record import DamageError, read_record
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.configs import roles, stored
from meshfit.configs.keys import KEYS
from meshfit.configs.validation import auto_keys, complete, validate
from meshfit.console import notice
from meshfit.strategies.arrangements import Widths
from meshfit.strategies.registry import LEANEST
from meshfit.trees import Json


def config_at(workdir: Workdir, which: int | str) -> Json | None:
    """The saved config of a step: "latest", "best" or a number. None if it has no sound record."""

    def read() -> Json | None:
        root = workdir.checkpoints
        if which == "latest":
            return record.config if (record := steps.newest_record(root)) else None
        try:
            return read_record(root / str(steps.find_step(root, which))).config
        except DamageError:
            return None  # Restoring it will say so.

    return hosts.from_lead(read)


def as_it_was(
    saved: Json, config: ConfigDict, is_taken: Callable[[str], bool], overridden: Collection[str]
) -> ConfigDict:
    """A copy of `config` in which each key that `is_taken` is as `saved`, unless `overridden`."""
    known = stored.flat_values(saved).keys() | KEYS.keys()
    taken = {
        key: pair
        for key, pair in stored.differences(stored.to_json(validate(config)), saved).items()
        if is_taken(key) and key in known and not roles.is_under(key, *overridden)
    }
    result = complete(config)
    stored.take_keys(result, saved, taken)
    # An option that the checkpoint's optimizer did not have may add arrays to its state.
    for name in set(config.optimizer.options) - set(saved["optimizer"]["options"]):
        if not roles.is_under(f"optimizer.options.{name}", *overridden):
            del result.optimizer.options[name]
    if taken:
        values = ", ".join(f"{key}={value!r}" for key, (_, value) in taken.items())
        notice(f"Taken from the run, in place of the config file's: {values}.")
    return result


def for_these_devices(config: ConfigDict, workdir: Workdir) -> ConfigDict:
    """Points a saved config at where its run is now, and at the devices of this process."""
    config.workdir = str(workdir.path)
    options = config.strategy
    options.devices = ()
    if options.name == "auto":
        options.name = LEANEST
    if "microbatches" in auto_keys(config):  # Evaluation reads as many rows at once as trained.
        config.microbatches = (workdir.last_start().get("auto") or {}).get("microbatches", 1)
    if "remat" in auto_keys(config):
        config.update(remat=(), remat_policy=None, offload=())
    if jax.device_count() % Widths.of(options).product:
        options.update(vars(Widths()))
    return config
