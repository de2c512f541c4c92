import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import contents, logged, mlp, run, train_command

import meshfit
from meshfit.callbacks import Sample

URL = "postgres://me:hunter22@localhost/waves"


def samples(model):
    return {"text": "<b>*hi*</b>", "picture": np.array([[0.0, 0.5], [1.0, 2.0]])}


def test_tensorboard_reads_the_log_with_each_step_once(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {
        "workdir": tmp_path,
        "writers": "tensorboard",
        "log_every": 1,
        "log_norms": True,
        "checkpoint__every": 2,
    }
    mlp(steps=4, **options).fit()
    shutil.rmtree(tmp_path / "checkpoints/4")
    mlp(**options).fit([Sample(samples, every=100)])
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    scalars = events.Scalars("train/loss")
    assert [event.step for event in scalars] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in scalars] == pytest.approx(
        [x["loss"] for x in logged(tmp_path)]
    )
    for tag in ("train/grad_norm_max", "weight_norm/up/bias", "update_norm/down/kernel"):
        expected = [line[tag.removeprefix("train/")] for line in logged(tmp_path)]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)
    assert "train/grad_norm_max_step" not in events.Tags()["scalars"]
    (picture,) = events.Images("samples/picture")
    pixels = np.asarray(Image.open(io.BytesIO(picture.encoded_image_string)))
    assert picture.step == 6 and pixels[..., 0].tolist() == [[0, 128], [255, 255]]
    (text,) = events.Tensors("samples/text/text_summary")
    assert text.tensor_proto.string_val == [b"    <b>*hi*</b>"]
    assert logged(tmp_path, "samples") == [{"step": 6, "split": "samples", "text": "<b>*hi*</b>"}]


def test_a_writer_of_ones_own():
    calls = []

    class Mine:
        def write(self, step, split, values):
            calls.append((step, split, "loss" in values))

        def close(self):
            calls.append("closed")

    mlp(log_every=4, methods={"make_writers": lambda: [Mine()]}).fit()
    assert calls == [(4, "train", True), (6, "train", True), "closed"]


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path):
    pytest.importorskip("wandb")
    for steps in (2, 4):
        run(train_command(tmp_path, steps=steps, log_every=2, writers="wandb", data__name=URL))
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert b"me:<secret>@" in files[0].read_bytes()
    # W&B records the command line by itself, apart from the config that it is given.
    assert [name for name, x in contents(tmp_path).items() if b"hunter22" in x] == []
    for file, line in zip(files, logged(tmp_path), strict=True):
        assert (
            b"train/loss" in file.read_bytes()
            and json.dumps(line["loss"]).encode()[:12] in file.read_bytes()
        )


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "starts.jsonl"])
def test_a_log_in_a_wide_encoding_is_named_and_left_alone(name, encoding, tmp_path):
    mlp(workdir=tmp_path, steps=1).fit()
    content = (tmp_path / name).read_text().encode(encoding)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(meshfit.UsageError, match=f"{name} has no line that.*Save it as UTF-8"):
        mlp(workdir=tmp_path, steps=2).fit()
    assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_resaved_log_is_read_and_a_line_that_is_not_utf8_is_kept(newline, tmp_path):
    mlp(workdir=tmp_path, steps=2, log_every=1).fit()
    log = tmp_path / "metrics.jsonl"
    content = log.read_text().replace("\n", newline).encode("utf-8-sig")
    log.write_bytes(content := content + '{"step": 2, "note": "café"}\r\n'.encode("latin-1"))
    with pytest.warns(UserWarning, match="caf.*metrics-edited-1.jsonl"):
        mlp(workdir=tmp_path, steps=3, log_every=1).fit()
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3]
    assert (tmp_path / "metrics-edited-1.jsonl").read_bytes() == content


@pytest.mark.parametrize("split", ["extra", "train"])
def test_a_callback_may_log_any_name(split, capsys):
    class Speed(meshfit.Callback):
        def on_step(self, run):
            run.log({"examples_per_second": 5.0}, split)
            run.log(
                {"examples_per_second": "fast", "data_wait": [1], "data_wait_by_host": 2}, split
            )

    mlp(steps=1).fit([Speed()])
    assert f"{split}  examples_per_second 5\n" in capsys.readouterr().out
