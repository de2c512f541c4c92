"""The user's model with its adapters, and where its starting weights come from."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from meshfit.cluster import hosts
from meshfit.configs.patterns import is_selected
from meshfit.configs.roles import lora_scale
from meshfit.errors import UsageError, some_of
from meshfit.model.linear_layers import kernels_of, linear_layers
from meshfit.model.lora import Matrix
from meshfit.model.quantization import CODES
from meshfit.model.spec import ModelSpec
from meshfit.model.state import State
from meshfit.pretrained import adapting, from_peft, promises, weight_files
from meshfit.pretrained.architecture import Architecture, Published
from meshfit.pretrained.decoder import Decoder
from meshfit.pretrained.decoder_sizes import DecoderSizes
from meshfit.trees import is_in, path_of
from meshfit.weights import adapters, hub, names, placing, quantizing
from meshfit.weights.from_runs import PrunedError
from meshfit.weights.lazy import Lazy
from meshfit.weights.names import Name
from meshfit.weights.origins import Kept, Origins

# A run that is still training may prune the step that is being read. Then its newest is read.
_READINGS = 5


class StartingWeights(NamedTuple):
    arrays: dict[str, jax.Array]  # On the devices, by path.
    given: dict[str, list[int]]  # The shapes of what `make_weights` gave, by its own names.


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
        origins: Origins,
    ) -> None:
        self.config, self._methods, self.origins = config, methods, origins
        self._make_weights = make_weights
        # Each of these goes by a module's path, and is filled in as the model is traced.
        self.published: dict[str, tuple[Architecture, hub.Origin]] = {}
        self.matrices: dict[str, Matrix] = {}
        self.convolutions: set[str] = set()  # The paths of their kernels.
        self._kernels: dict[str, Matrix] = {}  # By their own paths, with those of `Experts`.
        self._frozen: set[str] = set()
        self._made: list[promises.Promise] = []

        freeze = (lambda: self._frozen) if config.lora.rank else config.freeze
        super().__init__(self._make_model, config.seed, freeze, config.eval_mode)
        # These and the names go by a quantised kernel's own path and shape.
        whole = self.whole_arrays(self.abstract_arrays())
        self._arrays = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in whole.items()}
        self.shapes = {name: array.shape for name, array in whole.items()}
        self.promised: dict[str, promises.Promise] = {}
        if self._made:
            found = promises.by_path(self._made, self.initial_arrays.trace())
            self.promised = {self.whole_path(name): promise for name, promise in found.items()}
        self.own_names = names.resolve(methods.weight_names() or {}, self.shapes)

    def _make_model(self, rngs: nnx.Rngs) -> Any:
        with self.origins.applied(), promises.taken() as self._made:
            model = self._methods.make_model(rngs)
        if not isinstance(model, nnx.Module):
            return model  # For `ModelSpec` to refuse.
        modules = {path_of(*keys): module for keys, module in nnx.iter_modules(model)}
        self.published = {
            p: (m.size, m.origin) for p, m in modules.items() if isinstance(m, Published)
        }
        self.convolutions = {
            path_of(p, "kernel") for p, m in modules.items() if isinstance(m, nnx.Conv)
        }
        for module in modules.values():
            if isinstance(module, Decoder) and self.config.precision != "float32":
                module.half = jnp.dtype(self.config.precision)
        layers = linear_layers(model)
        self.matrices = {path: layer.matrix for path, layer in layers.items()}
        kernels = kernels_of(model, layers)
        self._kernels = {path: weight.matrix for path, weight in kernels.items()}
        if self.config.lora.rank:
            self.adapted, self._frozen = adapting.adapt(model, layers, self.published, self.config)
            self.tied = [path for path in self.adapted if layers[path].is_tied]
        if self.config.quantize:
            named = {path for path in kernels if is_selected(self.config.freeze, path)}
            frozen = self._frozen if self.config.lora.rank else named
            adapting.quantize(kernels, self.published, frozen, self.config.quantize)
        return model

    def with_turn_ends(self, model: nnx.Module) -> nnx.Module:
        """`model`, whose decoders stop generating where the run's training texts end."""
        if self.published and (ends := self.origins.tokenizer()[1]):
            for _, module in nnx.iter_modules(model):
                if isinstance(module, Decoder):
                    module.turn_ends = ends
        return model

    def token_tables(self) -> set[str]:
        heads = {"lm_head/kernel", "score/kernel", "classifier/kernel"}
        return super().token_tables() | {path_of(at, x) for at in self.published for x in heads}

    def kernel_inputs(self) -> dict[str, int]:
        return {path_of(path, "kernel"): matrix.inputs for path, matrix in self.matrices.items()}

    def names_in(self, model: str) -> dict[str, Name]:
        """The published name of each array of the published model at that path."""
        table = weight_files.names_of(self.published[model][0])
        return {path_of(model, path): name for path, name in table.items()}

    def unused_weights(self, origin: hub.Origin) -> dict[str, Lazy] | None:
        """What is left of a published model's weights. None unless `from_hub` reads them anew."""
        sizes = dict.fromkeys(x.size for x in self.promised.values() if x.origin == origin)
        if isinstance(origin, Kept) or not sizes:
            return None
        each = (weight_files.unused(weight_files.open_weights(origin, x), x) for x in sizes)
        return {name: array for unused in each for name, array in unused.items()}

    def given_weights(self) -> dict[str, Any] | None:
        with self.origins.applied():
            weights = self._make_weights()
        return None if weights is None else placing.flattened(weights)

    def origin_of_weights(self) -> hub.Origin | None:
        """The repository or folder that `init_from` named when the run began."""
        if "init_from" in (recorded := self.origins.recorded):
            return recorded["init_from"] and self.origins.kept(recorded["init_from"])
        with self.origins.applied():
            return hub.around(self.config.init_from) if self.config.init_from else None

    def _recipients(self, given: Collection[str]) -> list[str]:
        """The published models that weights with the `given` names are for.

        Copies of one model all take them. Of different ones with those names, the one that trains.
        """
        sources = {at: (x.name, x.commit) for at, (_, x) in self.published.items()}
        if len(set(sources.values())) < 2:
            return list(sources)
        found = {
            at: weight_files.aliases(x).keys() & given for at, (x, _) in self.published.items()
        }
        rivals = [
            at
            for at in sources
            if any(found[at] & found[x] for x in sources if sources[x] != sources[at])
        ]
        trained = {sources[at] for at in rivals if any(is_in(at, x) for x in self.trainable)}
        if rivals and len(trained) != 1:
            raise UsageError(
                f"The starting weights have names that fit {some_of(rivals)}, which are different "
                "published models. Freeze all but the one that they are for. Or unset init_from, "
                "and give from_hub a folder with that model's own weights."
            )
        return [at for at in sources if at not in rivals or sources[at] in trained]

    def _names(self, models: Collection[str]) -> tuple[dict[str, Name], dict[str, str]]:
        """The names that `weight_names` and these published `models` give, and their aliases."""
        table = {p: name for at in models for p, name in self.names_in(at).items()}
        table = {path: name for path, name in table.items() if path in self.shapes}
        taken = {*self.shapes, *(one for name in self.own_names.values() for one in name.published)}
        each = (weight_files.aliases(self.published[at][0]).items() for at in models)
        return table | self.own_names, {a: b for pairs in each for a, b in pairs if a not in taken}

    def by_path(self, given: Mapping[str, Any], models: Collection[str]) -> dict[str, Any]:
        """Renames weights for these published `models` from their names to the model's paths."""
        table, aliases = self._names(models)
        usual = {aliases.get(name, name): array for name, array in given.items()}
        return placing.by_path(names.renamed(usual, table, self.shapes), self.shapes)

    def _with_adapter(self, given: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
        rounded = {*self.quantized, *(n for n, x in self._arrays.items() if x.dtype.itemsize < 4)}
        models = self._recipients([name for each in adapters.taken_apart(given) for name in each])
        sizes = [self.published[at][0] for at in models]
        is_tied = any(isinstance(x, DecoderSizes) and x.is_tied and not x.labels for x in sizes)
        scale = lora_scale(self.config.lora)
        target = from_peft.Target(*self._names(models), self.shapes, scale, rounded, is_tied)
        return from_peft.applied(given, base, target)

    def as_stored(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """`weights`, by path, with each kernel quantised or widened to suit the model."""
        return quantizing.as_stored(weights, self._arrays, self._kernels, self.quantized)

    def starting_weights(self, layout: State) -> StartingWeights:
        """What `make_weights` gives, and the published weights for the rest."""
        for _ in range(_READINGS - 1):
            with contextlib.suppress(PrunedError):
                return self._read_starting_weights(layout.model_arrays())
        return self._read_starting_weights(layout.model_arrays())

    def _read_starting_weights(self, layouts: Mapping[str, Any]) -> StartingWeights:
        with hosts.raising_together(PrunedError):
            named = self.given_weights()
        if named is None and not self.promised:
            return StartingWeights({}, {})
        plain = {n: x for n, x in (named or {}).items() if not n.startswith(adapters.PREFIX)}
        given, scale = self.by_path(plain, self._recipients(plain)), lora_scale(self.config.lora)
        paths = {name.removesuffix(f"/{CODES}") for name in given}  # A run's may be quantised.
        if not given or paths & self.shapes.keys():  # Or else they are refused below.
            due = {path: promise for path, promise in self.promised.items() if path not in paths}
            given = promises.kept(due) | given
        if named and adapters.is_from_peft(named):
            given = self._with_adapter(named, given)
        with hosts.raising_together(PrunedError):
            given = self.as_stored(given)
        shapes = {name: list(np.shape(array)) for name, array in (named or {}).items()}
        return StartingWeights(placing.place_weights(given, layouts, scale), shapes)
