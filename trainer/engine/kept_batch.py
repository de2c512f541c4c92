"""Keeps the batch that stopped a loop of the user's own, since nothing could read it again."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from flax import serialization

from meshfit.cluster import hosts
from meshfit.engine.engine import Engine
from meshfit.errors import UsageError
from meshfit.trees import Batch


def keep(engine: Engine, block: Batch | None) -> None:
    """Keeps a block of the next step's batch, in memory and in the workdir. None drops it."""
    batch, rows = None, engine.config.batch_size
    if block is not None:
        whole = jax.jit(lambda x: x, out_shardings=engine.program.strategy.replicated)(block)
        batch = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:])[:rows], jax.device_get(whole))
    engine.note_bad_batch(batch)
    if (workdir := engine.workdir) and (file := _file(engine)) and hosts.is_lead():
        with contextlib.suppress(OSError):  # The run's own error is the one to report.
            if batch is not None:
                workdir.store.write_whole(file, serialization.msgpack_serialize(_plain(batch)))
            elif file.exists():
                workdir.store.remove_file(file)


def read(engine: Engine) -> Batch | None:
    """The batch that was kept for the next step, if any."""
    if engine.progress.bad_batch is not None:
        return engine.progress.bad_batch
    if not ((file := _file(engine)) and hosts.from_lead(file.exists)):
        return None
    try:
        return _rebuilt(serialization.msgpack_restore(file.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{file} is damaged ({error!r}). Run your loop again to renew it."
        ) from None


def _file(engine: Engine) -> epath.Path | None:
    return engine.workdir and engine.workdir.path / f"bad-batch-{engine.step + 1}.msgpack"


def _plain(tree: Batch) -> dict[str, Any]:
    """`tree` in dicts and lists, which is all that MessagePack has."""
    if isinstance(tree, Mapping):
        return {"kind": "dict", "keys": list(tree), "items": list(map(_plain, tree.values()))}
    if isinstance(tree, tuple | list):
        kind, keys = "list" if isinstance(tree, list) else "tuple", getattr(tree, "_fields", ())
        return {"kind": kind, "keys": list(keys), "items": list(map(_plain, tree))}
    return {"kind": "array", "array": tree}


def _rebuilt(plain: dict[str, Any]) -> Batch:
    if plain["kind"] == "array":
        return plain["array"]
    keys, items = plain["keys"], list(map(_rebuilt, plain["items"]))
    if plain["kind"] == "dict":
        return dict(zip(keys, items, strict=True))
    if keys:
        return collections.namedtuple("Batch", keys)(*items)
    return items if plain["kind"] == "list" else tuple(items)
