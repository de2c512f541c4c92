"""Real processes on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
import small
from flax import nnx
from quantizing import rounded
from support import (
    MLP,
    ROOT,
    assert_close,
    assert_same,
    command,
    logged,
    plain_loop,
    plain_mlp,
    regression,
    run,
    saved_steps,
    stored_state,
    train_command,
    trained,
    wait_until,
)

from meshfit.data.order import shuffled

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_code")]


def on_hosts(folder, processes, devices, *scenarios):
    program = [sys.executable, ROOT / "tests/programs/on_hosts.py", folder, *scenarios]
    result = run(
        command("launch", "--processes", processes, "--cpu-devices", devices, "--", *program),
        timeout=500,
    )
    return [json.loads((folder / f"host-{i}.json").read_text()) for i in range(processes)], result


def test_every_layout_learns_the_same_on_any_hosts_and_resumes_on_others(tmp_path):
    for processes, devices in [(2, 2), (4, 1), (1, 4)]:
        hosts, _ = on_hosts(tmp_path, processes, devices, "layouts")
        for step, loss in hosts[-1]["layouts"]:
            params, data = stored_state(tmp_path, step)["params"], regression()
            assert_close(params, plain_mlp(step, 13))
            hidden = np.tanh(data["x"] @ params["up"]["kernel"] + params["up"]["bias"])
            error = hidden @ params["down"]["kernel"] + params["down"]["bias"] - data["y"]
            assert loss == pytest.approx((error**2).mean(), 1e-5)
    assert saved_steps(tmp_path) == list(range(2, 38, 2))


def test_hosts_read_their_own_rows_and_resume_on_another_number(tmp_path):
    batches = shuffled(np.arange(240), 103, 0).reshape(40, 6)
    assert sorted(batches.ravel()[:103]) == list(range(103))
    for processes, scenario, steps in [(3, "read_into_the_second_epoch", 20), (2, "read_on", 40)]:
        on_hosts(tmp_path, processes, 1, scenario)
        for host, rows in enumerate(np.hsplit(batches[steps - 20 : steps], processes)):
            reads = np.loadtxt(tmp_path / f"reads-{steps}.{host}", int)
            # First, every host reads the same few examples, to compare them with the others'.
            np.testing.assert_array_equal(reads, [*np.linspace(0, 102, 16, dtype=int), *rows.flat])


def test_data_callbacks_schemes_and_the_roll_call_on_two_hosts(tmp_path):
    scenarios = ("streams", "buckets", "callbacks", "straggler", "refusals", "own_loop", "schemes")
    hosts, result = on_hosts(tmp_path, 2, 2, "rate_scale", *scenarios)
    assert_close(stored_state(tmp_path / "halted")["params"], plain_mlp(2))
    assert_close(stored_state(tmp_path / "own")["params"], plain_mlp(6))
    assert "'x' differs between hosts 0 and 1" in hosts[1]["own_loop"]
    outputs = pq.read_table(tmp_path / "x.parquet")["output"].to_pylist()
    np.testing.assert_array_equal(outputs, regression()["x"])
    config = small.get_config()
    config.update(steps=3, batch_size=12, shuffle=True, strategy={"devices": (0,)})
    (alone := small.Schemes(config)).fit()
    assert_close(stored_state(tmp_path / "schemes")["params"], alone.state.params)
    for host in hosts:
        assert host["streams"] == {"step": 19 // 4, "examples": 30 + 19}
        assert host["buckets"] == [2, 8]
        assert host["callbacks"] == 3
        config, idle, length = host["refusals"]
        assert "seed is 0 on host 0 but 1 on host 1" in config
        assert "Process 1" in idle and "would have no device" in idle
        assert "split 'train' is 50 on host 0 but 51 on host 1" in length
    assert saved_steps(tmp_path / "callbacks") == [3]
    assert [line["step"] for line in logged(tmp_path / "callbacks", "samples")] == [2]
    assert any("Host 1 is a straggler" in message for message in hosts[0]["straggler"])
    assert [len(line["data_wait_by_host"]) for line in logged(tmp_path / "slow")] == [2, 2]
    assert (
        "[0]   host 1" in result.stdout
        and "[1]" not in result.stdout
        and "Gloo" not in result.stdout
    )


def test_streams_resume_exactly_on_several_hosts_or_are_refused(tmp_path):
    def sums(name):
        return [line["sum"] for line in logged(tmp_path / name)]

    for host in on_hosts(tmp_path, 2, 1, "resumed_streams")[0]:
        kept, refusal = host["resumed_streams"]
        assert kept == {f"row {i}": i for i in range(24)}
        assert "hosts 0 and 1 read different examples" in refusal
    per_host = sums("per_host")
    assert len(per_host) == 11 and sum(per_host[:5]) == sum(per_host[5:]) == sum(range(24))
    (host,), _ = on_hosts(tmp_path, 1, 3, "streams_on_other_hosts")
    assert (
        "read in 2 parts, one a host, and would now be read whole" in host["streams_on_other_hosts"]
    )
    assert len(sums("mixed")) == 4 and sums("mixed") == sums("unbroken")


def test_a_loss_that_mixes_rows_and_metrics_that_collect_them_on_two_hosts(tmp_path):
    from sklearn.metrics import roc_auc_score

    hosts, _ = on_hosts(tmp_path, 2, 2, "mixing")
    x = np.sin(np.arange(29.0 * 16) ** 2).reshape(29, 16).astype("f")
    model = MLP(nnx.Rngs(0))
    nnx.update(model, plain_loop(model, {"x": x}, lambda m, b: m(b["x"]).std(0).mean(), 12, 2))
    loss = sum(len(part) * model(part).std(0).mean() for part in np.split(x, [12, 24])) / 29
    for result in (result for host in hosts for result in host["mixing"]):
        assert_close([result["loss"], np.array(result["first"])], [loss, x[:, 0]])
        assert result["auroc"] == pytest.approx(roc_auc_score(x[:, 0] + x[:, 1] > 0, x[:, 0]))


def test_hosts_that_hold_different_things_are_told_which_and_store_frozen_weights_once(tmp_path):
    kernel = np.sin(np.arange(512.0) ** 2).reshape(16, 32)
    np.savez(tmp_path / "start.npz", **{"up/kernel": kernel})
    hosts, _ = on_hosts(tmp_path, 2, 1, "disagreements", "frozen")
    expected = {
        "model": "disagree on what make_model gives: up/bias.*no seed",
        "weights": "disagree on the starting weights: up/bias.*stale copy",
        "one entry": "disagree on the starting weights: up/kernel",
        "quantised": "disagree on the starting weights: up/kernel/codes",
        "constant": r"disagree on .*constant.*\[8\]",
        "pmap constant": r"disagree on .*constant.*\[8\]",
        "order": "disagree on the split 'train': example 0, field 'x'.*without a seed",
        "shares": "the share of 'a' is 0.5 on host 0 but 0.33",
        "evaluate": "disagree on the split 'train'",
        "predict": "disagree on what make_model gives",
    }
    for told in (host["disagreements"] for host in hosts):
        assert told.pop("augmented") == 1
        assert {name: x for name, x in told.items() if not re.search(expected[name], str(x))} == {}
    assert len(list(tmp_path.glob("frozen/checkpoints/frozen-*"))) == 1
    assert stored_state(tmp_path / "frozen")["params"].keys() == {"down"}
    values = rounded(kernel, "nf4")
    for host in hosts:
        assert_close(np.array(host["frozen"]), values)
    whole = small.Small.load(tmp_path / "frozen").state.params
    methods = {"make_weights": lambda: {"up/kernel": values}}
    plain = trained(devices=1, steps=2, freeze=("up",), methods=methods)
    assert_close(whole["down"], plain.state.params["down"])


ENDLESS = {"steps": 10**8, "model__dropout": 0.2, "strategy__name": "fsdp", "log_every": 10**8}


@pytest.mark.parametrize(("processes", "name", "status"), [(1, "SIGINT", 130), (2, "SIGTERM", 75)])
def test_a_signal_on_one_host_saves_on_all_and_the_run_ends_as_an_unbroken_one(
    processes, name, status, tmp_path
):
    fault = {"data__fault": name, "data__fault_step": 7, "data__fault_host": processes - 1}
    result = run(train_command(tmp_path / "a", processes, **ENDLESS, **fault), status)
    assert saved_steps(tmp_path / "a") == [7] and "Traceback" not in result.stderr
    for workdir in "ab":
        run(train_command(tmp_path / workdir, processes, **ENDLESS | {"steps": 12}))
    assert_same(stored_state(tmp_path / "a"), stored_state(tmp_path / "b"))


def test_launch_passes_a_signal_on_between_hooks(tmp_path):
    with subprocess.Popen(train_command(tmp_path, 2, **ENDLESS | {"checkpoint__every": 0})) as job:
        wait_until((tmp_path / "starts.jsonl").exists)
        time.sleep(4)
        job.terminate()
        assert job.wait(60) == 75
    assert len(saved_steps(tmp_path)) == 1


def test_a_stall_names_its_host_and_the_launcher_starts_the_job_again(tmp_path):
    # Row 45 is host 1's, in the third batch.
    words = train_command(tmp_path, 2, 1, data__blocked_row=45, stall_seconds=5, steps_per_call=1)
    words.insert(words.index("--"), "--restarts=1")
    result = run(words)
    assert re.search(r"stalled: host 1 \(.*\) has been waiting for data", result.stderr)
    assert_close(stored_state(tmp_path)["params"], plain_mlp(6))


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    run(train_command(tmp_path, data__fault="SIGINT+SIGINT", data__fault_step=3), -signal.SIGINT)
    assert saved_steps(tmp_path) == []
    run(train_command(tmp_path))  # The killed run's lock is not in the way.


def by_hand(workdir, ranks, processes=2, env=None, **changes):
    """Starts processes with no launcher, so that nothing but meshfit can end them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = (
        os.environ
        | {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": str(processes)}
        | (env or {})
    )
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(
            train_command(workdir, devices=1, **changes),
            env=job | {"JAX_PROCESS_ID": str(i)},
            **options,
        )
        for i in ranks
    ]
    try:
        return [(p.communicate(timeout=120)[1], p.returncode) for p in started]
    finally:
        for process in started:
            process.kill()


