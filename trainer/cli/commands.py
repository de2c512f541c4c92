"""What each command does. Each returns its exit status, and imports only what it needs."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import meshfit
from meshfit.cluster.launch import run_job
from meshfit.configs.overrides import apply_override, parse_value
from meshfit.console import say
from meshfit.errors import UsageError

if TYPE_CHECKING:
    from meshfit.trainer import Trainer


def _make_trainer(arguments: Namespace) -> "Trainer":
    if arguments.cpu_devices:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(arguments.cpu_devices))
    # As `python -m` would, so that a config can import the user's own modules.
    sys.path.insert(0, os.getcwd())
    # Before the config file runs, since it may well use JAX.
    meshfit.initialize()
    config = meshfit.load_config(arguments.config)
    for key, text in arguments.overrides:
        apply_override(config, key, text)
    from meshfit.trainer import trainer_class

    return trainer_class(config, "In get_config(), set config.trainer to yours.")(config)


def _load_trainer(arguments: Namespace) -> "Trainer":
    trainer = _make_trainer(arguments)
    from meshfit.trainer import at_step

    return at_step(trainer, arguments.step)


def train(arguments: Namespace) -> int:
    _make_trainer(arguments).fit()
    return 0


def evaluate(arguments: Namespace) -> int:
    trainer = _load_trainer(arguments)
    from meshfit.reporting.writers import strict

    for split in arguments.split or [name for name in trainer.data if name != "train"] or ["train"]:
        values = {name: strict(value) for name, value in trainer.evaluate(split).items()}
        say(json.dumps({"step": trainer.step, "split": split, **values}))
    return 0


def predict(arguments: Namespace) -> int:
    if not arguments.out.endswith(".parquet"):
        raise UsageError(f"--out {arguments.out} must end in .parquet, the format that it writes.")
    trainer = _load_trainer(arguments)
    from meshfit.trainer import write_predictions

    count = write_predictions(trainer, arguments.split, arguments.out)
    say(f"Wrote {count:,} rows from step {trainer.step} to {arguments.out}.")
    return 0


def verify(arguments: Namespace) -> int:
    # On a laptop there would be nothing to compare. Accelerators are not affected.
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    trainer = _make_trainer(arguments)
    result = meshfit.verify(trainer)
    say(str(result))
    return 0 if result.ok else 1


def plan(arguments: Namespace) -> int:
    if arguments.topology:
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
        # Device ids mean nothing on a slice that is not there.
        arguments.overrides.append(("strategy.devices", "None"))
    trainer = _make_trainer(arguments)
    memory = arguments.memory and parse_value(arguments.memory)
    result = meshfit.plan(trainer, memory, arguments.topology)
    say(json.dumps(result.to_json(), indent=2) if arguments.json else str(result))
    return 0


def export(arguments: Namespace) -> int:
    out, kind = arguments.out, arguments.format
    is_folder = kind in ("hub", "adapter")
    if (kind == "safetensors") != out.endswith(".safetensors"):
        raise UsageError(
            f"--out {out} does not suit --format {kind}. Only the format safetensors writes a file "
            "that ends in .safetensors; hub and adapter write a folder."
        )
    if "://" in out and (is_folder or not out.startswith("gs://")):
        raise UsageError(
            f"--out {out}: export writes to a disk, or a single file to gs://, where it appears "
            "whole or not at all. Export to a disk, and upload that."
        )
    if arguments.only and kind == "stablehlo":
        raise UsageError("--only does not apply to stablehlo, which has what outputs() uses.")
    trainer = _load_trainer(arguments)
    from meshfit.export.exporting import Request
    from meshfit.trainer import export_model

    say(export_model(trainer, Request(out, kind, arguments.only, arguments.dtype)))
    return 0


def launch(arguments: Namespace) -> int:
    return run_job(
        arguments.program, arguments.processes, arguments.cpu_devices, arguments.restarts
    )


def report(arguments: Namespace) -> int:
    from meshfit.reporting.report import write_report

    out = Path(arguments.out).expanduser()
    write_report(arguments.workdirs, out)
    say(f"Wrote {out}.")
    return 0
