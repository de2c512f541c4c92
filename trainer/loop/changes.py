"""Says what is different since a run last trained, and refuses what would be another run."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from meshfit.checkpoints.record import DATA_KEY
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import hosts
from meshfit.configs import roles, stored
from meshfit.console import say
from meshfit.data.splits import differs_from_format_1
from meshfit.engine.engine import Engine
from meshfit.errors import UsageError, some_of
from meshfit.trees import Json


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
    now = engine.data.any_splits.state(last, progress.position)
    return changes + _data_changes(last, now) + _other_rows(engine, last, now)


def refuse_another_seed(engine: Engine) -> None:
    progress, seed = engine.progress, engine.config.seed
    is_a_resume = progress.step and not progress.parent
    if engine.workdir and is_a_resume and progress.config and progress.config["seed"] != seed:
        raise UsageError(
            f"{engine.workdir.path} was trained with seed={progress.config['seed']}, and "
            f"seed={seed} would be another experiment. Give it a new workdir, with resume_from "
            f"set to this one if it should go on from step {progress.step}."
        )


def refuse_another_experiment(engine: Engine) -> None:
    """Refuses a start that trains nothing, if the stored result is another config's."""
    before, step, workdir = engine.progress.config, engine.step, engine.workdir
    changes = engine.changes_in_learning(before) if before and step else {}
    if engine.progress.parent:
        changes = {k: x for k, x in changes.items() if k not in ("resume_from", "init_from")}
    if not (before and changes):
        return
    if workdir and engine.progress.is_saved:
        hosts.from_lead(lambda: _put_back(workdir, before))
    key = "steps" if engine.config.epochs is None else "epochs"
    where, new = (
        (workdir.path, "give it a new workdir") if workdir else ("This trainer", "make one")
    )
    raise UsageError(
        f"{where} has nothing left to train at step {step}, but was trained with another config: "
        f"{some_of(stored.describe(changes))}. For a new experiment, {new}. To go on with this "
        f"config, raise {key}. To use the result as it is, undo the change."
    )


def _put_back(workdir: Workdir, config: Json) -> None:
    """Restores `config.json`, which the refused start may already have replaced."""
    if workdir.config.exists() and roles.changes_in_learning(config, workdir.read_config(), False):
        workdir.write_config(stored.without_credentials(config))


def _last_config(engine: Engine) -> Mapping[str, Any]:
    """The checkpoint's config, or else the one that this start is about to replace."""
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
    was_alone = "train" not in new["lengths"] and old.get("lengths", {}).get("train")
    if was_alone and new["mix"] and "seeded_as" not in new["mix"]:
        say(
            f"No part of the mixture has the {was_alone:,} examples that 'train' had, so each "
            "starts from its beginning."
        )
    if old and before != now:
        changes.append(f"the mixture: {before} -> {now}")
        say(f"Changed in {changes[-1]}")
    return changes


def _other_rows(engine: Engine, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Warns of each split whose conversations or packed rows are not those trained on so far."""
    parts, names, why = engine.data.any_splits.parts, [], ""
    if "packed" in old:
        lengths = old["lengths"]
        names = [n for n, x in new["packed"].items() if old["packed"].get(n, x) != x]
        names = [n for n in names if lengths[n] == new["lengths"][n]]  # The rest have been named.
        why = "its text, tokenizer, template or packing has changed"
    elif engine.step and hosts.is_lead():
        names = [name for name, source in parts.items() if differs_from_format_1(source)]
        why = "an earlier meshfit rendered or truncated some of its examples otherwise"
    for name in names if hosts.is_lead() else ():
        warnings.warn(
            f"The rows of the split {name!r} are not those that the run has had so far: {why}.",
            stacklevel=1,
        )
    return [f"the split {name!r}: other rows" for name in names]


def _shares(origin: Mapping[str, Any] | None) -> str:
    return ", ".join(f"{n} {x:.4g}" for n, x in origin["shares"].items()) if origin else "none"
