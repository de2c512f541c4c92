import asyncio
import gc
import io
import sys

import pytest
from support import PROGRAM

from meshfit.cli.main import main
from meshfit.console import is_closed_loop, quiet_abandoned_transfers


@pytest.mark.parametrize(("file", "shown"), [("orbax/writing.py", False), ("mine.py", True)])
@pytest.mark.slow
def test_only_orbax_tasks_fail_in_silence(file, shown, caplog):
    module = {}
    exec(compile("async def write(): raise OSError('no room')", file, "exec"), module)

    async def abandon():
        await asyncio.wait([asyncio.create_task(module["write"]())])

    quiet_abandoned_transfers()
    asyncio.run(abandon())
    gc.collect()
    assert ("no room" in caplog.text) == shown


@pytest.mark.parametrize(("encoding", "times"), [("ascii", "?"), ("latin-1", "×")])
@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_narrow_terminal_ends_no_command(command, encoding, times, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding))
    with pytest.raises(SystemExit, match="^0$"):
        main([command, "--config", str(PROGRAM), f"--config.workdir={tmp_path}/試し"])
    assert f" {times} cpu" in terminal.buffer.getvalue().decode(encoding)


def test_a_closed_loop_is_told_from_other_errors():
    loop = asyncio.new_event_loop()
    loop.close()
    with pytest.raises(RuntimeError) as caught:
        loop.call_soon_threadsafe(print)
    assert is_closed_loop(caught.value) and not is_closed_loop(RuntimeError("no room"))
