"""The real `huggingface_hub`, against a stand-in for the Hub on loopback."""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import safetensors.numpy
from decoders import SIZES, export, tiny_weights, tuner
from flax import nnx
from support import assert_same

import meshfit

OLD, NEW = "a" * 40, "b" * 40
CONFIG = json.dumps({"model_type": "llama", **SIZES}).encode()


def release(seed=0, **more):
    weights = safetensors.numpy.save(tiny_weights(seed))
    return {"config.json": CONFIG, "model.safetensors": weights, **more}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, words = self.server, urlsplit(self.path).path.removeprefix("/api/models").split("/")
        _, _, name, kind, revision, *rest = map(unquote, words)
        file, commit = "/".join(rest), hub.branches.get(revision, revision)
        if name != "tiny":
            return self.answer(401, code="GatedRepo" if name == "gated" else "RepoNotFound")
        if commit not in hub.commits:
            return self.answer(404, code="RevisionNotFound")
        files = hub.commits[commit]
        if kind == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(x), "oid": OLD} for n, x in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if kind == "revision":
            return self.answer(200, json.dumps({"id": "org/tiny", "sha": commit}).encode())
        if file not in files:
            return self.answer(404, code="EntryNotFound", commit=commit)
        if self.command == "GET":
            hub.sent.append(file)
        self.answer(200, files[file], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", code="", commit=""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": len(body)}
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits, server.branches, server.sent = {OLD: release()}, {"main": OLD}, []
    server.cache, address = tmp_path / "cache", f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    server.close = lambda: (server.shutdown(), server.server_close())
    yield server
    server.close()


def from_hub(name, **options):
    return meshfit.from_hub(name, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    "name, message",
    [
        ("org/gated", "org/gated is gated. Accept its terms.*hf auth login"),
        ("org/absent", "org/absent was not found.*If it is private"),
        ("org/tiny@v9", "has no revision v9"),
        ("./my/model/folder", "neither a folder nor a repository"),
        ("hf://", "no address on the Hub"),
    ],
)
def test_a_repository_that_cannot_be_had_gets_the_fix(hub, name, message):
    with pytest.raises(meshfit.UsageError, match=message):
        from_hub(name)


def test_no_network_and_no_extra_get_the_fix(hub, monkeypatch):
    hub.close()
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the library's attempts.
    with pytest.raises(meshfit.UsageError, match="not in the cache.*hf download org/tiny"):
        from_hub("org/tiny")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(meshfit.UsageError, match="Install meshfit's hub extra"):
        from_hub("org/tiny")


def test_a_pickle_is_not_even_downloaded(hub):
    hub.commits[OLD] = {"config.json": CONFIG, "pytorch_model.bin": b"pickle"}
    for address in ("hf://org/tiny", "hf://org/tiny/pytorch_model.bin"):
        with pytest.raises(meshfit.UsageError, match="pickle.*save it as safetensors"):
            meshfit.read_weights(address)
    assert hub.sent == ["config.json"]


def test_an_address_may_name_a_revision_and_a_file(hub):
    hub.commits[NEW] = release(1, **{"parts/a.safetensors": release(2)["model.safetensors"]})
    hub.branches["refs/pr/1"] = NEW
    for seed, tail in enumerate(["", "@refs%2Fpr%2F1", f"@{NEW}/parts/a.safetensors"]):
        head = meshfit.read_weights(f"hf://org/tiny{tail}")["lm_head.weight"]
        assert_same(head.T[2:5, 1], tiny_weights(seed)["lm_head.weight"][1, 2:5])


def test_shards_that_were_downloaded_beforehand_need_no_network(hub, monkeypatch):
    import huggingface_hub

    weights = tiny_weights()
    files = {name: f"{index}.safetensors" for index, name in enumerate(weights)}
    hub.commits[OLD] = {file: safetensors.numpy.save({n: weights[n]}) for n, file in files.items()}
    index = json.dumps({"weight_map": files}).encode()
    hub.commits[OLD] |= {"config.json": CONFIG, "model.safetensors.index.json": index}
    huggingface_hub.snapshot_download("org/tiny")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.close()
    assert_same(as_arrays(meshfit.read_weights("hf://org/tiny")), weights)


def as_arrays(weights):
    return {name: np.asarray(array) for name, array in weights.items()}


def revisions(workdir):
    lines = Path(workdir, "starts.jsonl").read_text().splitlines()
    return [json.loads(line)["revisions"] for line in lines]


@pytest.mark.slow
def test_a_run_keeps_its_revision_and_reads_the_weights_once(hub, tmp_path):
    hub.commits[OLD] |= {"tokenizer.json": b"old", "modeling.py": b"raise SystemExit"}
    options = {"lora__rank": 2, "workdir": tmp_path / "run"}
    first = tuner("org/tiny", steps=1, **options)
    assert first._engine.program.layout.params["lm_head"]["kernel"].shape == (16, 48)
    assert hub.sent == ["config.json"]
    first.fit()
    first.config.update(steps=2)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    first.fit()

    # A push that changes even the shapes, and a machine with an empty cache.
    wider = json.dumps({"model_type": "llama", **SIZES, "hidden_size": 32}).encode()
    hub.commits[NEW], hub.branches["main"] = release(1) | {"config.json": wider}, NEW
    shutil.rmtree(hub.cache)
    hub.sent.clear()
    options |= {"workdir": tmp_path / "fork", "resume_from": str(tmp_path / "copy")}
    second = tuner("org/tiny", steps=2, **options)
    second.fit()
    assert_same(second.state.params, first.state.params)
    assert hub.sent == []
    assert revisions(tmp_path / "run") + revisions(tmp_path / "fork") == [{"org/tiny": OLD}] * 3

    out = export(type(first).load(tmp_path / "run"), tmp_path / "adapter", "adapter")
    about = json.loads((out / "adapter_config.json").read_text())
    assert (about["base_model_name_or_path"], about["revision"]) == ("org/tiny", OLD)
    assert (out / "tokenizer.json").read_bytes() == b"old"
    # The run has its own small files. The weights are fetched only to check the adapter's base.
    assert hub.sent == ["config.json", "model.safetensors"]
