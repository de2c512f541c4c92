"""Parses the command line, runs the command, and turns its errors into an exit status."""

import argparse
import functools
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from meshfit.cli import commands
from meshfit.cluster import attempts
from meshfit.console import Bar
from meshfit.errors import RunError, UsageError

_CONFIG_COMMANDS = {
    "train": "Train, or resume from the workdir.",
    "evaluate": "Print the metrics of a checkpoint, one JSON line per split.",
    "verify": "Check that every strategy computes the same step. Exits 1 if not.",
    "debug": "Replay a step, and name the layer, the line and the examples of a NaN or a spike.",
    "plan": "Show what fits on a device, without allocating anything.",
    "predict": "Write a checkpoint's outputs for a split, as Parquet.",
    "export": "Write a checkpoint's model, for transformers, peft or serving.",
}
_OVERWRITE = "replace --out even if it is not an earlier, unedited output of this command"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Exits 2 for a user's mistake, 1 for a failed run, 75 for SIGTERM and 130 for Ctrl-C."""
    warnings.showwarning = _show_warning
    try:
        parsed = _parse(sys.argv[1:] if argv is None else argv)
        sys.exit(getattr(commands, parsed.command)(parsed))
    except (UsageError, RunError) as error:
        print(f"meshfit: error: {error}{_origin(error)}", file=sys.stderr)
        attempts.report_error(error)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        status = 130
    if "jax" in sys.modules:
        from meshfit.cluster.failures import leave

        leave(status)
    sys.exit(status)


def _origin(error: Exception) -> str:
    """Returns " (file, line)" if `error` wraps one that the user's own code raised, or else ""."""
    cause = error.__cause__ if isinstance(error, UsageError) else None
    frames = traceback.extract_tb(cause.__traceback__)[1:] if cause else []
    user_frames = [
        f for f in frames if not {"site-packages", "meshfit"} & set(Path(f.filename).parts[-3:])
    ]
    return f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})" if user_frames else ""


def _show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    Bar.write(f"meshfit: warning: {message}", file=sys.stderr, nolock=True)


def _whole(text: str, least: int = 1) -> int:
    if not text.isdigit() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least {least}")
    return int(text)


def _add_flags(command: str, parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    configs = "a .py file with get_config(), or a config.json"
    add("--config", required=True, metavar="FILE", help=configs)
    add("--cpu-devices", type=_whole, metavar="N", help="run on N virtual CPU devices")
    if command in ("evaluate", "export", "predict"):
        add("--step", default="latest", help="latest (default), best or a number")
    if command in ("export", "predict"):
        add("--overwrite", action="store_true", help=_OVERWRITE)
    if command == "evaluate":
        add("--split", action="append", help="default: every split but train")
    elif command == "predict":
        add("--split", required=True, metavar="NAME")
        add("--out", required=True, metavar="FILE.parquet")
        add(
            "--keep", action="append", default=[], metavar="FIELD", help="a field to copy, as an id"
        )
    elif command == "debug":
        add("--step", type=_whole, metavar="N", help="default: the next, as after a NaN stop")
        add(
            "--eager", action="store_true", help="run loss on real arrays, for print and breakpoint"
        )
    elif command == "plan":
        add("--memory", metavar="SIZE", help="per device, as in 16GiB")
        add("--topology", help="plan for devices that are not there, as in h100:2x8 or v5e:4x4")
        add("--json", action="store_true", help="print every candidate as JSON")
    elif command == "export":
        formats = ("safetensors", "hub", "adapter", "stablehlo")
        folders = "hub is a folder for transformers, and adapter one for peft"
        add("--out", required=True, metavar="PATH", help="a file, or a folder")
        add("--format", choices=formats, default="safetensors", help=folders)
        add("--only", action="append", default=[], metavar="PATTERN", help="the paths to write")
        add("--dtype", choices=("float32", "bfloat16", "float16"), help="what floats are cast to")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshfit", description="Train Flax models on any devices."
    )
    parser.add_argument("--version", action="version", version=metadata.version("meshfit"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in _CONFIG_COMMANDS.items():
        epilog = "Any config key can be overridden, as in --config.optimizer.learning_rate=1e-3."
        command = subparsers.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        _add_flags(name, command)

    launch = subparsers.add_parser("launch", help="Run a command as several processes of one job.")
    add, count = launch.add_argument, functools.partial(_whole, least=0)
    add("--processes", type=_whole, required=True, metavar="N")
    add("--cpu-devices", type=_whole, metavar="M", help="virtual CPU devices for each")
    add("--restarts", type=count, default=0, metavar="N", help="after a crash or a stall")
    add("program", nargs="+", metavar="COMMAND", help="after --")

    report = subparsers.add_parser("report", help="Write one HTML page about one or more runs.")
    report.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    report.add_argument("--out", required=True, metavar="FILE.html")
    report.add_argument("--overwrite", action="store_true", help=_OVERWRITE)
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parses `argv`. The result's `overrides` has each `--config.KEY=TEXT` as (key, text)."""
    rest, overrides = [], []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--config.") or argv[0] not in _CONFIG_COMMANDS:
            rest.append(word)
            continue
        key, equals, text = word.removeprefix("--config.").partition("=")
        if not equals:
            if not words or words[0].startswith("--"):
                raise UsageError(f"{word} has no value. Write {word}=VALUE.")
            text = words.pop(0)
        overrides.append((key, text))
    arguments, unknown = _parser().parse_known_args(rest)
    if unknown:
        hint = f"--config.{unknown[0].lstrip('-')}" if unknown[0][0] == "-" else "--config.KEY=0,1"
        raise UsageError(
            f"Unknown argument {unknown[0]!r}. A config key is set as in {hint}, with no spaces."
        )
    arguments.overrides = overrides
    return arguments
