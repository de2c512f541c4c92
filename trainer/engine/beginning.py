"""What a run began from: the `origins` in each of its checkpoints' records.

models     The small files of each published model, by its address (see `weights/origins.py`).
init_from  The address, among those, of the model whose weights `init_from` gave.
tokenizer  The hashes of the files of the training data's tokenizer, and the tokens that end a text.
given      The shapes of the weights that `make_weights` gave, by their own names.
digests    Of the model's arrays before the first step, by their names in a checkpoint.
drawn      The frozen parameters that `make_model` made, and that were not read from anywhere.
recipe     A hash of all that the frozen weights were made from. None if that cannot be told.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence

import jax
from etils import epath

from meshfit import trees
from meshfit.analysis import constants
from meshfit.checkpoints import frozen, steps
from meshfit.checkpoints.checksums import digests
from meshfit.checkpoints.record import DamageError, read_record, stored_arrays
from meshfit.checkpoints.workdir import Workdir
from meshfit.cluster import agreement, hosts
from meshfit.console import notice
from meshfit.data.texts import Encoder
from meshfit.engine.snapshot import Snapshot
from meshfit.errors import UsageError, some_of
from meshfit.model.state import State
from meshfit.pretrained import promises
from meshfit.pretrained.pretrained_spec import PretrainedSpec
from meshfit.step.program import Program
from meshfit.store import absolute, store_of
from meshfit.trees import Json
from meshfit.weights import from_runs, hub, origins, placing


def first_state(program: Program, spec: PretrainedSpec) -> tuple[State, Json]:
    """A new state, the same on every host, and the part of `origins` that only its making shows."""
    weights = spec.starting_weights(program.layout)
    if hosts.count() > 1:
        recipes = constants.recipes(spec.initial_arrays.trace())
        agreement.refuse(
            "what make_model gives",
            agreement.differing(
                {n: [x, 0, 0] for n, x in recipes.items() if n not in weights.arrays}
            ),
            "It may draw with NumPy or Python and no seed, or read a file that each host has its "
            "own copy of. Draw from `rngs`, and give every host the same files.",
        )
    drawn = [name for name in _frozen_paths(spec) if name not in weights.arrays]
    return program.create(weights.arrays), {"given": weights.given, "drawn": drawn}


def _frozen_paths(spec: PretrainedSpec) -> list[str]:
    trainable = set(spec.trainable)
    return [n for n in spec.parameters if n not in trainable and all(spec.slots[n].shape)]


def frozen_arrays(spec: PretrainedSpec, state: State) -> dict[str, jax.Array]:
    """The parameters that do not train, as stored, if they are large enough to store apart."""
    stored = stored_arrays(state)
    arrays = {f"params/{name}": stored[f"params/{name}"] for name in _frozen_paths(spec)}
    return arrays if trees.total_bytes(arrays) >= frozen.LEAST_BYTES else {}


def recall(snapshot: Snapshot, held: Json | None) -> tuple[Json, list[epath.Path]]:
    """The `origins` of the run that a config names, and the folders that have their files.

    `held` are those of a trained state in memory, if there is one.
    """
    runs, init_from = snapshot.runs, snapshot.config.init_from
    folders = [run.origins for run in runs]
    if held is not None:
        return held, folders
    for run in runs:
        if record := steps.newest_record(run.checkpoints):
            return record.origins, folders
    while init_from and (step := from_runs.step_at(init_from)):
        try:  # Those weights were trained as the model that this run kept.
            theirs = read_record(step).origins
            inherited: Json = {key: theirs[key] for key in ("models", "tokenizer") if key in theirs}
            return inherited, [step.parent.parent / "origins"]
        except DamageError:
            if step.exists():  # Reading its weights will say so.
                break
    return {}, folders


def complete(
    known: Json, spec: PretrainedSpec, state: State, find_recipe: Callable[[Json], str | None]
) -> Json:
    """The `origins` for a run that is starting, from those `known` so far."""
    found, result = dict(spec.origins.found), dict(known)
    is_first = "drawn" in known and "digests" not in known
    if is_first or (known.keys() <= {"models", "tokenizer"} and spec.config.init_from):
        source = spec.origin_of_weights()
        result["init_from"] = source and spec.config.init_from
        found |= {spec.config.init_from: source} if source else {}
    has_frozen = bool(frozen_arrays(spec, state))
    if is_first and not (found or has_frozen or spec.own_names):
        return {}
    if is_first:
        stored = stored_arrays(state).items()
        own = {n: x for n, x in stored if n.startswith(("params/", "variables/"))}
        result |= {"digests": digests(own), "recipe": find_recipe(known) if has_frozen else None}
    is_read = is_first and not known["given"]
    kept = {
        address: origins.keep(origin, spec.unused_weights(origin) if is_read else None)
        for address, origin in found.items()
    }
    for model in kept.values():
        _say_if_changed(model)
    models = known.get("models", {}) | {address: x.to_json() for address, x in kept.items()}
    return result | {"models": models} if models else result


def tokenizer(spec: PretrainedSpec, known: Json, encoders: Sequence[Encoder]) -> Json:
    """The `origins` of the tokenizer, for a run that has a model to export it with."""
    if not known.get("models"):
        return {}
    if not encoders:
        kept, ends = spec.origins.tokenizer()  # From an earlier start, or the run in `init_from`.
        hashes = kept and origins.copied(kept.files(["*"]))
        return {"tokenizer": {"hashes": hashes, "ends": list(ends)}} if hashes else {}
    # In a mixture, the one with a template.
    first = max(encoders, key=lambda each: each.has_weights)
    with tempfile.TemporaryDirectory() as folder:
        first.backend()  # Which forgets the last call's truncation.
        first.tokenizer.save_pretrained(folder)
        hashes = origins.copied(hub.Folder(folder).files(origins.TOKENIZER))
    learned = sorted({token for each in encoders for token in each.ends()})
    return {"tokenizer": {"hashes": hashes, "ends": learned}}


def _say_if_changed(model: origins.Kept) -> None:
    now, then = (
        (None, None) if model.commit else (x.file(hub.CONFIG) for x in (model.source, model))
    )
    if now and then and now.exists() and now.read_bytes() != then.read_bytes():
        notice(
            f"{now} has changed since these weights were first trained. The run keeps to its own "
            "copy. To use the new one, copy that folder and name the copy."
        )


def refuse_another_model(recorded: Json, spec: PretrainedSpec, layout: State) -> None:
    """Raises if `from_hub` now names other weights than those that a trained state began from.

    They would not be read, and their config and tokenizer would be put with the old ones.
    """
    if recorded.get("given") or "digests" not in recorded:
        return
    known = {(x["name"], x["commit"]) for x in recorded.get("models", {}).values()}
    before = {name.partition("/")[2]: x for name, x in recorded["digests"].items()}
    paths = set(map(spec.whole_path, before))
    new = {
        path: promise
        for path, promise in spec.promised.items()
        if path in paths and (promise.origin.name, promise.origin.commit) not in known
    }
    try:
        weights = spec.as_stored(promises.kept(new)) if new and known else {}
    except UsageError:  # A folder with a new config, and no weights.
        return
    for stored in filter(before.__contains__, weights):
        array = placing.place(weights[stored], layout.model_arrays()[stored])
        if digests({stored: array})[stored] != before[stored]:
            path = spec.whole_path(stored)
            raise UsageError(
                f"This run began from {some_of(sorted(name for name, _ in known))}, but the model "
                f"is now {new[path].origin.name}, which has other weights, such as {path}. To "
                "train that one, use a new workdir. To go on with this run, undo the change."
            )


def write_files(recorded: Json, folders: Sequence[epath.Path], workdir: Workdir) -> None:
    """Puts the models' small files into the run directory."""
    for model in recorded.get("models", {}).values():
        origins.Kept(**model, folders=folders).write_to(workdir.origins)
    if kept := origins.tokenizer_in(recorded, folders):
        kept.write_to(workdir.origins)


