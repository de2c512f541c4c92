"""Uncached requests to Google Cloud Storage, through gcsfs."""

import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from etils import epath
from etils.epath import backend

from meshfit.errors import UsageError, outages_explained

# The service takes one write a second to a name.
_SECONDS_BETWEEN_WRITES = 1.05
_written_at: dict[str, float] = {}
_pacing = threading.Lock()


def connect(path: epath.PathLike) -> Any:
    """The gcsfs client that `epath` and Orbax share, with its cache of listings turned off."""
    os.environ["EPATH_USE_TF"] = "0"  # TensorFlow's client has caches that cannot be reached.
    try:
        client = backend.fsspec_backend.fs(path)
    except ImportError:
        raise UsageError(f"{path} needs gcsfs. Install meshfit's gcs extra.") from None
    if client.dircache.use_listings_cache:  # It would hide what another host has written.
        client.dircache.use_listings_cache = False
        client.dircache.clear()
    return client


def request(method: str, path: epath.Path, *args: Any, **options: Any) -> Any:
    with outages_explained(path):
        return getattr(connect(path), method)(str(path), *args, **options)


def listing(folder: epath.Path) -> dict[str, dict[str, Any]]:
    """A folder's entries by name. Unlike `epath`, it raises if the request fails."""
    try:
        entries = request("ls", folder, detail=True)
    except FileNotFoundError:
        return {}
    own = str(folder).removeprefix("gs://") + "/"
    named = {x["name"].removeprefix(own).rstrip("/"): x for x in entries if own in x["name"]}
    return {name: entry for name, entry in named.items() if name}


def written_at(entry: dict[str, Any]) -> float:
    """When an entry of a listing was last written, in seconds on the service's clock."""
    return datetime.datetime.fromisoformat(entry["updated"]).timestamp()


def paced(path: epath.Path, write: Callable[[], object]) -> None:
    """Calls `write()`, first waiting out the service's limit on writes to `path`."""
    time.sleep(max(_written_at.get(str(path), 0) + _SECONDS_BETWEEN_WRITES - time.monotonic(), 0))
    write()
    with _pacing:
        now = _written_at[str(path)] = time.monotonic()
        for name in [n for n, then in _written_at.items() if now - then > _SECONDS_BETWEEN_WRITES]:
            del _written_at[name]


def write(path: epath.Path, content: bytes) -> None:
    paced(path, lambda: request("pipe_file", path, content))


def remove(path: epath.Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        request("rm_file", path)
