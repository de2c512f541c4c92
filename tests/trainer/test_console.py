import asyncio
import gc

import pytest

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


def test_a_closed_loop_is_told_from_other_errors():
    loop = asyncio.new_event_loop()
    loop.close()
    with pytest.raises(RuntimeError) as caught:
        loop.call_soon_threadsafe(print)
    assert is_closed_loop(caught.value) and not is_closed_loop(RuntimeError("no room"))
