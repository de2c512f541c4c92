"""Says what is different since a run last trained."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from meshfit.checkpoints.record import DATA_KEY
from meshfit.cluster import hosts
from meshfit.configs import stored
from meshfit.console import say
from meshfit.engine.engine import Engine
from meshfit.errors import UsageError


def report_changes(engine: Engine, opening: str) -> list[str]:
    """Prints `opening` and the changes, and returns those."""
    progress, config = engine.progress, engine.config
    changes = stored.describe_changes(_last_config(engine), engine.snapshot.saved)
    if opening or changes:
        say(f"{opening} Changed in the config:".lstrip() if changes else opening)
    for line in changes:
        say(f"  {line}")
    for key in ("init_from", "resume_from") if progress.step and not progress.parent else ():
        if config[key] and any(line.startswith(f"{key}:") for line in changes):
            say(f"A resume ignores {key}. To start from there, use a new workdir.")
    last = progress.hooks.get(DATA_KEY, {})
    return changes + _data_changes(last, engine.data.any_splits.state(last, progress.position))


def _last_config(engine: Engine) -> Mapping[str, Any]:
    """That of the checkpoint, or else the one that this start is about to replace."""
    workdir = engine.workdir
    if engine.progress.config is None and workdir and hosts.is_lead() and workdir.config.exists():
        with contextlib.suppress(UsageError):
            return workdir.read_config()
    return engine.progress.config or engine.snapshot.saved


def _data_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = []
    for name, length in new["lengths"].items():
        if (before := old.get("lengths", {}).get(name, length)) != length:
            a, b = ("a stream" if n is None else f"{n:,} examples" for n in (before, length))
            changes.append(f"the split {name!r}: {a} -> {b}")
            effect = (
                "Its order is new, so the rest of this epoch may repeat or miss examples."
                if name.partition("/")[0] == "train"
                else "Its metrics cannot be compared with the earlier ones."
            )
            if hosts.is_lead():
                warnings.warn(f"The split {name!r} was {a}, and is now {b}. {effect}", stacklevel=1)
    before, now = (_shares(state.get("mix")) for state in (old, new))
    if old and before != now:
        changes.append(f"the mixture: {before} -> {now}")
        say(f"Changed in {changes[-1]}")
    return changes


def _shares(origin: Mapping[str, Any] | None) -> str:
    return ", ".join(f"{n} {x:.4g}" for n, x in origin["shares"].items()) if origin else "none"
