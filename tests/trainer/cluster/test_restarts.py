"""`meshfit launch --restarts`, around programs that only pretend to train."""

import subprocess
import sys

import pytest
from support import command, run

PRELUDE = """
import os, sys
from meshfit.cluster import attempts
from meshfit.errors import NonFiniteError, UsageError
attempts.report_uncaught_errors()
attempt = int(os.environ[attempts.NAME].split(".")[1])
print("attempt", attempt)
"""
SIGNALLED_AS_IT_PAUSES = """
import os, signal
from meshfit.cli.main import main
from meshfit.cluster import launch
launch.alert = lambda text: "Starting again" in text and os.kill(os.getpid(), signal.SIGTERM)
main()
"""


def launching(script, restarts=9):
    program = [sys.executable, "-c", PRELUDE + script]
    return command(
        "launch", "--processes", 1, "--cpu-devices", 1, "--restarts", restarts, "--", *program
    )


@pytest.mark.parametrize(
    ("script", "restarts", "status", "starts", "said"),
    [
        ("attempt or os.kill(os.getpid(), 9)", 9, 0, 2, "again in 1 s (restart 1 of 9)"),
        ("sys.exit(1)", 9, 1, 3, "again in 2 s"),
        ("attempts.report(attempts.Event.SAVED); sys.exit(75)", 3, 75, 4, "restarts are used up"),
        ("sys.exit(2)", 9, 2, 1, "would fail in the same way"),
        ("raise UsageError('a mistake')", 9, 1, 1, "would fail in the same way"),
        ("raise NonFiniteError('NaN')", 9, 1, 1, "would fail in the same way"),
        ("if not attempt: raise UsageError('data') from ConnectionResetError()", 9, 0, 2, "again"),
    ],
)
@pytest.mark.slow
def test_only_what_may_pass_is_tried_again(script, restarts, status, starts, said):
    result = run(launching(script, restarts), status)
    assert result.stdout.count("attempt") == starts and said in result.stderr


def test_a_signal_to_the_launcher_ends_the_job_for_good():
    words = launching("import time; time.sleep(600)")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "[0] attempt 0\n"
        job.terminate()
        assert (job.wait(30), job.stdout.read()) == (143, "")


@pytest.mark.parametrize(("ended_with", "status"), [(1, 143), (75, 75)])
def test_a_signal_between_two_starts_gives_75_only_if_the_job_had_saved(ended_with, status):
    words = launching(f"attempts.report(attempts.Event.SAVED); sys.exit({ended_with})", 99)
    assert (
        run([sys.executable, "-c", SIGNALLED_AS_IT_PAUSES, *words[3:]], status).stdout.count(
            "attempt"
        )
        == 1
    )
