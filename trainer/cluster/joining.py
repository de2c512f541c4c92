"""Joins this process to its job."""

import os
import socket
import threading
import warnings

import jax
from jax.experimental.compilation_cache import compilation_cache

from meshfit import console
from meshfit.cluster import attempts, failures, gpus, hosts, jobs, kubernetes
from meshfit.console import notice
from meshfit.errors import UsageError


def turn_off_unsafe_cache() -> None:
    """Turns JAX's compilation cache off for several CPU processes, where only process 0 gets hits.

    From jax 0.12.1, a cached program's collectives never meet those of a newly compiled one.
    """
    settings = jax.config.values
    if (
        settings["jax_enable_compilation_cache"]
        and settings["jax_compilation_cache_dir"]
        and jax.__version_info__ >= (0, 12, 1)
        and hosts.count() > 1
        and jax.default_backend() == "cpu"
    ):
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads the setting once, at its first compile.
        notice("JAX's compilation cache is now off: it can hang a job of several CPU processes.")


# JAX's 100 seconds would keep a job's other hosts waiting that long for a dead one.
_HEARTBEAT_SECONDS = 25


def initialize(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout: float | None = None,
) -> None:
    """Joins the Slurm, Open MPI, Kubernetes or TPU job that this process is in, or the one given.

    It does nothing on a lone machine, or when called again. `Trainer` calls it; call it yourself if
    your script uses JAX before that.

    Args:
        coordinator: "host:port" of process 0, to join by hand. It needs the next two as well.
        processes: How many processes the job has.
        process_id: This one's number, from 0.
        timeout: Seconds to wait for the others: by default MESHFIT_JOIN_TIMEOUT, or 300.
    """
    console.print_only_if(hosts.is_lead)
    attempts.report_uncaught_errors()
    if jax.distributed.is_initialized():
        return
    given = (coordinator, processes, process_id)
    job = jobs.detect(os.environ) if given == (None,) * 3 else jobs.explicit(*given)
    timeout = timeout or float(os.environ.get("MESHFIT_JOIN_TIMEOUT", 300))
    if job and job.launcher == "Kubernetes":
        job = kubernetes.complete(job, timeout)
    if job is None or job.processes == 1:
        if jobs.forgot_srun(os.environ):
            warnings.warn(
                f"Slurm reserved {os.environ['SLURM_NTASKS']} tasks, but this is one process, so "
                "the rest may sit idle. Start the command with srun.",
                stacklevel=2,
            )
        return
    if _connect(job, timeout):
        failures.leave_on_uncaught_errors(job.process_id)
        if job.processes and job.process_id is not None:
            _take_gpus(job.process_id, job.processes)


def _connect(job: jobs.Job, timeout: float) -> bool:
    def give_up() -> None:
        console.alert(
            f"error: Expected {job.processes or 'more'} processes from {job.launcher}, "
            f"but fewer arrived at {job.coordinator or 'the coordinator'} in {timeout:g} s. Check "
            "that all were started, with ids of their own, and can reach it."
        )
        os._exit(2)

    # JAX aborts the process when its own time runs out, so there is no exception to catch.
    timer = threading.Timer(timeout, give_up)
    timer.start()
    # Otherwise JAX takes SIGTERM for itself, and the process ignores it.
    jax.config.update("jax_enable_preemption_service", False)
    on_loopback = (job.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            job.coordinator,
            job.processes,
            job.process_id,
            local_device_ids=local_device_ids(),
            cluster_detection_method=job.detection,
            initialization_timeout=int(timeout) + 30,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=job.coordinator if on_loopback else None,
        )
    except RuntimeError as error:
        if not _is_too_late(error):
            raise
        if job.launcher == "a TPU VM" and jax.process_count() == 1:
            return False
        raise UsageError(
            f"JAX was used before this process joined its job ({job.launcher}). Call "
            "meshfit.initialize() at the top of the script, before any array is made."
        ) from None
    finally:
        timer.cancel()
    return True


def local_device_ids() -> list[int] | None:
    """An empty list stops JAX from giving each process of a Slurm or MPI job a single GPU."""
    return None if "JAX_LOCAL_DEVICE_IDS" in os.environ else []


def _is_too_late(error: RuntimeError) -> bool:
    """Whether joining failed because JAX's backends had started, which only the text shows."""
    return "must be called before" in str(error)


def own_gpus() -> list[str]:
    if jax.config.values["jax_platforms"] == "cpu":
        return []
    return gpus.visible_gpus(os.environ, socket.gethostname(), gpus.installed_gpus())


def _take_gpus(process_id: int, processes: int) -> None:
    """Hides other processes' GPUs from JAX. It must run before the backend starts."""
    visible = own_gpus()
    if chosen := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        visible = [visible[i] for i in map(int, chosen.split(",")) if i < len(visible)]
    everyone = hosts.Channel(place=(process_id, processes)).exchange(visible)
    if chosen:
        gpus.refuse_shared(everyone)
    elif own := gpus.assign_gpus(everyone)[process_id]:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
