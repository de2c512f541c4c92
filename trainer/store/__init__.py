"""What differs between a local disk and an object store. Paths are `epath`'s, as Orbax's are."""

import os
from typing import Any

from etils import epath

from meshfit.errors import UsageError
from meshfit.store.bucket import Bucket
from meshfit.store.disk import Disk


def store_of(path: Any) -> Disk | Bucket:
    scheme, is_remote, _ = str(path).partition("://")
    if not is_remote:
        return Disk()
    if scheme != "gs":
        raise UsageError(
            f"{path} cannot be used, since Orbax keeps checkpoints only on a file system or under "
            "gs://. Use one of those, and copy the files from or to there."
        )
    return Bucket()


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    """Orbax refuses a relative path."""
    return store_of(path).absolute(path)
