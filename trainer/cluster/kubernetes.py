"""Asks the API server which pods make up this one's job."""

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
    """Fills in `job` from the API server. JAX's own detection counts only one Job's pods, so
    each Job of a JobSet would train alone."""
    pod, batch_job = _pod_and_job(timeout)
    size, index = batch_job.spec.parallelism, int(os.environ["JOB_COMPLETION_INDEX"])
    if size != batch_job.spec.completions:
        raise UsageError(
            f"The Job {batch_job.metadata.name} runs {size} of its {batch_job.spec.completions} "
            "pods at a time, but all must train together. Set parallelism to completions. If each "
            f"pod is a run of its own, set {jobs.PROCESSES}=1."
        )
    labels = batch_job.metadata.labels or {}
    if _JOBSET + "jobset-name" not in labels:
        return jobs.Job(job.launcher, size, index, job.coordinator, detection=None)
    name, role = labels[_JOBSET + "jobset-name"], labels[_JOBSET + "replicatedjob-name"]
    replicas = int(labels[_JOBSET + "replicatedjob-replicas"])
    if int(labels.get(_JOBSET + "global-replicas", replicas)) > replicas:
        warnings.warn(
            f"The JobSet {name} has several replicated jobs, and only the pods of {role!r} train "
            f"together. To join the others, {_BY_HAND}, and {jobs.PROCESS_ID} for each.",
            stacklevel=1,
        )
    port = os.environ.get("JAX_COORDINATOR_PORT", _PORT)
    coordinator = job.coordinator or f"{name}-{role}-0-0.{pod.spec.subdomain or name}:{port}"
    first = size * int(labels[_JOBSET + "job-index"])
    return jobs.Job(job.launcher, size * replicas, first + index, coordinator)


def _pod_and_job(timeout: float) -> tuple[Any, Any]:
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
        pod = _own_pod(client.CoreV1Api(), namespace, time.monotonic() + timeout)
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
        if len(found) == 1:
            return found[0]
        if found:
            break
        time.sleep(1)
    raise UsageError(
        f"No one pod in {namespace} has this one's address, {address}, as under hostNetwork. "
        f"To join without that, {_BY_HAND}."
    )
