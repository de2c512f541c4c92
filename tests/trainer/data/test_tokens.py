import gzip
import io

import numpy as np
import pytest

import meshfit
from meshfit import data

TOKENS = np.arange(100, 141)


def llm_c(tokens=TOKENS, magic=20240520, dtype="<u2", count=None):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(tokens) if count is None else count
    return header.tobytes() + tokens.astype(dtype).tobytes()


def saved(save, tokens=TOKENS):
    save(file := io.BytesIO(), tokens)
    return file.getvalue()


def read(tmp_path, content, dtype=None):
    (tmp_path / "train.bin").write_bytes(content)
    source = data.from_tokens(tmp_path / "train.bin", 4, dtype=dtype)
    return np.concatenate([source[i]["inputs"] for i in range(len(source))])


@pytest.mark.parametrize("dtype", [None, "uint16"])
@pytest.mark.parametrize(
    ("magic", "stored", "offset"), [(20240520, "<u2", 0), (20240801, "<u4", 10**5), (7, "<u4", 0)]
)
def test_the_header_of_llm_c_is_no_tokens(magic, stored, offset, dtype, tmp_path):
    got = read(tmp_path, llm_c(TOKENS + offset, magic, stored), dtype)
    np.testing.assert_array_equal(got, TOKENS[:-1] + offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (llm_c()[:-2], "promises 41 tokens of uint16, but 80 bytes"),
        (llm_c() * 2, "joined to another"),
        (llm_c()[:12], "but 0 bytes"),
        (llm_c(magic=20240522), "multiple-choice"),
        (TOKENS.astype("<u4").tobytes(), "wider dtype"),
        (TOKENS.astype("<i8").tobytes(), "wider dtype"),
        (saved(np.savez), "zip archive"),
        (saved(np.save)[:-8], "cannot be mapped"),
        (gzip.compress(llm_c()), "gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(content, message, tmp_path):
    with pytest.raises(meshfit.UsageError, match=message):
        read(tmp_path, content, "uint16")


def test_a_separator_ends_a_segment_and_restarts_the_positions(tmp_path):
    np.save(file := tmp_path / "a.npy", np.array([5, 0, 6, 7, 0, 0, 8, 9, 3, 4, 0], "uint8"))
    first, second = data.from_tokens(file, 5, separator=0)
    assert [first["segments"].tolist(), first["positions"].tolist()] == [
        [1, 1, 2, 2, 2],
        [0, 1, 0, 1, 2],
    ]
    assert [second["segments"].tolist(), second["positions"].tolist()] == [
        [1, 2, 2, 2, 2],
        [0, 0, 1, 2, 3],
    ]
    with pytest.raises(meshfit.UsageError, match="separator=256 cannot be among the uint8"):
        data.from_tokens(file, 5, separator=256)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("clean", "span"), [(llm_c(), 16), (saved(np.save), 80)], ids=["c", "npy"])
def test_a_damaged_header_is_refused_or_leaves_the_tokens_whole(clean, span, tmp_path):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(400):
        content = bytearray(clean[: rng.choice([len(clean), rng.integers(span, len(clean))])])
        for spot in rng.integers(span, size=rng.integers(1, 4)):
            content[spot] = rng.integers(256)
        try:
            got = read(tmp_path, content)
        except meshfit.UsageError:
            refused += 1
        else:
            assert span == 80 or list(got) == list(TOKENS[:-1])  # NumPy's may name another dtype.
    assert 100 < refused < 400
