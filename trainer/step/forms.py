"""The form that the step takes on each platform. Every form computes the same."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Form:
    # Whether the guard branches around the update, or selects between the old and the new state.
    # A CPU holds both states for a select. A GPU copies the state for a branch, and its host has
    # to wait for the condition.
    branches: bool
    # Whether a call loops over just its span of a block, or takes all of the block's steps and
    # drops the others' results. A GPU's host waits at each turn of a loop whose count is data.
    counts_steps: bool
    # Whether the backward pass goes through `rewrites`.
    rewrites: bool
    # A call should end within a second or two, so that a signal is answered promptly. But on a
    # CPU each call maps its temporaries anew, which costs a sixth of a lone step.
    flops_per_call: float


FORMS = {
    "cpu": Form(branches=True, counts_steps=True, rewrites=True, flops_per_call=2e11),
    "gpu": Form(branches=False, counts_steps=False, rewrites=False, flops_per_call=1e12),
    "tpu": Form(branches=False, counts_steps=True, rewrites=False, flops_per_call=1e12),
}


def form_for(platform: str) -> Form:
    return FORMS.get(platform, FORMS["gpu"])
