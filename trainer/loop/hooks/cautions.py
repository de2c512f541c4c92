"""Hooks that warn: of a change that the run will not take in, and of an uneven device."""

import warnings

from meshfit.diagnosis.placement import bytes_off_the_mesh
from meshfit.engine.engine import Engine
from meshfit.engine.stepper import Stepper
from meshfit.errors import some_of
from meshfit.loop.run import Callback, Run


class Staleness(Callback):
    """Warns once if a callback changes the config, or something that the compiled step has read.

    It looks when a training line is logged.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._has_warned = engine, False

    def on_start(self, run: Run) -> None:
        self._engine.methods.start()

    def between_calls(self, run: Run) -> None:
        if "train" not in run.metrics or self._has_warned:
            return
        keys = sorted(self._engine.snapshot.changed_keys(run.trainer.config))
        changed = dict.fromkeys(
            [*(f"config.{key}" for key in keys), *self._engine.methods.changed()]
        )
        if changed:
            self._has_warned = True
            warnings.warn(
                f"Something behind {some_of(changed, 4)} changed during fit(), but the run keeps "
                "what it first read until the next fit(). To vary a value in a run, compute it "
                "from ctx.step, or keep it in an nnx.Variable that after_update writes. For the "
                "learning rate, set run.learning_rate_scale.",
                stacklevel=1,
            )


# Less than this is a few keys and counters, however small the model.
_NEGLIGIBLE_BYTES = 2**16


class Balance(Callback):
    """Warns if one device holds more than the others. It looks at ever longer intervals."""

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
