"""Decides which process gets which GPU.

Each process lists the GPUs that it can see, by names that mean the same in every process.
Processes that see the same GPUs divide them; a process that the launcher has already given GPUs
of its own keeps them all. Nothing here but `installed_gpus` touches the machine.
"""

import subprocess
from collections.abc import Mapping, Sequence

from meshfit.errors import UsageError, some_of


def installed_gpus() -> list[str]:
    """The UUIDs of the NVIDIA GPUs that this process may open, by index."""
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=60).split()
    except (OSError, subprocess.SubprocessError):
        return []


def visible_gpus(env: Mapping[str, str], node: str, installed: Sequence[str]) -> list[str]:
    """This process's GPUs, in the order that CUDA numbers them."""
    if env.get("JAX_PLATFORMS") == "cpu":
        return []
    if "CUDA_VISIBLE_DEVICES" not in env:
        return list(installed)
    # Slurm renumbers from 0 the GPUs that it binds to a task.
    bound = "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    owner = f"{node}/task {env.get('SLURM_PROCID')}" if bound else node
    gpus = []
    for entry in (entry.strip() for entry in env["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            gpus.append(next((uuid for uuid in installed if uuid.startswith(entry)), entry))
        elif not entry.isdigit() or (installed and int(entry) >= len(installed)):
            break  # As CUDA does, at the first entry that it cannot use.
        else:
            gpus.append(installed[int(entry)] if installed else f"GPU {entry} of {owner}")
    return gpus


def assign_gpus(visible: Sequence[Sequence[str]]) -> list[list[int]]:
    """Given each process's visible GPUs, returns the indices in its list of those that it uses."""
    assigned = []
    for process, gpus in enumerate(visible):
        sharers = [other for other, theirs in enumerate(visible) if set(theirs) == set(gpus)]
        each = len(gpus) // len(sharers)
        if any(visible) and not each:
            raise UsageError(
                f"Process {sharers[len(gpus)]} would have no GPU: {len(gpus)} are visible to "
                f"process {some_of(sharers)}. Start no more processes on a node than it has GPUs."
            )
        first = sharers.index(process) * each
        assigned.append(
            sorted(gpus.index(gpu) for gpu in visible[sharers[0]][first : first + each])
        )
    refuse_shared([[gpus[i] for i in own] for gpus, own in zip(visible, assigned, strict=True)])
    return assigned


def refuse_shared(held: Sequence[Sequence[str]]) -> None:
    holders: dict[str, int] = {}
    for process, gpus in enumerate(held):
        for gpu in gpus:
            if holders.setdefault(gpu, process) != process:
                raise UsageError(
                    f"Processes {holders[gpu]} and {process} both hold {gpu}. Give each its own "
                    "CUDA_VISIBLE_DEVICES, or give all the same and let meshfit divide them."
                )
