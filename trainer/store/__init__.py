"""File operations that differ between a disk and a bucket. Paths are `epath`'s, as in Orbax."""

from etils import epath

from meshfit.errors import UsageError
from meshfit.store.bucket import Bucket
from meshfit.store.disk import Disk


def store_of(path: epath.PathLike) -> Disk | Bucket:
    scheme, is_remote, _ = str(path).partition("://")
    if not is_remote:
        return Disk()
    if scheme != "gs":
        raise UsageError(
            f"{path} cannot be used, since Orbax keeps checkpoints only on a file system or under "
            "gs://. Use one of those, and copy the files from or to there."
        )
    return Bucket()


def absolute(path: epath.PathLike) -> epath.Path:
    """Makes `path` absolute, as Orbax requires."""
    return store_of(path).absolute(path)
