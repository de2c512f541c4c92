"""Reads the job that this process belongs to from what its launcher put in the environment."""

import dataclasses
import re
import zlib
from collections.abc import Mapping

from meshfit.errors import UsageError

COORDINATOR, PROCESSES, PROCESS_ID = (
    "JAX_COORDINATOR_ADDRESS",
    "JAX_NUM_PROCESSES",
    "JAX_PROCESS_ID",
)
_LOOPBACK = "127.0.0.1"  # A job on one node stays there.


@dataclasses.dataclass(frozen=True)
class Job:
    """A process's place in a job. JAX fills in the fields that are None, by `detection`."""

    launcher: str
    processes: int | None = None
    process_id: int | None = None
    coordinator: str | None = None
    detection: str | None = "deactivate"


def detect(env: Mapping[str, str]) -> Job | None:
    """The job in `env`, or None on a lone machine. The launcher nearest to this process wins."""
    job = _explicit(env) or _open_mpi(env) or _slurm(env) or _tpu(env) or _kubernetes(env)
    if job is None and COORDINATOR in env:
        raise UsageError(
            f"{COORDINATOR} is set. Set {PROCESSES} and {PROCESS_ID} too, or unset it."
        )
    return None if job is None or job.processes == 1 else job


def explicit(coordinator: str | None, processes: int | None, process_id: int | None) -> Job:
    if coordinator is None or processes is None or process_id is None:
        raise UsageError(
            "Joining by hand needs the coordinator, the number of processes and this process's id "
            f"({COORDINATOR}, {PROCESSES}, {PROCESS_ID}), but got {coordinator}, {processes} and "
            f"{process_id}."
        )
    if not coordinator.rpartition(":")[2].isdigit() or ":" not in coordinator:
        raise UsageError(f"The coordinator {coordinator!r} must be of the form 'host:port'.")
    if not 0 <= process_id < processes:
        raise UsageError(f"Process id {process_id} must be from 0 to {processes - 1}.")
    return Job("explicit coordinates", processes, process_id, coordinator)


def _number(env: Mapping[str, str], *names: str) -> int | None:
    name = next((name for name in names if name in env), None)
    if name and not env[name].strip().isdigit():
        raise UsageError(f"{name}={env[name]!r} must be a whole number.")
    return int(env[name]) if name else None


def _explicit(env: Mapping[str, str]) -> Job | None:
    if PROCESSES not in env and PROCESS_ID not in env:
        return None
    if _number(env, PROCESSES) == 1 and PROCESS_ID not in env:
        return Job("explicit coordinates", 1)
    process_id = _number(env, PROCESS_ID, "JOB_COMPLETION_INDEX")
    return explicit(env.get(COORDINATOR), _number(env, PROCESSES), process_id)


def _coordinator(env: Mapping[str, str], host: str | None, *job_keys: str) -> str | None:
    """The coordinator's address: `host`, at a port derived from the job's `job_keys` in `env`."""
    if COORDINATOR in env or not host:
        return env.get(COORDINATOR)
    job = "/".join(env.get(key, "") for key in job_keys)
    return f"{host}:{env.get('JAX_COORDINATOR_PORT', 61440 + zlib.crc32(job.encode()) % 4096)}"


def _open_mpi(env: Mapping[str, str]) -> Job | None:
    if (count := _number(env, "OMPI_COMM_WORLD_SIZE")) is None:
        return None
    one_node = _number(env, "OMPI_COMM_WORLD_LOCAL_SIZE") == count
    host = _LOOPBACK if one_node else None
    coordinator = _coordinator(env, host, "PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri")
    if coordinator is None and count > 1 and "OMPI_MCA_orte_hnp_uri" not in env:
        raise UsageError(
            "This Open MPI does not say where rank 0 runs. Add "
            f"`-x {COORDINATOR}=FIRST_HOST:PORT` to mpirun."
        )
    rank = _number(env, "OMPI_COMM_WORLD_RANK")
    return Job("Open MPI", count, rank, coordinator, "deactivate" if coordinator else "ompi")


def _slurm(env: Mapping[str, str]) -> Job | None:
    # Only srun sets this. A batch script has the other variables, but is one process.
    if "SLURM_STEP_NODELIST" not in env:
        return None
    count = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    # JAX's own reading of the list drops what follows a range, as in "node[1-4]-ib".
    first = re.sub(r"\[(\d+)[^][]*\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    host = _LOOPBACK if _number(env, "SLURM_STEP_NUM_NODES") == 1 else first
    coordinator = _coordinator(env, host, "SLURM_JOB_ID", "SLURM_STEP_ID")
    return Job("Slurm", count, _number(env, "SLURM_PROCID"), coordinator)


def forgot_srun(env: Mapping[str, str]) -> bool:
    return "SLURM_STEP_NODELIST" not in env and (_number(env, "SLURM_NTASKS") or 1) > 1


def _tpu(env: Mapping[str, str]) -> Job | None:
    if env.get("JAX_PLATFORMS") == "cpu":
        return None
    workers = env.get("TPU_PROCESS_ADDRESSES") or env.get("TPU_WORKER_HOSTNAMES")
    if "MEGASCALE_COORDINATOR_ADDRESS" in env or "," in (workers or ""):
        return Job("a TPU pod", detection=None)
    # JAX sets this on finding TPU chips. A plain VM learns of its peers from the metadata server.
    if not workers and "TPU_ML_PLATFORM" in env and "TPU_SKIP_MDS_QUERY" not in env:
        return Job("a TPU VM", detection=None)
    return None


def _kubernetes(env: Mapping[str, str]) -> Job | None:
    if "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:
        return Job("Kubernetes", coordinator=env.get(COORDINATOR), detection=None)
    return None
