import importlib.util
import os
import shutil
import sys

import numpy as np
import pytest
import squares
import tensorflow_datasets as tfds
from support import ROOT, configure, make, run, zero_weight

import meshfit
from meshfit.data import from_tfds

# Written by TFDS with TensorFlow: python tests/programs/squares.py tests/fixtures/tfrecord
TFRECORD = ROOT / "tests/fixtures/tfrecord"


@pytest.fixture(params=["array_record", "tfrecord"])
def data_dir(request, tmp_path):
    return TFRECORD if request.param == "tfrecord" else tmp_path


def read(source):
    return make(configure(), zero_weight, source, None, outputs=lambda m, b, c: b).predict("train")


def test_every_example_is_decoded(data_dir):
    got = read(from_tfds(squares.Squares.name, "train", data_dir=data_dir))
    assert sorted(got["number"]) == list(range(30))
    np.testing.assert_array_equal(got["image"], [squares.image(n) for n in got["number"]])
    assert set(got) == {"image", "number"}


def test_split_slices_cross_shards(data_dir):
    whole, *parts = (
        read(from_tfds("squares", split, data_dir=data_dir))["number"].tolist()
        for split in ("train", "train[:40%]", "train[12:]", "train[7:23]+test")
    )
    assert parts[0] + parts[1] == whole and len(parts[0]) == 12
    assert parts[2][:16] == whole[7:23] and sorted(parts[2][16:]) == list(range(30, 35))


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(meshfit.UsageError, match=r"no split 'valid'.*'train'"):
        from_tfds("squares", "valid", data_dir=TFRECORD)
    with pytest.raises(meshfit.UsageError, match="no dataset of that name"):
        from_tfds("squares_typo", "train", data_dir=TFRECORD)
    copy = shutil.copytree(TFRECORD, tmp_path / "copy")
    shard = min(copy.rglob("*train.tfrecord*"))
    os.truncate(shard, shard.stat().st_size - 9)
    with pytest.raises(meshfit.UsageError, match=f"{shard.name} does not hold"):
        read(from_tfds("squares", "train", data_dir=copy))


def test_a_flipped_bit_in_a_tfrecord_is_not_trained_on(tmp_path):
    copy = shutil.copytree(TFRECORD, tmp_path / "copy")
    shard = min(copy.rglob("*train.tfrecord*"))
    content = bytearray(shard.read_bytes())
    # The first example's number follows its name and three headers of two bytes. It still parses.
    content[content.index(b"number") + 12] ^= 1
    shard.write_bytes(content)
    with pytest.raises(meshfit.UsageError, match=f"Record 0 of .*{shard.name} does not match"):
        read(from_tfds("squares", "train", data_dir=copy))


@pytest.mark.skipif(importlib.util.find_spec("tensorflow"), reason="TensorFlow is installed")
def test_a_dataset_that_needs_tensorflow_names_the_extra(tmp_path):
    class NeedsTensorflow(squares.Squares):
        def _generate_examples(self, numbers):
            from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow as tf

            yield 0, tf.io.gfile.GFile("anything")

    assert tfds.builder_cls("needs_tensorflow") is NeedsTensorflow
    with pytest.raises(meshfit.UsageError, match="tfds-prepare"):
        from_tfds("needs_tensorflow", "train", data_dir=tmp_path)


def test_importing_meshfit_loads_no_tfds_and_changes_nothing():
    check = """
import os, signal, sys, threading, jax
def world():
    return dict(jax.config.values), signal.getsignal(15), sys.excepthook, threading.active_count()
import flax.nnx, optax
before = world()
from meshfit import *
assert before == world() and "tensorflow_datasets" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
"""
    run([sys.executable, "-c", check, "--unknown-flag"])
