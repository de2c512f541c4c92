"""What a run keeps of the published models that it began from, so that it outlives them.

Their small files go into the run directory, each under its hash. A checkpoint's record lists
them, in `origins["models"]`, by the address that the user's code gave.
"""

import atexit
import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from meshfit.checkpoints.lines import read_lines
from meshfit.errors import UsageError
from meshfit.store import store_of
from meshfit.trees import Json
from meshfit.weights import hub
from meshfit.weights.lazy import Lazy

GENERATION_CONFIG = "generation_config.json"
# A tokenizer's settings, which one that is saved later must not be mixed with.
TOKENIZER_SETTINGS: tuple[str, ...] = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
TOKENIZER = (
    *(*TOKENIZER_SETTINGS, "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model*", "spiece.model", "sentencepiece.bpe.model"),
)
# The pooling and the other steps that `sentence-transformers` runs after the model.
SENTENCE_STEPS = (
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]_*/config.json", "[0-9]_*/model.safetensors"),
)
# The files that go with a model's config and weights. Its folder may hold the user's own too.
COMPANIONS = (
    *(GENERATION_CONFIG, *TOKENIZER, *SENTENCE_STEPS),
    *("preprocessor_config.json", "processor_config.json", "LICENSE*", "NOTICE*"),
)
# Among a model's kept files, the published weights that it does not use.
UNUSED = "unused weights"
_MOST_UNUSED_NUMBERS = 2**26


@dataclasses.dataclass(frozen=True)
class Kept:
    """A model's files as they were when a run began. Only its weights are read from `source`."""

    name: str
    commit: str | None
    hashes: Mapping[str, str] = dataclasses.field(compare=False)  # By the file's name.
    is_whole: bool = dataclasses.field(compare=False)  # Not if the Hub was out of reach.
    folders: Sequence[epath.Path] = dataclasses.field(compare=False)  # That may have the copies.

    @property
    def source(self) -> hub.Folder | hub.Repository:
        return hub.Repository(self.name, self.commit) if self.commit else hub.Folder(self.name)

    def file(self, name: str) -> Path | None:
        if name not in self.hashes:
            return None if self.is_whole else self.source.file(name)
        for copy in (folder / self.hashes[name] for folder in (_scratch(), *self.folders)):
            if copy.exists() and file_hash(local := Path(store_of(copy).fetch(copy))) == copy.name:
                return local
        if (original := self.source.file(name)) and file_hash(original) == self.hashes[name]:
            return original
        raise UsageError(
            f"The run's copy of {name}, origins/{self.hashes[name]}, is missing or changed, and "
            f"{self.name} no longer has the same file. Bring back either of them."
        )

    def files(self, patterns: Sequence[str]) -> dict[str, Path]:
        if not self.is_whole:
            return self.source.files(patterns)
        names = (name for pattern in patterns for name in fnmatch.filter(self.hashes, pattern))
        return {name: file for name in names if (file := self.file(name))}

    def weights(self) -> dict[str, Lazy]:
        return self.source.weights()

    def to_json(self) -> Json:
        return {key: value for key, value in vars(self).items() if key != "folders"}

    def write_to(self, folder: epath.Path) -> None:
        """Puts into `folder` the copies that it lacks, or holds damaged."""
        store = store_of(folder)
        store.make_folder(folder)
        for name, hashed in self.hashes.items():
            file, copy = self.file(name), folder / hashed
            if file and not (copy.exists() and file_hash(Path(store.fetch(copy))) == hashed):
                store.write_whole(copy, file.read_bytes())


def keep(origin: hub.Origin, unused: Mapping[str, Lazy] | None = None) -> Kept:
    """Copies a model's small files as they are now, and its `unused` weights if they are few."""
    if isinstance(origin, Kept):
        return origin
    files, is_whole = {}, True
    try:
        files = origin.files(COMPANIONS)
    except UsageError:  # Training needs none of them, and a commit's files will not change.
        is_whole = False
    if config := origin.file(hub.CONFIG):
        files[hub.CONFIG] = config
    with tempfile.TemporaryDirectory() as folder:
        if (
            unused is not None
            and sum(math.prod(x.shape) for x in unused.values()) <= _MOST_UNUSED_NUMBERS
        ):
            files[UNUSED] = Path(folder, UNUSED)
            arrays = {name: np.array(array, order="C") for name, array in unused.items()}
            safetensors.numpy.save_file(arrays, files[UNUSED])
        return Kept(origin.name, origin.commit, copied(files), is_whole, ())


def tokenizer_in(recorded: Json, folders: Sequence[epath.Path]) -> Kept | None:
    found = recorded.get("tokenizer")
    return Kept("its tokenizer's folder", None, found["hashes"], True, folders) if found else None


def copied(files: Mapping[str, Path]) -> dict[str, str]:
    """Copies files for as long as this process lives, and gives their hashes by name."""
    hashes = {name: file_hash(file) for name, file in files.items() if file.is_file()}
    for name, hashed in hashes.items():
        shutil.copyfile(files[name], _scratch() / hashed)
    return hashes


def is_among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def file_hash(file: Path) -> str:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:32]


@functools.cache
def _scratch() -> epath.Path:
    folder = tempfile.mkdtemp(prefix="meshfit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return epath.Path(folder)


class Origins:
    """Answers for the Hub and for model folders, while a trainer's methods run.

    Attributes:
        revisions: The commit that each repository is pinned to, whatever is pushed later.
        found: The model at each address that was asked for.
    """

    def __init__(
        self, starts: Sequence[epath.Path], recall: Callable[[], tuple[Json, list[epath.Path]]]
    ) -> None:
        """`starts` are the `starts.jsonl` of this run and of any that it resumes from. `recall`
        gives the `origins` of the run's record, and the folders that have its files."""
        self._starts, self._recall = starts, recall
        self.revisions: dict[str, str] = {}
        self.found: dict[str, hub.Origin] = {}

    @property
    def recorded(self) -> Json:
        """What the run began from. Empty if it has not begun, or began in format 1."""
        return self._recall()[0]

    def commit_of(self, name: str) -> str | None:
        if name in self.revisions:
            return self.revisions[name]
        known = (start.get("revisions", {}) for file in self._starts for start in read_lines(file))
        return next((commits[name] for commits in known if name in commits), None)

    def kept(self, address: str) -> Kept | None:
        recorded, folders = self._recall()
        models, resolved = recorded.get("models", {}), str(Path(address).expanduser().resolve())
        by_name = (model for model in models.values() if model["name"] == resolved)
        found = models.get(address) or next(by_name, None)
        return Kept(**found, folders=folders) if found else None

    def tokenizer(self) -> tuple[Kept | None, tuple[int, ...]]:
        """The tokenizer of the run's training data, if known, and the tokens that end its texts."""
        recorded, folders = self._recall()
        return tokenizer_in(recorded, folders), tuple(recorded.get("tokenizer", {}).get("ends", ()))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = hub.memory.set(self)
        try:
            yield
        finally:
            hub.memory.reset(token)
