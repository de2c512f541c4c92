"""The hook that keeps the places of a run's streams for its checkpoints."""

from meshfit.checkpoints.record import DATA_KEY
from meshfit.data.loader import Loader
from meshfit.engine.engine import Engine
from meshfit.loop.run import Callback
from meshfit.trees import Json


class DataPlace(Callback):
    """Its state is the data's, as of the last step taken, though the loader has read further."""

    def __init__(self, engine: Engine, loader: Loader) -> None:
        self._engine, self._loader, self._first_step = engine, loader, engine.step
        self._state = engine.progress.hooks[DATA_KEY]

    def get_state(self) -> Json:
        places = self._loader.places_after(self._engine.step - self._first_step)
        return self._state | {"streams": self._state["streams"] | places}
