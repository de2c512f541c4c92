"""The docs' code runs, and their references hold."""

import re
import runpy

import pytest
from support import ROOT, blocks, run_page

import meshfit

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    run_page(page, PAGES[0], tmp_path, monkeypatch)


def test_the_config_reference_matches_the_defaults():
    script = runpy.run_path(str(ROOT / "docs/write_config_table.py"))
    page = script["PAGE"].read_text("utf-8")
    assert "| `steps` |" in page and script["updated"](page) == page


def test_every_public_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    modules = [meshfit, meshfit.data, meshfit.metrics, meshfit.callbacks, meshfit.strategies]
    modules.append(meshfit.layers)
    names = [name for module in modules for name in module.__all__]
    names += [
        name for cls in (meshfit.Trainer, meshfit.Callback) for name in vars(cls) if name[0] != "_"
    ]
    assert [name for name in names if not re.search(rf"[`.@]{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
