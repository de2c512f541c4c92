"""Jobs on "nodes" with host names of their own. test_isolated.py runs these, in namespaces.

The Kubernetes API server is a mock of the two requests that are made, after the API's reference.
"""

import http.server
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlparse

import pytest
import trustme
import yaml
from support import ROOT, assert_close, plain_mlp, stored_state, train_command

import meshfit
from meshfit.cluster import kubernetes
from meshfit.cluster.jobs import Job

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
RUNNING = {"phase": "Running"}
JOBSET = "jobset.sigs.k8s.io/"
NODES = {
    "127.0.0.2": "waves-0 waves-0.waves set-workers-0-0 set-workers-0-0.set gpu08-ib",
    "127.0.0.3": "waves-1 set-workers-1-0 gpu09-ib",
}
JOIN = [
    sys.executable,
    "-c",
    "import jax, meshfit; meshfit.initialize(); print(jax.process_index(), jax.process_count())",
]


class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url, cluster = urlparse(self.path), self.server
        if self.headers["Authorization"].lower() != "bearer secret" or not cluster.is_allowed:
            return self.send_error(403)
        if url.path == "/api/v1/namespaces/lab/pods":
            address = parse_qs(url.query)["fieldSelector"][0].removeprefix("status.podIP=")
            pod = cluster.pods[address]
            finished = pod | {"metadata": {"labels": {}}, "status": {"phase": "Succeeded"}}
            found = {"items": [finished, pod]}  # One that has finished keeps its address.
        else:
            found = cluster.jobs[url.path.removeprefix("/apis/batch/v1/namespaces/lab/jobs/")]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(found).encode())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    hosts = tmp_path_factory.mktemp("etc") / "hosts"
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for a, n in NODES.items()))
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/var/run/"], check=True)
    (account := Path("/var/run/secrets/kubernetes.io/serviceaccount")).mkdir(parents=True)
    (account / "namespace").write_text("lab")
    (account / "token").write_text("secret")
    (authority := trustme.CA()).cert_pem.write_to_path(account / "ca.crt")
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def on_nodes(words, envs):
    """`envs` is by host name. Returns each one's status and output."""
    started = [
        subprocess.Popen(
            ["unshare", "-u", "sh", "-c", f'hostname {name} && exec "$@"', "-", *words],
            env=os.environ | {"HOSTNAME": name, "JAX_NUM_CPU_DEVICES": "1"} | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for name, env in envs.items()
    ]
    try:
        return [(p.communicate(timeout=120)[0], p.returncode) for p in started]
    finally:
        for process in started:
            process.kill()


def assert_joined(envs):
    for index, (output, status) in enumerate(on_nodes(JOIN, envs)):
        assert status == 0 and f"{index} 2" in output, output


def pods_of(server, jobs, subdomain, is_allowed=True):
    """Makes the pods as Kubernetes would, and returns their environments."""
    server.jobs, server.pods, server.is_allowed = {}, {}, is_allowed
    envs, addresses = {}, iter(NODES)
    for job in jobs:
        server.jobs[name := job["metadata"]["name"]] = job
        job["metadata"].setdefault("labels", {})["job-name"] = name
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
        about = {"labels": {"job-name": name}, "ownerReferences": [owner | {"controller": True}]}
        spec = job["spec"]["template"]["spec"] | {"subdomain": subdomain}
        for index in range(job["spec"]["parallelism"]):
            server.pods[next(addresses)] = {"metadata": about, "spec": spec, "status": RUNNING}
            envs[f"{name}-{index}"] = {
                "KUBERNETES_SERVICE_HOST": "127.0.0.1",
                "KUBERNETES_SERVICE_PORT": str(server.server_port),
                "JOB_COMPLETION_INDEX": str(index),
            }
    return envs


def shipped_job(**spec):
    job = next(yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text()))
    job["spec"] |= spec
    job["spec"]["template"]["spec"]["containers"][0].pop("resources")
    return job


