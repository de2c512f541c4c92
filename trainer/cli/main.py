"""Runs a command, and turns its errors into a message and an exit status."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from meshfit.cli import arguments, commands
from meshfit.cluster import attempts
from meshfit.console import Bar
from meshfit.errors import RunError, UsageError


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Exits 2 for a user's mistake, 1 for a failed run, 75 for SIGTERM and 130 for Ctrl-C."""
    warnings.showwarning = _show_warning
    try:
        parsed = arguments.parse(sys.argv[1:] if argv is None else argv)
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
