"""The user's model with its adapters, and where its starting weights come from."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
from flax import nnx
from ml_collections import ConfigDict

from meshfit.model.linear_layers import linear_layers
from meshfit.model.lora import Matrix
from meshfit.model.spec import ModelSpec
from meshfit.model.state import State
from meshfit.pretrained import adapting, promises, published
from meshfit.pretrained.architecture import Architecture
from meshfit.pretrained.decoder import Decoder
from meshfit.trees import path_of
from meshfit.weights import hub, names, placing
from meshfit.weights.names import Name


class Methods(Protocol):
    def make_model(self, rngs: nnx.Rngs) -> Any: ...
    def weight_names(self) -> Any: ...


class PretrainedSpec(ModelSpec):
    """A model's spec that also knows its adapters, and where its starting weights come from.

    It reads no weights until it is asked for them.
    """

    def __init__(
        self,
        methods: Methods,
        make_weights: Callable[[], Any],
        config: ConfigDict,
        revisions: hub.Revisions,
    ) -> None:
        self.config, self._methods, self._revisions = config, methods, revisions
        self._make_weights = make_weights
        # Each of these goes by a module's path, and is filled in as the model is traced.
        self.decoders: dict[str, tuple[Architecture, hub.Origin]] = {}
        self.matrices: dict[str, Matrix] = {}
        self.adapted: list[str] = []
        self._frozen: set[str] = set()
        self._made: list[promises.Promise] = []

        freeze = (lambda: self._frozen) if config.lora.rank else config.freeze
        super().__init__(self._make_model, config.seed, freeze, config.eval_mode)
        self.shapes = {name: array.shape for name, array in self.abstract_arrays().items()}
        self.promised: dict[str, promises.Promise] = {}
        if self._made:
            self.promised = promises.by_path(self._made, self.initial_arrays.trace())
        self.own_names = names.resolve(methods.weight_names() or {}, self.shapes)

    def _make_model(self, rngs: nnx.Rngs) -> Any:
        with self._revisions.applied(), promises.taken() as self._made:
            model = self._methods.make_model(rngs)
        if not isinstance(model, nnx.Module):
            return model  # For `ModelSpec` to refuse.
        modules = {path_of(*keys): module for keys, module in nnx.iter_modules(model)}
        self.decoders = {
            p: (m.size, m.origin) for p, m in modules.items() if isinstance(m, Decoder)
        }
        layers = linear_layers(model)
        self.matrices = {path: layer.matrix for path, layer in layers.items()}
        if self.config.lora.rank:
            self.adapted, self._frozen = adapting.adapt(model, layers, self.decoders, self.config)
        return model

    def names_in(self, decoder: str) -> dict[str, Name]:
        """The published name of each array of the decoder at that path."""
        table = published.decoder_names(*self.decoders[decoder])
        return {path_of(decoder, path): name for path, name in table.items()}

    def given_weights(self) -> dict[str, Any] | None:
        with self._revisions.applied():
            weights = self._make_weights()
        return None if weights is None else placing.flattened(weights)

    def origin_of_weights(self) -> hub.Origin | None:
        """The repository or folder that `init_from` names."""
        with self._revisions.applied():
            return hub.around(self.config.init_from) if self.config.init_from else None

    def starting_weights(self, layout: State) -> dict[str, jax.Array]:
        """On the devices: what `make_weights` gives, and the published weights for the rest."""
        given, layouts = self.given_weights(), layout.model_arrays()
        if given is None and not self.promised:
            return {}
        if given:
            table = {p: name for path in self.decoders for p, name in self.names_in(path).items()}
            table = {path: name for path, name in table.items() if path in self.shapes}
            given = names.renamed(given, table | self.own_names, self.shapes)
            given = placing.by_path(given, self.shapes)
            if not given.keys() & self.shapes.keys():
                return placing.place_weights(given, layouts)  # Which refuses them.
        given = given or {}
        due = {path: promise for path, promise in self.promised.items() if path not in given}
        return placing.place_weights(published.keep_promises(due, self.shapes) | given, layouts)
