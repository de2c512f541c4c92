"""Warns once if one device holds more than the others."""

import warnings

from meshfit.diagnosis.placement import bytes_off_the_mesh
from meshfit.engine.stepper import Stepper
from meshfit.loop.run import Callback, Run

# Less than this is a few keys and counters, however small the model.
_NEGLIGIBLE_BYTES = 2**16


class Balance(Callback):
    """Looks at the first pause in stepping, then at ever longer intervals."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def on_start(self, run: Run) -> None:
        self._start = run.step
        self._next: float = run.step + 1

    def on_end(self, run: Run) -> None:
        self.between_calls(run)

    def between_calls(self, run: Run) -> None:
        if run.step < self._next or not self._stepper.is_settled:
            return
        self._next = run.step + 30 * (run.step - self._start)
        devices = self._stepper.program.strategy.devices
        if bytes_off_the_mesh(devices) <= _NEGLIGIBLE_BYTES:
            return
        placement, ours = run.trainer.placement(), {device.id for device in devices}
        held = {device: size for device, size in placement.bytes.items() if device in ours}
        fullest, least = max(held, key=held.__getitem__), min(held.values())
        if held[fullest] > 1.1 * least and held[fullest] - least > _NEGLIGIBLE_BYTES:
            self._next = float("inf")
            warnings.warn(
                f"Device {fullest} holds {held[fullest] / least - 1:.0%} more than the emptiest:\n"
                f"{placement.describe_uneven(3)}\nDelete such arrays or keep them in NumPy. "
                "trainer.placement() lists them all.",
                stacklevel=1,
            )
