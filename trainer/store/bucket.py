"""The file operations of a run in a bucket, which writes atomically but cannot rename or append."""

import atexit
import functools
import json
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from etils import epath

from meshfit.errors import OutageError, UsageError, outages_explained
from meshfit.store import lease, objects

# The two files that Orbax adds to a step's folder, the second once the step is complete.
ORBAX_METADATA, ORBAX_COMMITTED = "_CHECKPOINT_METADATA", "commit_success.txt"
_SECONDS_BETWEEN_UPLOADS = 5


class Bucket:
    """Has the same methods as `Disk`, where they are documented."""

    def absolute(self, path: epath.PathLike) -> epath.Path:
        objects.connect(path)
        return epath.Path(path)

    def local_path(self, path: epath.Path) -> str | None:
        return None

    def fetch(self, file: epath.Path) -> str:
        copy = Path(tempfile.mkdtemp(dir=_downloads()), file.name)
        objects.request("get_file", file, str(copy))
        return str(copy)

    def upload(self, source: Path, file: epath.Path) -> None:
        lease.require(file)
        with outages_explained(file):
            objects.connect(file).put_file(str(source), str(file))

    def names(self, folder: epath.Path) -> set[str]:
        return set(objects.listing(folder))

    def folders(self, folder: epath.Path) -> set[str]:
        return {name for name, x in objects.listing(folder).items() if x["type"] == "directory"}

    def sees(self, file: epath.Path) -> bool:
        return file.exists()

    def is_file(self, path: epath.Path) -> bool:
        return False  # An object's name can be the start of other names too.

    def make_folder(self, path: epath.Path) -> None:
        pass

    def write_whole(self, path: epath.Path, content: bytes) -> None:
        lease.require(path)
        objects.write(path, content)

    def write_file(self, path: epath.Path, content: bytes) -> None:
        objects.write(path, content)

    def remove_file(self, path: epath.Path) -> None:
        objects.remove(path)

    def write_times(self, folder: epath.Path) -> dict[str, float]:
        return {name: objects.written_at(x) for name, x in objects.listing(folder).items()}

    def signature(self, folder: epath.Path) -> list[object]:
        files = objects.request("find", folder, detail=True).items()
        return [[name, x["size"], x.get("updated")] for name, x in sorted(files)]

    def open_log(self, path: epath.Path, is_text: bool) -> "Log":
        return Log(path, functools.partial(lease.require, path))

    def is_unfinished(self, step: epath.Path) -> bool:
        names = self.names(step)
        if ORBAX_COMMITTED in names or ORBAX_METADATA not in names:
            return ORBAX_COMMITTED not in names
        try:  # A copy of a step may lack the marker, and is no less finished for that.
            return not orbax_has_committed(objects.request("cat_file", step / ORBAX_METADATA))
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            return True

    def move_step(self, step: epath.Path, target: epath.Path) -> None:
        lease.require(step)
        for file in _files(step):
            objects.request("cp_file", file, str(target / file.relative_to(step)))
        self.remove_step(step)

    def remove_step(self, step: epath.Path) -> None:
        """Deletes the commit markers first, so that a kill cannot leave half of a checkpoint."""
        lease.require(step)
        for marker in (ORBAX_METADATA, ORBAX_COMMITTED):
            objects.remove(step / marker)
        self.remove_folder(step)

    def remove_folder(self, folder: epath.Path) -> None:
        lease.require(folder)
        if _files(folder):
            objects.request("rm", folder, recursive=True)

    def kvstore(self, folder: epath.Path) -> str:
        return f"{folder}/"

    def lock(self, folder: epath.Path, held: ExitStack) -> None:
        lease.take(self, folder, held)

    def require_saving(self, root: epath.Path) -> None:
        first, second = (root.parent / ".parts" / f"probe-{n}" for n in (1, 2))
        try:
            objects.write(first, b"?")
            objects.request("merge", second, [str(first), str(first)])
        except OutageError:
            raise
        except Exception as error:
            raise UsageError(
                f"The bucket of {root.parent} cannot join objects ({error!s:.200}), which the log "
                "needs. Zonal buckets cannot: use a regional one."
            ) from None
        finally:
            objects.remove(first)
        objects.remove(second)


def orbax_has_committed(metadata: bytes) -> bool:
    """Whether a step's `ORBAX_METADATA` file, whose fields are undocumented, notes a commit."""
    return bool(json.loads(metadata)["commit_timestamp_nsecs"])


def _files(folder: epath.Path) -> list[epath.Path]:
    names = objects.request("find", folder)
    return [epath.Path(f"gs://{name}") for name in names if not name.endswith("/")]


@functools.cache
def _downloads() -> str:
    folder = tempfile.mkdtemp(prefix="meshfit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class Log:
    """An append-only object. A thread uploads what is new and has the service join it on, so
    the cost of a line does not grow with the object."""

    def __init__(self, path: epath.Path, require_lease: Callable[[], None]) -> None:
        self._path, self._require_lease = path, require_lease
        self._size = objects.listing(path.parent).get(path.name, {}).get("size", 0)
        self._pending: list[bytes] = []
        self._uploading, self._closed = threading.Lock(), threading.Event()
        self._failure: Exception | None = None
        self._has_raised = False
        threading.Thread(
            target=self._upload_periodically, name="meshfit-upload", daemon=True
        ).start()

    def write(self, content: bytes) -> None:
        self._raise_any_failure()
        self._pending.append(content)

    def flush(self) -> None:
        self._upload()
        self._raise_any_failure()

    def close(self) -> None:
        self._closed.set()
        if not self._has_raised:
            self.flush()

    def _raise_any_failure(self) -> None:
        if self._failure:
            self._has_raised = True
            raise self._failure

    def _upload_periodically(self) -> None:
        while not (self._closed.wait(_SECONDS_BETWEEN_UPLOADS) or self._failure):
            self._upload()

    def _upload(self) -> None:
        with self._uploading:
            if self._failure or not (count := len(self._pending)):
                return
            try:
                self._require_lease()
                self._append(b"".join(self._pending[:count]))
            except Exception as error:
                self._failure = error
            del self._pending[:count]

    def _append(self, content: bytes) -> None:
        path, size = self._path, self._size + len(content)
        if self._size:
            part = path.parent / ".parts" / uuid.uuid4().hex
            objects.write(part, content)
            objects.paced(path, lambda: objects.request("merge", path, [str(path), str(part)]))
            # A request whose answer was lost is made again, and joins the part on twice.
            if objects.request("size", path) > size:
                objects.write(path, objects.request("cat_file", path)[:size])
            objects.remove(part)
        else:
            objects.write(path, content)
        self._size = size
