import json
import os
import re
import shutil
from html.parser import HTMLParser

import pytest
from support import mlp, run, trained

import meshfit
from meshfit.callbacks import Sample
from meshfit.reporting.report import write_report
from meshfit.reporting.writers import SPIKES

HOSTILE = "<img src=x onerror=alert(1)>$\\frac$&amp;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    first, second = root / "plain", root / "<script>&"
    trained("fsdp", workdir=first, log_every=2, steps=4)
    trained("fsdp", workdir=first, log_every=2)
    other = mlp(workdir=second, log_every=2, data__note=HOSTILE)
    other.fit([Sample(lambda model: {HOSTILE: 1.0, "text": HOSTILE}, every=3)])
    log = first / "metrics.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n") + b'{"step": 8, "sp')
    write_report([str(first), str(second)], root / "report.html")
    return root / "report.html"


def check(page):
    assert page.tags.count("svg") == 7
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert {"<script>&", HOSTILE, f"samples/{HOSTILE}", "steps: 4 -> 6", "axis 1 over data"} <= set(
        page.texts
    )
    assert {"train/data_wait", "strategy.name", '"fsdp"', "404 B"} <= set(page.texts)  # 808 × 4 / 8


def test_the_page_is_whole_and_text_stays_text(report):
    html = report.read_text("utf-8")
    check(Page(html))
    assert not re.search(r'(src|href)="(?!#)', html)


def test_norms_are_a_picture_of_layers_against_steps(tmp_path):
    trained(devices=1, steps=1, workdir=tmp_path)
    by_layer = {10: [1, 1, 100, None], 2: [0, 1, 1, 1]}
    lines = [
        {"step": 5 * (i + 1), "split": "train", "loss": 1.0, f"grad_norm/{HOSTILE}": 10}
        | {f"grad_norm/layers/{layer}/kernel": norms[i] for layer, norms in by_layer.items()}
        for i in range(4)
    ]
    spike = {"step": 12, "split": SPIKES, "grad_norm": 9.0, "median": 1.0, "examples": [3, HOSTILE]}
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in [*lines, spike]))
    write_report([str(tmp_path)], tmp_path / "out.html")
    page = Page(html := (tmp_path / "out.html").read_text("utf-8"))
    assert {HOSTILE, f"3, {HOSTILE}", "layers/*/kernel × 2", "100", "20"} <= set(page.texts)
    # The loss's curve, two bands and the scale.
    assert "img" not in page.tags and page.tags.count("svg") == 4
    band = html.partition("kernel × 2")[2].partition("</svg>")[0]
    assert dict(re.findall(r'stroke="(.*?)" d="(.*?)"', band)) == {
        "#d55e00": "M0 0H250",  # Zero, in layer 2 at the top.
        "#440154": "M250 0H1000M0 1H500",  # The two ends of viridis.
        "#fde725": "M500 1H750",
    }


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_builds_the_same_page(report, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    options = [f"--user-data-dir={tmp_path}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    check(
        Page(
            run(["chromium", *(f"--{f}" for f in flags.split()), *options, report.as_uri()]).stdout
        )
    )


def test_a_folder_that_is_no_run_is_named(tmp_path):
    with pytest.raises(meshfit.UsageError, match="is not a run directory"):
        write_report([str(tmp_path)], tmp_path / "out.html")
