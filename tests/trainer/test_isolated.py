"""What could reach for a cloud host runs in a pytest of its own, with only loopback."""

import sys

import pytest
from support import ROOT, run

emulator = pytest.importorskip("emulator")


@pytest.mark.slow
@pytest.mark.skipif(not emulator.can_isolate(), reason="needs user namespaces, unshare and ip")
@pytest.mark.parametrize("name", ["in_a_bucket", "on_nodes"])
def test_with_no_network(name, tmp_path, quick_code):
    words = ["-q", "--tb=short", f"--basetemp={tmp_path}", ROOT / f"tests/programs/{name}.py"]
    result = run(emulator.isolated([sys.executable, "-m", "pytest", *words]), timeout=900)
    assert "passed" in result.stdout and "skipped" not in result.stdout
