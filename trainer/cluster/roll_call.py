"""Before the first step, checks that every host is there and has devices."""

import os
import socket
import warnings
from collections.abc import Sequence
from typing import TypedDict

import jax

from meshfit.cluster import gpus, hosts
from meshfit.cluster.joining import own_gpus
from meshfit.errors import UsageError, some_of


class Answer(TypedDict):
    node: str
    pid: int
    devices: list[int]  # The ids of those that the strategy uses.
    visible_gpus: list[str]
    held_gpus: list[str]


def take(devices: Sequence[jax.Device]) -> list[Answer]:
    """Returns each host's node, devices and GPUs, once they have passed `check`."""
    visible = own_gpus()
    ordinals = [d.local_hardware_id for d in jax.local_devices() if d.platform == "gpu"]
    answers = hosts.exchange(
        Answer(
            node=socket.gethostname(),
            pid=os.getpid(),
            devices=[d.id for d in devices if d.process_index == jax.process_index()],
            visible_gpus=visible,
            held_gpus=[visible[i] for i in ordinals if i < len(visible)],
        )
    )
    check(answers)
    return answers


def check(answers: Sequence[Answer]) -> None:
    gpus.refuse_shared([answer["held_gpus"] for answer in answers])
    for host, answer in enumerate(answers):
        if not answer["devices"]:
            raise UsageError(
                f"Process {host} on {answer['node']} would have no device. Add one of its devices "
                "to strategy.devices, or start fewer processes."
            )
    held = {gpu for answer in answers for gpu in answer["held_gpus"]}
    unused = sorted({gpu for answer in answers for gpu in answer["visible_gpus"]} - held)
    if unused and hosts.is_lead():
        fix = (
            "Start a number of processes per node that divides its GPUs."
            if held
            else "JAX is running without them: install meshfit's cuda extra."
        )
        warnings.warn(f"Visible but unused: {some_of(unused)}. {fix}", stacklevel=2)
