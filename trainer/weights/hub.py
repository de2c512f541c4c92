"""Finds a published model's files, in a local folder or at a commit on the Hugging Face Hub."""

import contextlib
import contextvars
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Protocol
from urllib.parse import unquote

from etils import epath

from meshfit.errors import UsageError
from meshfit.weights import adapters, tensor_files
from meshfit.weights.lazy import Lazy

SCHEME = "hf://"
CONFIG = "config.json"
_ADDRESS = re.compile(
    r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[^/\s]+))?(/(?P<file>[^@]+?))?/?", re.ASCII
)
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class Origin(Protocol):
    """A published model: a `Folder`, a `Repository`, or what a run has kept of either."""

    @property
    def name(self) -> str: ...
    @property
    def commit(self) -> str | None: ...
    def file(self, name: str) -> Path | None: ...
    def files(self, patterns: Sequence[str]) -> dict[str, Path]: ...
    def weights(self) -> dict[str, Lazy]: ...


class Memory(Protocol):
    """What a run remembers of the models that it uses. See `origins.Origins`."""

    revisions: dict[str, str]
    found: dict[str, Origin]

    def commit_of(self, name: str) -> str | None: ...
    def kept(self, address: str) -> Origin | None: ...


# That of the trainer whose method is running.
memory: contextvars.ContextVar[Memory | None] = contextvars.ContextVar("memory", default=None)


@dataclasses.dataclass(frozen=True)
class Folder:
    name: str
    commit = None

    def file(self, name: str) -> Path | None:
        return path if os.path.lexists(path := Path(self.name, name)) else None

    def files(self, patterns: Sequence[str]) -> dict[str, Path]:
        found = (path for pattern in patterns for path in Path(self.name).glob(pattern))
        return {str(path.relative_to(self.name)): path for path in found}

    def weights(self) -> dict[str, Lazy]:
        if not os.path.isdir(self.name):
            raise UsageError(f"The weights in {self.name} are needed, but that folder is gone.")
        return tensor_files.read_folder(epath.Path(self.name))


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    commit: str

    def file(self, name: str) -> Path | None:
        return _download(self.name, self.commit, name)

    def files(self, patterns: Sequence[str]) -> dict[str, Path]:
        with _explained(self.name, self.commit) as library:
            folder = library.snapshot_download(
                self.name, revision=self.commit, allow_patterns=list(patterns)
            )
        return Folder(folder).files(patterns)

    def weights(self, file: str | None = None) -> dict[str, Lazy]:
        """Downloads `file`, or else the model's safetensors, and nothing more."""
        if file and file.endswith(tensor_files.PICKLES):
            raise UsageError(f"{file} is a pickle. {tensor_files.PICKLE_ADVICE}")
        for name in [file] if file else (tensor_files.SINGLE, tensor_files.INDEX):
            if (found := self.file(name)) is None:
                continue
            if not name.endswith(".json"):
                return tensor_files.read_file(epath.Path(found))
            for shard in sorted(set(tensor_files.read_index(epath.Path(found)).values())):
                self.file(str(Path(name).parent / shard))
            return tensor_files.read_shards(epath.Path(found))
        with _explained(self.name, self.commit) as library:
            for name in () if file else _PICKLES:
                if library.HfApi().file_exists(self.name, name, revision=self.commit):
                    raise UsageError(
                        f"{self.name} has only pickles ({name}). {tensor_files.PICKLE_ADVICE}"
                    )
        raise _no_file(self.name, file or tensor_files.SINGLE)


def find(name_or_folder: epath.PathLike) -> Origin:
    """The model of that name, as the run first saw it. A folder wins, as in `transformers`."""
    if (known := memory.get()) is None:
        return _find_now(name_or_folder)
    address = os.fspath(name_or_folder)
    if (kept := known.kept(address)) and kept.commit:
        # So that a fork pins the repository in its own `starts.jsonl`, for every other use of it.
        known.revisions[_key(*_parse(address)[:2])] = kept.commit
    known.found[address] = kept or _find_now(name_or_folder)
    return known.found[address]


def _find_now(name_or_folder: epath.PathLike) -> Origin:
    text = os.fspath(name_or_folder)
    if text.startswith(SCHEME):
        return _open(text)[0]
    folder = Path(text).expanduser()
    if text and folder.is_dir():
        return Folder(str(folder.resolve()))
    address = _ADDRESS.fullmatch(text) if isinstance(name_or_folder, str) else None
    if not address or address["file"] or folder.exists():
        raise UsageError(
            f"{text!r} is neither a folder nor a repository's name. Give the local folder that "
            "has config.json, or a name such as 'org/name' or 'org/name@revision'."
        )
    return _open(text)[0]


