"""TensorFlow Datasets as sources, without TensorFlow."""

import difflib
import os
import re
from types import ModuleType
from typing import Any

from etils import epath

from meshfit.cluster import hosts
from meshfit.console import notice, quiet_libraries
from meshfit.data.batched import Dataset
from meshfit.data.tfrecord import Records
from meshfit.errors import UsageError


def from_tfds(name: str, split: str, *, data_dir: epath.PathLike | None = None) -> Dataset:
    """Opens one `split` of the TFDS dataset `name`, from ArrayRecord or TFRecord files.

    `split` may be a slice, as in "train[:90%]". A dataset that is not in `data_dir` yet is
    downloaded and prepared there, by one host.
    """
    import tensorflow_datasets as tfds

    folder = os.path.expanduser(data_dir) if data_dir else None
    with quiet_libraries():
        if not hosts.from_lead(lambda: _find_prepared(tfds, name, folder) is not None):
            hosts.from_lead(lambda: _prepare(tfds, name, folder))
        builder = _find_prepared(tfds, name, folder)
        if builder is None:
            raise UsageError(
                f"from_tfds: this host cannot see {name!r} in data_dir={folder!r}, though host 0 "
                "can. Use a folder that all hosts share."
            )
        try:
            instructions = builder.info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise UsageError(
                f"from_tfds: {name!r} has no split {split!r} ({str(error).splitlines()[0]}). "
                f"It has {list(builder.info.splits)}, which can be sliced as in 'train[:90%]'."
            ) from None
        if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            return Records(instructions, builder.info.features)
        return builder.as_data_source(split)


def _find_prepared(tfds: ModuleType, name: str, folder: str | None) -> Any:
    """A builder from the dataset's files alone, with no network. None if it is not prepared."""
    parsed, options = tfds.core.naming.parse_builder_name_kwargs(name, data_dir=folder)
    try:
        return tfds.core.read_only_builder.builder_from_files(str(parsed), **options)
    except tfds.core.DatasetNotFoundError:
        return None


def _prepare(tfds: ModuleType, name: str, folder: str | None) -> None:
    try:
        builder = tfds.builder(name, data_dir=folder, file_format="array_record", try_gcs=False)
        notice(f"Preparing {name} in {builder.data_dir}. This happens once.")
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except tfds.core.DatasetNotFoundError:
        known = tfds.list_builders(with_community_datasets=False)
        near = difflib.get_close_matches(re.split("[/:]", name)[0], known, n=1)
        hint = f"Did you mean {near[0]!r}?" if near else "Check the name and the folder."
        raise UsageError(
            f"from_tfds: {name!r} is not in data_dir={folder!r}, and TFDS has no dataset of that "
            f"name. {hint}"
        ) from None
    except ImportError as error:
        if not _is_missing_tensorflow(error):
            raise
        raise UsageError(
            f"from_tfds: preparing {name!r} needs TensorFlow, though reading it does not. Install "
            "meshfit's tfds-prepare extra (pip install '.[tfds-prepare]' in its folder), or point "
            "data_dir at a prepared copy."
        ) from None


def _is_missing_tensorflow(error: ImportError) -> bool:
    """Whether TFDS lacked TensorFlow, which it reports in the error's text alone."""
    return "tensorflow" in str(error).lower()
