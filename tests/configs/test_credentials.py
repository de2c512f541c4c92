"""Credentials in a config are written nowhere. Every one here is made up."""

import json
import shutil

import pytest
from scaled import Scaled, fitted, rows, scaled
from support import ROOT, contents

import meshfit
from meshfit.configs.credentials import hide

PLAIN = "Zq8" * 12
TOKEN, URL = f"hf_{PLAIN}", f"postgres://me:{PLAIN}@localhost/waves"


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        *((key, "swordfish", "<secret>") for key in ("hf_token", "apiKey", "db.password")),
        ("secrets.first", "swordfish", "<secret>"),
        ("password", 123456, "<secret>"),
        ("token", PLAIN, "<secret>"),
        ("slack_token", "550e8400-e29b-41d4-a716-446655440000", "<secret>"),
        ("anything", TOKEN, "<secret>"),
        ("anything", f"sk-{PLAIN}".encode(), "<secret>"),
        ("url", URL, "postgres://me:<secret>@localhost/waves"),
        ("url", "ftp://me:p@ss@localhost/a", "ftp://me:<secret>@localhost/a"),
        ("url", f"https://localhost/a?sig={PLAIN}&v=2", "https://localhost/a?sig=<secret>&v=2"),
        ("url", "mysql://me:a/b@localhost/c", "mysql://me:<secret>@localhost/c"),
        ("path", "ftp:/me:pw@localhost/a", "ftp:/me:<secret>@localhost/a"),
        ("url", f"https://{PLAIN}@localhost/a", "https://<secret>@localhost/a"),
        ("opener", f"partial(f, token='{PLAIN}')", "partial(f, token='<secret>')"),
        ("command", "fetch --password pw a", "fetch --password <secret> a"),
        *((key, "swordfish", "<secret>") for key in ("db_pass", "creds.pass")),
        ("auth.1", "q7Zt9Kx2LmP4vB8nR1sW", "<secret>"),
        ("header", f"Bearer {PLAIN}", "Bearer <secret>"),
    ],
)
def test_a_credential_is_told_by_its_key_or_its_form(key, value, shown):
    assert hide(f"data.{key}", value) == shown


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("tokens", "data/train_tokens_0001.bin"),
        ("eos_token", "<|endoftext|>"),
        ("mask_token", "sentence_boundary_marker"),
        ("pad_token", 0),
        ("key", "image"),
        ("auth", "basic"),
        ("forward_pass", "two_sided_difference"),
        ("credentials", "keys/account.json"),
        ("hf_token", None),
        ("url", "http://localhost:8080/me@work"),
        ("name", "hf://org/name@main"),
    ],
)
def test_what_only_looks_like_one_is_kept(key, value):
    assert hide(f"data.{key}", value) is value


class Private(Scaled):
    def make_data(self):
        assert self.config.data.hf_token.endswith(PLAIN)
        return {"train": rows()}


def test_none_is_in_a_run_its_report_or_the_console_and_each_is_asked_for_again(
    tmp_path, cli, capsys
):
    run, options = (
        tmp_path / "run",
        {"cls": Private, "data__mirrors": [URL], "writers": "tensorboard"},
    )
    fitted(run, data__hf_token=TOKEN, **options)
    fitted(run, data__hf_token=f"new{PLAIN}", model__url=URL, steps=3, **options)
    said = "".join(capsys.readouterr()) + cli("report", run, "--out", tmp_path / "report.html")
    assert "model.url: None -> 'postgres://me:<secret>@localhost/waves'" in said
    assert PLAIN not in said
    assert [name for name, x in contents(tmp_path).items() if PLAIN.encode() in x] == []

    loaded = Private.load(run)
    with pytest.raises(meshfit.UsageError, match="data.hf_token is needed.*Give it again"):
        loaded.evaluate("train")
    loaded.config.data.hf_token = TOKEN
    assert loaded.evaluate("train")["examples"] == 12
    # A token that has been replaced is no other experiment.
    scaled(run, data__hf_token=f"newer{PLAIN}", model__url=URL, steps=3, **options).fit()


def test_a_report_leaves_out_those_that_a_run_in_format_1_has_kept(tmp_path, cli):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "run")
    config, start = (json.loads((run / x).read_text()) for x in ("config.json", "starts.jsonl"))
    config["data"]["password"] = PLAIN
    start["changes"] = [f"data.password: None -> {PLAIN!r}"]
    for name, content in {"config.json": config, "starts.jsonl": start}.items():
        (run / name).write_text(json.dumps(content) + "\n")
    cli("report", run, "--out", out := tmp_path / "report.html")
    assert "data.password" in out.read_text() and PLAIN not in out.read_text()
