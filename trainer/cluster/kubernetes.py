"""Asks the API server which pods make up this one's job."""

import contextlib
import os
import socket
import time
import warnings
from pathlib import Path
from typing import Any

from meshfit.cluster import jobs
from meshfit.errors import UsageError

_JOBSET = "jobset.sigs.k8s.io/"
_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PORT = 55527  # As JAX has it for a Job.
_BY_HAND = f"set {jobs.COORDINATOR} and {jobs.PROCESSES}"


def complete(job: jobs.Job, timeout: float) -> jobs.Job:
    """Fills in `job` from the API server, and waits until the first pod has an address.

    JAX's own detection would have each Job of a JobSet train alone, fails if a finished pod had
    this one's address, and waits under a minute for the first pod.
    """
    deadline = time.monotonic() + timeout
    pod, batch_job = _pod_and_job(deadline)
    size, index = batch_job.spec.parallelism, int(os.environ["JOB_COMPLETION_INDEX"])
    if size != batch_job.spec.completions:
        raise UsageError(
            f"The Job {batch_job.metadata.name} runs {size} of its {batch_job.spec.completions} "
            "pods at a time, but all must train together. Set parallelism to completions. If each "
            f"pod is a run of its own, set {jobs.PROCESSES}=1."
        )
    count, before, first_pod = _place_of(batch_job, pod.spec.subdomain, job)
    if size * count == 1 or job.coordinator:
        return jobs.Job(job.launcher, size * count, size * before + index, job.coordinator)
    _wait_for(first_pod, deadline)
    coordinator = f"{first_pod}:{os.environ.get('JAX_COORDINATOR_PORT', _PORT)}"
    return jobs.Job(job.launcher, size * count, size * before + index, coordinator)


def _place_of(batch_job: Any, subdomain: str | None, job: jobs.Job) -> tuple[int, int, str]:
    """How many Jobs train together, how many come before this one, and the first pod's name."""
    labels, name = batch_job.metadata.labels or {}, batch_job.metadata.name
    if _JOBSET + "jobset-name" not in labels:
        if not (subdomain or job.coordinator or batch_job.spec.parallelism == 1):
            raise UsageError(
                f"The pods of the Job {name} cannot find each other. Add a headless service "
                f"(clusterIP: None, with the selector job-name: {name}), and give its name as "
                "`subdomain` in the pods' spec, as examples/kubernetes.yaml does."
            )
        return 1, 0, f"{name}-0.{subdomain}"
    name, role = labels[_JOBSET + "jobset-name"], labels[_JOBSET + "replicatedjob-name"]
    replicas = int(labels[_JOBSET + "replicatedjob-replicas"])
    if int(labels.get(_JOBSET + "global-replicas", replicas)) > replicas:
        warnings.warn(
            f"The JobSet {name} has several replicated jobs, and only the pods of {role!r} train "
            f"together. To join the others, {_BY_HAND}, and {jobs.PROCESS_ID} for each.",
            stacklevel=1,
        )
    return replicas, int(labels[_JOBSET + "job-index"]), f"{name}-{role}-0-0.{subdomain or name}"


def _wait_for(name: str, deadline: float) -> None:
    while time.monotonic() < deadline:
        with contextlib.suppress(socket.gaierror):
            socket.getaddrinfo(name, None)
            return
        time.sleep(1)
    raise UsageError(
        f"The job's first pod, {name}, got no address in time. If it is still pending, raise "
        "MESHFIT_JOIN_TIMEOUT. Otherwise check the headless service."
    )


def _pod_and_job(deadline: float) -> tuple[Any, Any]:
    try:
        from kubernetes import client, config
    except ImportError:
        raise UsageError(
            "This is an indexed Kubernetes job. Install meshfit's k8s extra so that it can find "
            f"the other pods, or {_BY_HAND}."
        ) from None
    try:
        config.load_incluster_config()
        namespace = _NAMESPACE.read_text().strip()
        pod = _own_pod(client.CoreV1Api(), namespace, deadline)
        name = pod.metadata.labels["job-name"]
        return pod, client.BatchV1Api().read_namespaced_job(name, namespace)
    except (client.ApiException, config.ConfigException) as error:
        if getattr(error, "status", 403) not in (401, 403):
            raise
        raise UsageError(
            f"This pod may not ask Kubernetes about its job ({getattr(error, 'reason', error)}). "
            f"Give it a service account that can read pods, services and jobs, or {_BY_HAND}."
        ) from None


def _own_pod(api: Any, namespace: str, deadline: float) -> Any:
    """Finds this pod by its IP address, which the API server may learn a little after it starts."""
    address = socket.gethostbyname(socket.gethostname())
    while time.monotonic() < deadline:
        found = api.list_namespaced_pod(namespace, field_selector=f"status.podIP={address}").items
        # A pod that has finished keeps the address that it had.
        found = [pod for pod in found if pod.status.phase not in ("Succeeded", "Failed")]
        if len(found) == 1:
            return found[0]
        if found:
            break
        time.sleep(1)
    raise UsageError(
        f"No one pod in {namespace} has this one's address, {address}, as under hostNetwork. "
        f"To join without that, {_BY_HAND}."
    )
