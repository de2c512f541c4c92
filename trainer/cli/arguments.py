"""Parses the command line."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from meshfit.errors import UsageError

_CONFIG_COMMANDS = {
    "train": "Train, or resume from the workdir.",
    "evaluate": "Print the metrics of a checkpoint, one JSON line per split.",
    "verify": "Check that every strategy computes the same step. Exits 1 if not.",
    "plan": "Show what fits on a device, without allocating anything.",
    "predict": "Write a checkpoint's outputs for a split, as Parquet.",
    "export": "Write a checkpoint's model, for transformers, peft or serving.",
}


def _whole(text: str, least: int = 0) -> int:
    if not text.isdigit() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least {least}")
    return int(text)


def _positive(text: str) -> int:
    return _whole(text, 1)


def _add_export_options(export: argparse.ArgumentParser) -> None:
    export.add_argument("--out", required=True, metavar="PATH", help="a file, or a folder")
    export.add_argument(
        "--format",
        choices=("safetensors", "hub", "adapter", "stablehlo"),
        default="safetensors",
        help="hub is a folder for transformers, and adapter one for peft",
    )
    export.add_argument(
        "--only", action="append", default=[], metavar="PATTERN", help="the paths to write"
    )
    export.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), help="what floats are cast to"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshfit", description="Train Flax models on any devices."
    )
    parser.add_argument("--version", action="version", version=metadata.version("meshfit"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {}
    for name, text in _CONFIG_COMMANDS.items():
        parsers[name] = command = commands.add_parser(
            name,
            help=text,
            description=text,
            epilog="Any config key can be overridden, as in --config.optimizer.learning_rate=1e-3.",
            allow_abbrev=False,
        )
        command.add_argument(
            "--config",
            required=True,
            metavar="FILE",
            help="a .py file with get_config(), or a config.json",
        )
        command.add_argument(
            "--cpu-devices", type=_positive, metavar="N", help="run on N virtual CPU devices"
        )
    for name in ("evaluate", "export", "predict"):
        parsers[name].add_argument(
            "--step", default="latest", help="latest (default), best or a number"
        )
    parsers["evaluate"].add_argument(
        "--split", action="append", help="default: every split but train"
    )
    _add_export_options(parsers["export"])
    parsers["predict"].add_argument("--split", required=True, metavar="NAME")
    parsers["predict"].add_argument("--out", required=True, metavar="FILE.parquet")
    parsers["plan"].add_argument("--memory", metavar="SIZE", help="per device, as in 16GiB")
    parsers["plan"].add_argument(
        "--topology", help="plan for devices that are not there, as in h100:2x8 or v5e:4x4"
    )
    parsers["plan"].add_argument(
        "--json", action="store_true", help="print every candidate as JSON"
    )

    launch = commands.add_parser("launch", help="Run a command as several processes of one job.")
    launch.add_argument("--processes", type=_positive, required=True, metavar="N")
    launch.add_argument(
        "--cpu-devices", type=_positive, metavar="M", help="virtual CPU devices for each"
    )
    launch.add_argument(
        "--restarts", type=_whole, default=0, metavar="N", help="after a crash or a stall"
    )
    launch.add_argument("program", nargs="+", metavar="COMMAND", help="after --")

    report = commands.add_parser("report", help="Write one HTML page about one or more runs.")
    report.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    report.add_argument("--out", required=True, metavar="FILE.html")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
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
