"""Job detection and GPU assignment, on the environments that launchers set."""

import sys

import pytest
from support import run

import meshfit
from meshfit.cluster import gpus, jobs, launch, roll_call
from meshfit.loop.hooks.logging import find_straggler

NODE = {node: [f"GPU-{node}{i}" for i in range(4)] for node in "ab"}


def srun(rank, tasks, nodes=1, **more):
    env = {"JOB_ID": 7, "STEP_ID": 0, "NTASKS": tasks, "STEP_NUM_TASKS": tasks, "PROCID": rank}
    env |= {"LOCALID": rank % (tasks // nodes), "STEP_NUM_NODES": nodes, "STEP_NODELIST": "n[1-2]"}
    return {f"SLURM_{key}": str(value) for key, value in env.items()} | more


def mpirun(rank, size, local_size, **more):
    env = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{key}": str(value) for key, value in env.items()} | more


def held(envs, nodes, installed=None):
    installed = installed or [NODE[node] for node in nodes]
    visible = [gpus.visible_gpus(*each) for each in zip(envs, nodes, installed, strict=True)]
    pairs = zip(visible, gpus.assign_gpus(visible), strict=True)
    return [" ".join(own[i].removeprefix("GPU-") for i in indices) for own, indices in pairs]


ALL = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def test_one_task_per_node_gets_every_gpu_and_four_get_one_each():
    assert held([srun(r, 2, 2, **ALL) for r in range(2)], "ab") == ["a0 a1 a2 a3", "b0 b1 b2 b3"]
    assert held([srun(r, 4, **ALL) for r in range(4)], "aaaa") == ["a0", "a1", "a2", "a3"]


def test_ranks_placed_round_robin_divide_their_own_node():
    assert held([mpirun(r, 4, 2) for r in range(4)], "abab") == ["a0 a1", "b0 b1", "a2 a3", "b2 b3"]


def test_gpus_that_the_launcher_bound_are_kept():
    wrapped = [mpirun(r, 2, 2, CUDA_VISIBLE_DEVICES=ids) for r, ids in enumerate(["3,2", "GPU-a0"])]
    assert held(wrapped, "aa") == ["a3 a2", "a0"]
    # --gpus-per-task: every task calls its GPU 0, and nvidia-smi shows it that one, or is absent.
    bound = [srun(r, 2, CUDA_VISIBLE_DEVICES="0", SLURM_GPUS_PER_TASK="1") for r in range(2)]
    assert held(bound, "aa", [["GPU-a2"], ["GPU-a3"]]) == ["a2", "a3"]
    assert len(set(held(bound, "aa", [[], []]))) == 2


def test_a_shared_gpu_or_a_process_without_one_is_refused():
    with pytest.raises(meshfit.UsageError, match="Process 4 would have no GPU"):
        held([srun(r, 5, **ALL) for r in range(5)], "aaaaa")
    with pytest.raises(meshfit.UsageError, match="Processes 0 and 1 both hold GPU-a1"):
        held([{"CUDA_VISIBLE_DEVICES": ids} for ids in ("0,1", "1,2")], "aa")
    with pytest.raises(meshfit.UsageError, match="Process 1 would have no GPU"):
        held([{"CUDA_VISIBLE_DEVICES": ids} for ids in ("0", "")], "aa")


def test_the_roll_call_refuses_sharing_and_warns_of_unused_gpus():
    def answer(*own):
        return {
            "node": "a",
            "devices": list(own),
            "visible_gpus": NODE["a"],
            "held_gpus": [NODE["a"][i] for i in own],
        }

    with pytest.warns(UserWarning, match="Visible but unused: GPU-a3"):
        roll_call.check([answer(0), answer(1), answer(2)])
    with pytest.raises(meshfit.UsageError, match="both hold GPU-a0"):
        roll_call.check([answer(0, 1), answer(0, 2)])


def test_launch_gives_processes_disjoint_gpus():
    envs = launch.environments({"CUDA_VISIBLE_DEVICES": "3,2,1,0"}, 2, None, NODE["a"], 1234)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == ["3,2", "1,0"]
    assert jobs.detect(envs[1]) == jobs.Job("explicit coordinates", 2, 1, "127.0.0.1:1234")


@pytest.mark.parametrize(
    "env",
    [
        {},
        srun(0, 1),
        mpirun(0, 1, 1),
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # A batch script.
        {"KUBERNETES_SERVICE_HOST": "kubernetes"},
        {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_ML_PLATFORM": "JAX"},
    ],
)
def test_a_lone_process_joins_nothing(env):
    assert jobs.detect(env) is None


def test_each_launcher_is_recognised():
    assert jobs.detect(srun(3, 4)).coordinator == jobs.detect(srun(0, 4)).coordinator
    assert jobs.detect(srun(3, 4)).coordinator.startswith("127.0.0.1:")
    inside_slurm = srun(0, 2, 2) | mpirun(5, 8, 4, OMPI_MCA_orte_hnp_uri="1.0;tcp://n1:1")
    assert (jobs.detect(inside_slurm).process_id, jobs.detect(inside_slurm).processes) == (5, 8)
    pod = {"KUBERNETES_SERVICE_HOST": "kubernetes", "JOB_COMPLETION_INDEX": "1"}
    told = pod | {"JAX_COORDINATOR_ADDRESS": "pod-0:1234", "JAX_NUM_PROCESSES": "2"}
    assert jobs.detect(told) == jobs.Job("explicit coordinates", 2, 1, "pod-0:1234")
    assert jobs.detect({"TPU_WORKER_HOSTNAMES": "w0,w1"}).launcher == "a TPU pod"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (mpirun(0, 4, 2), "-x JAX_COORDINATOR_ADDRESS"),
        ({"JAX_COORDINATOR_ADDRESS": "a:1"}, "JAX_NUM_PROCESSES"),
        (
            {"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "2"},
            "from 0 to 1",
        ),
    ],
)
def test_incomplete_coordinates_are_refused(env, message):
    with pytest.raises(meshfit.UsageError, match=message):
        jobs.detect(env)


def test_a_straggler_stands_out_from_the_others():
    assert find_straggler([0.02, 0.7, 0.05]) == 1
    assert find_straggler([0.6, 0.7, 0.65]) is None and find_straggler([0.0, 0.1]) is None


# JAX's own detection runs. Only the connection that would follow it is left out.
DETECT = """
import sys
import jax, meshfit

def connect(address, process_id, **_):
    sys.exit(print(address.partition(":")[0], process_id))

import jaxlib._jax
jaxlib._jax.get_distributed_runtime_client = connect
meshfit.initialize()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [srun(3, 4, 2), mpirun(3, 4, 2, OMPI_MCA_orte_hnp_uri="1531576320.0;tcp://n1,n9:34911")],
    ids=["Slurm", "Open MPI"],
)
def test_jax_finds_the_coordinator_of_a_job_on_several_nodes(env):
    assert run([sys.executable, "-c", DETECT], env=env).stdout.split() == ["n1", "3"]