def test_the_shipped_job_trains_and_profiles_each_node(server, tmp_path):
    job = shipped_job()
    envs = pods_of(server, [job], job["spec"]["template"]["spec"]["subdomain"])
    words = train_command(tmp_path, devices=1, strategy__name="fsdp", profile__start=0)
    ended = on_nodes(words, envs)
    assert [status for _, status in ended] == [0, 0], ended
    assert "2 × cpu on 2 hosts" in ended[0][0]
    assert_close(stored_state(tmp_path)["params"], plain_mlp(6))
    traces = sorted(x.name for x in tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert traces == ["host1-waves-1.xplane.pb", "waves-0.xplane.pb"]


def test_the_jobs_of_a_jobset_are_one_run(server):
    jobs = [shipped_job(parallelism=1, completions=1) for _ in range(2)]
    for index, job in enumerate(jobs):
        labels = {"jobset-name": "set", "replicatedjob-name": "workers", "job-index": str(index)}
        labels = {JOBSET + k: v for k, v in (labels | {"replicatedjob-replicas": "2"}).items()}
        job["metadata"] = {"name": f"set-workers-{index}", "labels": labels}
    assert_joined(pods_of(server, jobs, "set"))


@pytest.mark.parametrize(
    ("is_allowed", "size", "subdomain", "fix"),
    [
        (False, 1, "waves", "Give it a service account"),
        (True, 1, "waves", "Set parallelism"),
        (True, 2, None, "Add a headless service"),
    ],
)
def test_a_job_that_cannot_work_is_told_why(server, is_allowed, size, subdomain, fix):
    envs = pods_of(server, [shipped_job(parallelism=size)], subdomain, is_allowed)
    ((output, status),) = on_nodes(train_command(None), {"waves-0": envs["waves-0"]})
    assert status == 2 and fix in output, output


def test_the_join_timeout_covers_a_first_pod_that_is_pending(server, monkeypatch):
    """On a clock of the test's own, the first pod gets its name after ten minutes."""
    now, look_up = [0], socket.getaddrinfo

    def pending(name, *rest, **options):
        if name == "waves-0.waves" and now[0] < 600:
            raise socket.gaierror
        return look_up(name, *rest, **options)

    for key, value in pods_of(server, [shipped_job()], "waves")["waves-1"].items():
        monkeypatch.setenv(key, value)
    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=lambda x: now.append(now.pop() + x))
    monkeypatch.setattr(kubernetes, "time", clock)
    monkeypatch.setattr(socket, "gethostname", lambda: "waves-1")
    monkeypatch.setattr(socket, "getaddrinfo", pending)
    unknown = Job("Kubernetes", None, None, None)
    with pytest.raises(meshfit.UsageError, match="still pending, raise MESHFIT_JOIN_TIMEOUT"):
        kubernetes.complete(unknown, 300)
    assert kubernetes.complete(unknown, 900) == Job("Kubernetes", 2, 1, "waves-0.waves:55527")


def test_slurm(server):
    step = {"JOB_ID": "7", "STEP_NODELIST": "gpu[08-09]-ib", "NTASKS": "2", "STEP_NUM_NODES": "2"}
    ranks = [step | {"PROCID": rank, "LOCALID": "0"} for rank in "01"]
    envs = [{f"SLURM_{key}": value for key, value in rank.items()} for rank in ranks]
    assert_joined(dict(zip(["gpu08-ib", "gpu09-ib"], envs, strict=True)))


def test_open_mpi(server):
    world = {"SIZE": "2", "LOCAL_SIZE": "1", "LOCAL_RANK": "0"}
    envs = [
        {f"OMPI_COMM_WORLD_{key}": value for key, value in (world | {"RANK": rank}).items()}
        | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.2:34911"}
        for rank in "01"
    ]
    assert_joined(dict(zip(["gpu08-ib", "gpu09-ib"], envs, strict=True)))