def around(weights: str) -> Origin | None:
    """The model that the weights at this path belong to, if they have a config beside them."""
    if weights.startswith(SCHEME):
        repository = _open(weights)[0]
        is_adapter = not repository.file(CONFIG) and repository.file(adapters.ADAPTER_CONFIG)
        return None if is_adapter else repository
    path = Path(weights).expanduser()
    folder = path if path.is_dir() else path.parent
    is_a_run = (folder / "checkpoints").exists()  # Whose config.json is meshfit's own.
    return Folder(str(folder.resolve())) if (folder / CONFIG).exists() and not is_a_run else None


def read_address(address: str) -> dict[str, Lazy]:
    repository, file = _open(address)
    if not (file or repository.file(CONFIG)) and (
        config := repository.file(adapters.ADAPTER_CONFIG)
    ):
        return adapters.with_scales(repository.weights(adapters.ADAPTER_WEIGHTS), config)
    return repository.weights(file)


def _parse(address: str) -> tuple[str, str | None, str | None]:
    """The repository's name, the revision and the file in an address."""
    parts = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
    if not parts:
        raise UsageError(
            f"{address!r} is no address on the Hub. Write hf://org/name, and after it any "
            "@revision and /file.safetensors."
        )
    name, revision, file = parts.group("name", "revision", "file")
    return name, revision and unquote(revision), file  # Quoted as in refs%2Fpr%2F1.


def _key(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def _open(address: str) -> tuple[Repository, str | None]:
    name, revision, file = _parse(address)
    key, known = _key(name, revision), memory.get()
    commit = (known and known.commit_of(key)) or _commit(name, revision, file)
    if known:
        known.revisions[key] = commit
    return Repository(name, commit), file


def _commit(name: str, revision: str | None, file: str | None) -> str:
    """Resolves a revision to a commit, from the cached path of a file, so that it works offline."""
    is_weights = file and not file.endswith(tensor_files.PICKLES)
    usual = (CONFIG, tensor_files.INDEX, tensor_files.SINGLE, adapters.ADAPTER_CONFIG)
    for candidate in [file] if file and is_weights else usual:
        if found := _download(name, revision, candidate):
            return found.parents[candidate.count("/")].name
    raise _no_file(name, file or f"{CONFIG} and no safetensors")


def _no_file(name: str, file: str) -> UsageError:
    return UsageError(
        f"{name} has no {file}. Choose a repository in the format of transformers, or name a file "
        f"of weights, as in init_from='hf://{name}/FILE.safetensors'."
    )


def _download(name: str, revision: str | None, file: str) -> Path | None:
    """The cached path of a repository's file, fetched if need be. None if it has no such file."""
    with _explained(name, revision) as library:
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            known = library.try_to_load_from_cache(name, file, revision=revision)
            if known is not None:  # What a commit lacks is cached too.
                return Path(known) if isinstance(known, str) else None
            with contextlib.suppress(library.errors.CachedRepoTreeNotFoundError):
                listed = library.get_cached_repo_tree(name, revision=revision)
                if file not in (entry.path for entry in listed):
                    return None
        with contextlib.suppress(library.errors.RemoteEntryNotFoundError):
            return Path(library.hf_hub_download(name, file, revision=revision))
    return None


@contextlib.contextmanager
def _explained(name: str, revision: str | None) -> Iterator[ModuleType]:
    """Yields the `huggingface_hub` module, and turns its errors into ones that give the fix."""
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise UsageError(
            f"Reading {name} from the Hub needs huggingface_hub. Install meshfit's hub extra "
            "(pip install '.[hub]' in its folder)."
        ) from None
    log_in = "run `hf auth login` or set HF_TOKEN"
    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{name} is gated. Accept its terms on its page on the Hub, and then {log_in}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{name} was not found, as a folder here or as a repository on the Hub. Check the "
            f"name. If it is private, {log_in}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(
            f"{name} has no revision {revision}. Name a branch, tag or commit, as in {name}@main."
        ) from error
    except (OSError, errors.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"{name} is not in the cache, and cannot be fetched from the Hub ({cause:.200}). Check "
            "the network, HF_HUB_OFFLINE, HF_TOKEN and the room in HF_HOME. Or run `hf download "
            f"{name} --local-dir FOLDER` where there is a network, and give that folder."
        ) from error
