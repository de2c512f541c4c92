"""`meshfit launch`: starts a job's processes on this machine, and restarts them after a crash."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import IO

from meshfit.cluster import attempts, gpus, jobs
from meshfit.cluster.attempts import Event
from meshfit.console import alert
from meshfit.errors import UsageError

# After one process fails: how long the others have to end by themselves, then after SIGTERM.
_GRACE_SECONDS = 5.0
_MOST_UNSAVED_STARTS = 3
_LONGEST_PAUSE_SECONDS = 60
_NOISE = re.compile(rb"\[Gloo\] Rank|connected peer ranks")


def run_job(command: Sequence[str], processes: int, cpu_devices: int | None, restarts: int) -> int:
    """Runs `command` as a job, restarting it up to `restarts` times. Returns the last status."""
    launcher, name = Launcher(command, processes, cpu_devices), uuid.uuid4().hex
    unsaved, pause = 0, 0.5
    for attempt in range(restarts + 1):
        with tempfile.TemporaryDirectory(prefix="meshfit-") as folder:
            status = launcher.run({attempts.NAME: f"{name}.{attempt}", attempts.FOLDER: folder})
            events = os.listdir(folder)
        if not (status and restarts) or launcher.signal:
            break
        unsaved = 0 if Event.SAVED in events else unsaved + 1
        if reason := _reason_to_stop(status, events, unsaved, attempt == restarts):
            alert(f"Not starting again: {reason}.")
            break
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if unsaved else 1
        alert(f"Starting again in {pause:g} s (restart {attempt + 1} of {restarts}).")
        until = time.monotonic() + pause
        while time.monotonic() < until and not launcher.signal:
            time.sleep(0.05)
        if launcher.signal:
            # 75 says that the job has saved, which one that crashed has not.
            is_preempted = status == os.EX_TEMPFAIL and launcher.signal == signal.SIGTERM
            return status if is_preempted else 128 + launcher.signal
    return status


def _reason_to_stop(status: int, events: Collection[str], unsaved: int, is_last: bool) -> str:
    if (status == 2 or Event.PERMANENT in events) and Event.TRANSIENT not in events:
        return "the same command would fail in the same way"
    if status == 130:
        return "it was interrupted"
    if unsaved == _MOST_UNSAVED_STARTS:
        return f"{unsaved} starts in a row have failed with no new checkpoint"
    return "the restarts are used up" if is_last else ""


def environments(
    env: Mapping[str, str],
    processes: int,
    cpu_devices: int | None,
    installed: Sequence[str],
    port: int,
) -> list[dict[str, str]]:
    """The environment of each process: its place in the job, and its share of the devices."""
    shared = {
        **env,
        jobs.COORDINATOR: f"127.0.0.1:{port}",
        jobs.PROCESSES: str(processes),
        "PYTHONUNBUFFERED": "1",
    }
    if cpu_devices:
        shared |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}
    result = [shared | {jobs.PROCESS_ID: str(i)} for i in range(processes)]
    if visible := gpus.visible_gpus(shared, "this machine", installed):
        entries = env.get("CUDA_VISIBLE_DEVICES", ",".join(visible)).split(",")
        for own, indices in zip(result, gpus.assign_gpus([visible] * processes), strict=True):
            own["CUDA_VISIBLE_DEVICES"] = ",".join(entries[i].strip() for i in indices)
        if spare := len(visible) % processes:
            alert(f"warning: {spare} of {len(visible)} GPUs are left unused.")
    return result


class Launcher:
    """Starts and ends a job's processes, and forwards this process's signals to them."""

    def __init__(self, command: Sequence[str], processes: int, cpu_devices: int | None) -> None:
        self.signal = 0
        self._command, self._processes, self._cpu_devices = command, processes, cpu_devices
        self._installed = [] if cpu_devices else gpus.installed_gpus()
        self._children: list[subprocess.Popen[bytes]] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._forward)

    def _forward(self, number: int, _: object) -> None:
        self.signal = signal.SIGTERM if number == signal.SIGHUP else number
        for child in self._children:
            child.send_signal(self.signal)

    def run(self, extra_env: Mapping[str, str]) -> int:
        """Runs the job once. Returns the status of the first process to fail, or 0."""
        envs = environments(
            {**os.environ, **extra_env},
            self._processes,
            self._cpu_devices,
            self._installed,
            _free_port(),
        )
        children = self._children = []
        relays = []
        try:
            children.extend(_start(self._command, env) for env in envs)
            if self.signal:  # It came while they were being started.
                return 128 + self.signal
            for index, child in enumerate(children):
                for pipe, out in ((child.stdout, sys.stdout), (child.stderr, sys.stderr)):
                    relays.append(threading.Thread(target=_relay, args=(pipe, out.buffer, index)))
                    relays[-1].daemon = True
                    relays[-1].start()
            return _wait(children)
        finally:
            for child in children:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # The group: what it started goes too.
                child.wait()
            for relay in relays:
                relay.join(timeout=2)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start(command: Sequence[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Its own session, or the terminal's Ctrl-C and ours would count as two.
            start_new_session=True,
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
    except OSError as error:
        raise UsageError(
            f"Cannot run {command[0]!r}: {error.strerror}. Check the command."
        ) from None


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _relay(pipe: IO[bytes], out: IO[bytes], index: int) -> None:
    for line in pipe:
        if line.strip() and not _NOISE.search(line):
            with contextlib.suppress(OSError):  # Keep reading, or the child would block.
                out.write(b"[%d] %s\n" % (index, line.rstrip(b"\n")))
                out.flush()


def _wait(children: Sequence[subprocess.Popen[bytes]]) -> int:
    status, failed_at, is_terminating = 0, 0.0, False
    while True:
        codes = [child.poll() for child in children]
        if not status and any(codes):
            index, code = next((i, code) for i, code in enumerate(codes) if code)
            status, failed_at = (code if code > 0 else 128 - code), time.monotonic()
            how = f"exited with status {code}" if code > 0 else f"was ended by signal {-code}"
            alert(f"process {index} {how}.")
        waited = time.monotonic() - failed_at if status else 0.0
        if None not in codes or waited > 2 * _GRACE_SECONDS:
            return status
        if waited > _GRACE_SECONDS and not is_terminating:
            is_terminating = True
            for child in children:
                child.terminate()
        time.sleep(0.02)
