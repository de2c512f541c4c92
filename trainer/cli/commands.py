"""What each command does. Each returns its exit status, and imports only what it needs."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

import meshfit
from meshfit.cluster.launch import run_job
from meshfit.configs import roles
from meshfit.configs.overrides import apply_override, parse_value
from meshfit.configs.validation import read_key
from meshfit.console import say
from meshfit.errors import UsageError

if TYPE_CHECKING:
    from meshfit.trainer import Trainer
    from meshfit.trees import Json


def _read_config(arguments: Namespace) -> ConfigDict:
    if arguments.cpu_devices:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(arguments.cpu_devices))
    # As `python -m` would, so that a config can import the user's own modules.
    sys.path.insert(0, os.getcwd())
    # Before the config file runs, since it may well use JAX.
    meshfit.initialize()
    config = meshfit.load_config(arguments.config)
    for key, text in arguments.overrides:
        apply_override(config, key, text)
    return config


def _make_trainer(config: ConfigDict) -> "Trainer":
    from meshfit.trainer import trainer_class

    return trainer_class(config, "In get_config(), set config.trainer to yours.")(config)


def _load_trainer(config: ConfigDict, arguments: Namespace) -> "Trainer":
    """At the step that was asked for, as the model that was trained there."""
    from meshfit.checkpoints.workdir import Workdir
    from meshfit.engine.loading import as_it_was
    from meshfit.trainer import at_step

    if not (workdir := read_key("workdir", config.workdir)):
        raise UsageError("workdir is None, so there is no checkpoint to read. Set workdir.")
    overridden = [key for key, _ in arguments.overrides]

    def make(saved: "Json | None") -> "Trainer":
        own = as_it_was(saved, config, roles.defines_the_model, overridden) if saved else config
        return _make_trainer(own)

    return at_step(make, Workdir(workdir), arguments.step)


@contextlib.contextmanager
def _files_opened(out: str) -> Iterator[set[str]]:
    """Yields a set of the files named as `out` is that Python code opens in the `with` block."""
    opened, name = set[str](), os.path.basename(os.path.normpath(out))
    watched = [name] if os.path.exists(out) else []

    def note(event: str, given: tuple[object, ...]) -> None:
        if event == "open" and watched and isinstance(path := given[0], str | os.PathLike):
            opened.update([os.path.abspath(path)] if name in str(path) else [])

    if watched:  # A hook cannot be removed again.
        sys.addaudithook(note)
    try:
        yield opened
    finally:
        watched.clear()


def train(arguments: Namespace) -> int:
    _make_trainer(_read_config(arguments)).fit()
    return 0


def evaluate(arguments: Namespace) -> int:
    trainer = _load_trainer(_read_config(arguments), arguments)
    from meshfit.reporting.writers import strict

    for split in arguments.split or [name for name in trainer.data if name != "train"] or ["train"]:
        values = {name: strict(value) for name, value in trainer.evaluate(split).items()}
        say(json.dumps({"step": trainer.step, "split": split, **values}))
    return 0


def predict(arguments: Namespace) -> int:
    if not arguments.out.endswith(".parquet"):
        raise UsageError(f"--out {arguments.out} must end in .parquet, the format that it writes.")
    with _files_opened(arguments.out) as opened:
        trainer = _load_trainer(_read_config(arguments), arguments)
        trainer.data  # noqa: B018 (It opens its files.)
    from meshfit.trainer import write_predictions

    count = write_predictions(
        trainer, arguments.split, arguments.out, arguments.overwrite, opened, arguments.keep
    )
    say(f"Wrote {count:,} rows from step {trainer.step} to {arguments.out}.")
    return 0


def verify(arguments: Namespace) -> int:
    # On a laptop there would be nothing to compare. Accelerators are not affected.
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    trainer = _make_trainer(_read_config(arguments))
    result = meshfit.verify(trainer)
    say(str(result))
    return 0 if result.ok else 1


def debug(arguments: Namespace) -> int:
    config = _read_config(arguments)
    if arguments.step is None:
        say(str(meshfit.debug(_make_trainer(config), eager=arguments.eager)))
        return 0
    from meshfit.checkpoints.workdir import Workdir
    from meshfit.engine.loading import as_it_was
    from meshfit.trainer import debug_step

    path, overridden = read_key("workdir", config.workdir), [key for key, _ in arguments.overrides]

    def make(saved: "Json | None", has_checkpoint: bool) -> "Trainer":
        own = as_it_was(saved, config, roles.defines_a_step, overridden) if saved else config
        if not has_checkpoint:
            own.workdir = None
        return _make_trainer(own)

    say(str(debug_step(make, Workdir(path) if path else None, arguments.step, arguments.eager)))
    return 0


def plan(arguments: Namespace) -> int:
    if arguments.topology:
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
        # Device ids mean nothing on a slice that is not there.
        arguments.overrides.append(("strategy.devices", "None"))
    trainer = _make_trainer(_read_config(arguments))
    memory = arguments.memory and parse_value(arguments.memory)
    result = meshfit.plan(trainer, memory, arguments.topology)
    say(json.dumps(result.to_json(), indent=2) if arguments.json else str(result))
    return 0


def export(arguments: Namespace) -> int:
    config = _read_config(arguments)
    from meshfit.export.exporting import Request
    from meshfit.trainer import export_model

    request = Request(arguments.out, arguments.format, arguments.only, arguments.dtype)
    export_model(_load_trainer(config, arguments), request, arguments.overwrite)
    return 0


def launch(arguments: Namespace) -> int:
    return run_job(
        arguments.program, arguments.processes, arguments.cpu_devices, arguments.restarts
    )


def report(arguments: Namespace) -> int:
    from meshfit.reporting.report import write_report

    out = Path(arguments.out).expanduser()
    write_report(arguments.workdirs, out, arguments.overwrite)
    say(f"Wrote {out}.")
    return 0
