import json
import os
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import meshfit

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))


def write(file, **values):
    save_file({name: np.array([x], jnp.bfloat16) for name, x in values.items()}, file)


def read(path):
    return {name: float(np.asarray(x)[0]) for name, x in meshfit.read_weights(path).items()}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "snapshots" / "abc"
    folder.mkdir(parents=True)
    write(folder / FIRST, a=1)
    write(folder / SECOND, b=2)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}))
    return folder


def test_a_folder_follows_its_index(folder):
    write(folder / "old.safetensors", a=-7, c=3)
    write(folder / SECOND, a=-8, b=2)
    assert read(folder) == {"a": 1, "b": 2}


def test_the_hubs_cache_is_read_through_its_links(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert read(folder) == read(folder / INDEX) == {"a": 1, "b": 2}
    assert read(folder / FIRST) == {"a": 1}
    with pytest.raises(meshfit.UsageError, match="one of the folders in .*snapshots"):
        read(tmp_path)
    (tmp_path / "blobs/0").unlink()
    with pytest.raises(meshfit.UsageError, match="is a link to ../../blobs/0.*cp -rL"):
        read(folder)


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ([SECOND], None, f"{SECOND} is missing"),
        ([SECOND, INDEX], None, "1 of the 2 shards"),
        ([INDEX], "old.safetensors", f"a is in both {FIRST} and old.safetensors"),
        ([], "model.safetensors", "several sets of weights"),
        ([], SECOND, "not there: 'b'"),
        ([FIRST, SECOND, INDEX], "pytorch_model.bin", "only pickles"),
    ],
)
def test_an_ambiguous_or_partial_folder_is_refused(removed, added, message, folder):
    for name in removed:
        (folder / name).unlink()
    if added:
        write(folder / added, a=-7)
    with pytest.raises(meshfit.UsageError, match=message):
        read(folder)


def test_archives(tmp_path):
    np.savez(tmp_path / "w.npz", a=np.array([1.5], jnp.bfloat16))
    assert read(tmp_path / "w.npz") == {"a": 1.5}
    with zipfile.ZipFile(tmp_path / "w.pt", "w") as archive:
        archive.writestr("w/data.pkl", b"")
    with pytest.raises(meshfit.UsageError, match="pickle from PyTorch"):
        read(tmp_path / "w.pt")


def test_an_index_past_the_limit_is_not_read(folder):
    os.truncate(folder / INDEX, 2**40)  # Sparse, and more than could be held.
    with pytest.raises(meshfit.UsageError, match="over the limit of 32 MiB"):
        read(folder)


def test_a_damaged_index_is_refused_or_gives_true_values(folder):
    rng, clean, refused = np.random.default_rng(0), (folder / INDEX).read_bytes(), 0
    odd = [None, 3, [], {}, [FIRST], "", ".", "/", f"../abc/{FIRST}", "\0", "\ud800", "x" * 5000]
    texts = [json.dumps({"weight_map": x}).encode() for y in odd for x in (y, {"a": y})]
    for _ in range(500):
        text, spot = bytearray(clean), rng.integers(len(clean))
        text[spot : spot + rng.integers(3)] = rng.choice(list(b'{}[]",: \\/.0a\xff'), 1).tolist()
        texts.append(text)
    for text in texts:
        (folder / INDEX).write_bytes(text)
        try:
            assert read(folder).items() <= {"a": 1, "b": 2}.items()
        except meshfit.UsageError:
            refused += 1
    assert 100 < refused < len(texts)