@pytest.mark.parametrize(
    ("host", "message"),
    [(1, "another host|Host 1 has been silent"), (0, "another (host|task)")],
)
def test_a_dead_host_ends_the_other(host, message, tmp_path):
    fault = {"data__fault": "SIGKILL", "data__fault_step": 3, "data__fault_host": host}
    error, status = by_hand(tmp_path, range(2), **ENDLESS, **fault)[1 - host]
    assert status != 0 and re.search(message, error), error


@pytest.mark.parametrize(("host", "cleanup_seconds"), [(0, 0), (1, 4)])
def test_a_crash_ends_every_host_with_its_cause_and_none_is_aborted(
    host, cleanup_seconds, tmp_path
):
    fault = {"data__fault": "raise", "data__fault_step": 3, "data__fault_host": host}
    for error, status in by_hand(
        tmp_path, range(2), **ENDLESS, **fault, data__cleanup_seconds=cleanup_seconds
    ):
        assert status == 1 and "a staged crash" in error and "Lost contact" not in error, error


@pytest.mark.parametrize("processes", [1, 2])
def test_a_save_that_fails_on_one_host_ends_the_run_with_its_cause(processes, tmp_path):
    fault = {"data__fault": "no-space", "data__fault_step": 6, "data__fault_host": processes - 1}
    options = {
        "model__width": 4096,
        "checkpoint__every": 4,
        "checkpoint__keep": 1,
        "optimizer__learning_rate": 1e-3,
    }
    for error, status in by_hand(
        tmp_path, range(processes), processes, **ENDLESS, **options, **fault
    ):
        assert status == 1 and "Saving step 8" in error and "File too large" in error, error
        assert "Traceback" not in error, error
    assert saved_steps(tmp_path) == [4]


@pytest.mark.newer_jax
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="an older JAX does not hang")
def test_two_hosts_resume_when_the_compilation_cache_is_on(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    for steps in (3, 6):
        (lead, _), (other, _) = ended = by_hand(tmp_path / "run", range(2), env=cache, steps=steps)
        assert [status for _, status in ended] == [0, 0], ended
    assert_close(stored_state(tmp_path / "run")["params"], plain_mlp(6))
    assert "compilation cache" in lead and "compilation cache" not in other


def test_too_few_processes_give_a_message(tmp_path):
    ((error, status),) = by_hand(tmp_path, [0], env={"MESHFIT_JOIN_TIMEOUT": "1"})
    assert status == 2 and "Expected 2 processes" in error


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_under_mpirun(tmp_path):
    mpirun = (
        "mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo"
    )
    result = run([*mpirun.split(), *train_command(tmp_path, strategy__name="fsdp")])
    assert "4 × cpu on 2 hosts" in result.stdout
    assert_close(stored_state(tmp_path)["params"], plain_mlp(6))
