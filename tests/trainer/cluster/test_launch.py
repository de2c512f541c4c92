import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, run, wait_until


def launching(script):
    prelude = "import os, subprocess, sys, time; rank = int(os.environ['JAX_PROCESS_ID'])\n"
    return command(
        "launch", "--processes", 2, "--cpu-devices", 1, "--", sys.executable, "-c", prelude + script
    )


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def test_output_is_labelled():
    result = run(launching("print('out', rank); print('err', rank, file=sys.stderr)"))
    assert sorted(result.stdout.splitlines()) == ["[0] out 0", "[1] out 1"]
    assert sorted(result.stderr.splitlines()) == ["[0] err 0", "[1] err 1"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_the_first_failure_gives_the_status_and_nothing_is_left():
    script = (
        "print(subprocess.Popen(['sleep', '600']).pid); sys.exit(7) if rank else time.sleep(600)"
    )
    pids = [line.split()[1] for line in run(launching(script), status=7).stdout.splitlines()]
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_alive, pids)), 10)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_processes_go_when_the_launcher_is_signalled(number):
    with subprocess.Popen(
        launching("print(os.getpid()); time.sleep(600)"), stdout=subprocess.PIPE
    ) as job:
        pids = [int(job.stdout.readline().split()[1]) for _ in range(2)]
        job.send_signal(number)
        assert job.wait(30) == (143 if number == signal.SIGTERM else -9)
    wait_until(lambda: not any(map(is_alive, pids)), 10)


def test_a_missing_command_is_a_usage_error():
    result = run(
        command("launch", "--processes", 2, "--cpu-devices", 1, "--", "no-such-program"), status=2
    )
    assert "Cannot run 'no-such-program'" in result.stderr