def recipe(spec: PretrainedSpec, drawn: Sequence[str], device: jax.Device) -> str | None:
    """A hash of all that the frozen weights are made from, or None if that cannot be told."""
    init_from = spec.config.init_from
    if init_from and from_runs.step_at(init_from):
        return None  # Runs prune their steps.
    models = {promise.origin for promise in spec.promised.values()}
    local = [x.name for x in models if not x.commit]
    local += [init_from] if init_from and not init_from.startswith(hub.SCHEME) else []
    parts = [init_from, sorted(x.commit or "" for x in models), *map(_signature, sorted(local))]
    if drawn:
        recipes = constants.recipes(spec.initial_arrays.trace())
        parts += [[recipes.get(name) for name in drawn], jax.__version__, device.device_kind]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _signature(weights: str) -> list[object]:
    path = absolute(weights)
    folder, store = path.parent if path.suffix == ".json" else path, store_of(path)
    files = [folder / name for name in sorted(store.names(folder)) if name.endswith(".safetensors")]
    return [store.signature(file) for file in files or [path]]


def can_be_made_again(recorded: Json, wanted: Mapping[str, str], recipe_now: str | None) -> bool:
    """Whether the frozen weights with the digests `wanted` are what a fresh start would give."""
    is_known = recipe_now is not None and recipe_now == recorded.get("recipe")
    return is_known and wanted.items() <= recorded["digests"].items()
