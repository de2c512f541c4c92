"""Scenarios for several processes, many to a launch since starting is the slow part.

Usage: on_hosts.py FOLDER SCENARIO... Each host writes what it found to FOLDER/host-N.json.
"""

import itertools
import json
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from small import MLP, Schemes, Small, get_config

import meshfit
import meshfit.checkpoints.frozen
from meshfit.trainer import write_predictions

meshfit.initialize()
FOLDER, HOST = Path(sys.argv[1]), jax.process_index()
RULES = (("up/kernel", (None, "tensor")), ("down/kernel", ("tensor", None)))
LAYOUTS = {
    **{name: {"name": name} for name in ("pmap", "jit", "zero1", "fsdp")},
    "hybrid": {"name": "fsdp", "replicas": 2},
    "tensor": {"name": "fsdp", "tensor": 4, "rules": RULES},
}


def trainer(cls=Small, **changes):
    config = get_config()
    config.update(changes)
    return cls(config)


def layouts():
    """Hands one run from layout to layout, for two steps each."""
    results = []
    for name, strategy in LAYOUTS.items():
        run = trainer(strategy=strategy, batch_size=13, workdir=FOLDER, checkpoint={"keep": None})
        run.config.steps = run.step + 2
        run.fit()
        results.append((run.step, run.evaluate("train")["loss"]))
        if name in ("pmap", "tensor"):
            np.testing.assert_array_equal(run.predict("train"), run.data["train"]["x"])
    return results


def read(steps):
    data = {"count": 103, "reads": str(FOLDER / f"reads-{steps}")}
    trainer(data=data, shuffle=True, batch_size=6, steps=steps, workdir=FOLDER / "reading").fit()


def read_into_the_second_epoch():
    read(20)


def read_on():
    read(40)


def streams():
    def own(host, hosts):
        return (
            {"x": np.full(16, i, "f") / 50, "y": np.zeros(8, "f")} for i in range(30 - 11 * host)
        )

    class Streaming(Small):
        def make_data(self):
            return {"train": meshfit.data.from_stream(own)}

    run = trainer(Streaming, batch_size=8, steps=100)
    run.fit()
    return {"step": run.step, "examples": run.evaluate("train")["examples"]}


def own_rows(host, hosts):
    return ({"x": np.full(16, i, "f"), "id": f"row {i}"} for i in range(host, 24, hosts))


class Summing(Small):
    """Logs the sum of each batch's examples, which are numbered."""

    def loss(self, model, batch, ctx):
        return {"loss": 0 * model(batch["x"]), "sum": meshfit.metrics.Sum(batch["x"][:, 0])}


def streaming(name, source, **changes):
    cls = type("Streaming", (Summing,), {"make_data": lambda self: {"train": source}})
    return trainer(cls, workdir=FOLDER / name, log_every=1, **changes)


def resumed_streams():
    """Stops and resumes a stream for each host, and begins a mixture with a shared one."""
    own = meshfit.data.from_stream(own_rows, shuffle=5)
    streaming("per_host", own, batch_size=8, steps=1).fit()
    (run := streaming("per_host", own, batch_size=4, epochs=2)).fit()
    kept = run.predict("train", keep="id")
    mixed_streams(steps=2)
    try:
        streaming("unlike", meshfit.data.from_stream(lambda: own_rows(HOST, 2))).fit()
    except meshfit.UsageError as error:
        return dict(zip(kept["id"], kept["output"][:, 0].tolist(), strict=True)), str(error)


def mixed_streams(steps=4, name="mixed"):
    shared = meshfit.data.from_stream(lambda: own_rows(0, 1), shuffle=5)
    table = [{"x": np.full(16, 100 * i, "f"), "id": "other"} for i in range(5)]
    source = meshfit.data.mix({"stream": (shared, 3), "table": (table, 1)})
    streaming(name, source, batch_size=12, steps=steps).fit()


def streams_on_other_hosts():
    mixed_streams()
    mixed_streams(name="unbroken")
    try:
        streaming("per_host", meshfit.data.from_stream(own_rows), batch_size=4, epochs=3).fit()
    except meshfit.UsageError as error:
        return str(error)


def buckets():
    class Padded(Small):
        def make_data(self):
            examples = [{"x": np.ones((n, 16))} for n in (1, 1, 1, 7, 1, 2, 1, 1)]
            return {"train": meshfit.data.pad_to_buckets(examples, (2, 8))}

        def loss(self, model, batch, ctx):
            shapes.add(batch["x"].shape[1])
            return meshfit.Mean(model(batch["x"]) ** 2, batch["x_mask"])

    shapes = set()
    trainer(Padded, batch_size=4, steps=2).fit()
    return sorted(shapes)


def callbacks():
    data = {"fault": "stop", "fault_step": 3, "fault_host": 1}
    run = trainer(data=data, strategy=LAYOUTS["fsdp"], workdir=FOLDER / "callbacks")
    run.fit(
        [
            meshfit.callbacks.Sample(
                lambda model: {"y": float(model(np.ones((1, 16), "f")).sum())}, 2
            )
        ]
    )
    return run.step


def rate_scale():
    """One host may set it for all, while they stand at a step."""

    class Halting(meshfit.Callback):
        every = 2

        def on_step(self, run):
            if HOST == 1:
                run.learning_rate_scale = 0

    trainer(workdir=FOLDER / "halted", steps=4).fit([Halting()])


def straggler():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(
            data={"slow_host": 1}, steps=24, log_every=12, steps_per_call=1, workdir=FOLDER / "slow"
        ).fit()
    return [str(warning.message) for warning in caught]


def refusals():
    messages = []
    for changes in ({"seed": HOST}, {"strategy": {"devices": (0,)}}, {"uneven": True}):
        run = trainer(**{key: value for key, value in changes.items() if key != "uneven"})
        if "uneven" in changes:
            run.make_data = lambda: {"train": {"x": np.ones((50 + HOST, 16))}}
        try:
            run.fit()
        except meshfit.UsageError as error:
            messages.append(str(error))
    return messages


def disagreements():
    """What each host is told when they differ in one thing, or the step at which it ends."""
    rows, calls = trainer().data["train"], itertools.count()

    def model(rngs):
        made = MLP(rngs, 32, 0.0)
        made.up.bias[...] = np.full(32, HOST, "f")
        return made

    class Augmenting:
        def __len__(self):
            return 96

        def __getitem__(self, index):
            return {"x": rows["x"][index] + (next(calls) + HOST / 2) / 1e3, "y": rows["y"][index]}

    order = np.random.default_rng(HOST).permutation(96)
    shuffled = {name: x[order] for name, x in rows.items()}
    mixture = meshfit.data.mix({"a": (rows, 1), "b": (rows, 1 + HOST)})
    cases = {
        "model": {"make_model": model},
        "weights": {"make_weights": lambda: {"up/bias": np.full(32, HOST, "f")}},
        "constant": {"loss": lambda m, batch, ctx: m(batch["x"]) * np.arange(HOST, HOST + 8.0)},
        "order": {"make_data": lambda: {"train": shuffled}},
        "shares": {"make_data": lambda: {"train": mixture}},
        "augmented": {"make_data": lambda: {"train": Augmenting()}},
    }

    def outcome(action):
        try:
            return action()
        except meshfit.UsageError as error:
            return str(error)

    def made(methods, **changes):
        members = {name: staticmethod(method) for name, method in methods.items()}
        return trainer(type("Differing", (Small,), members), steps=1, steps_per_call=1, **changes)

    told = {}
    for name, methods in cases.items():
        run = made(methods)
        told[name] = outcome(run.fit) or run.step
    told["pmap constant"] = outcome(made(cases["constant"], strategy=LAYOUTS["pmap"]).fit)
    stale = np.zeros((16, 32), "f")
    stale[8, 20] = HOST  # Under FSDP, only host 1 holds it.
    one_entry = {"make_weights": lambda: {"up/kernel": stale}}
    told["one entry"] = outcome(made(one_entry, strategy=LAYOUTS["fsdp"]).fit)
    in_int8 = {"freeze": ("up",), "quantize": "int8", "strategy": LAYOUTS["fsdp"]}
    told["quantised"] = outcome(made(one_entry, **in_int8).fit)
    told["evaluate"] = outcome(lambda: made(cases["order"]).evaluate("train"))
    told["predict"] = outcome(lambda: made(cases["model"]).predict("train"))
    return told


def frozen():
    """Each host quantises, writes and reads its own shards of the frozen weights."""
    meshfit.checkpoints.frozen.LEAST_BYTES = 1
    options = {"strategy": LAYOUTS["fsdp"], "freeze": ("up",), "workdir": FOLDER / "frozen"}
    options |= {"quantize": "nf4", "init_from": str(FOLDER / "start.npz")}
    for steps in (1, 2):
        (run := trainer(steps=steps, steps_per_call=1, **options)).fit()
    kernel = multihost_utils.process_allgather(run.model.up.kernel[...], tiled=True)
    return kernel.tolist()


def own_loop():
    own = trainer(strategy=LAYOUTS["fsdp"], workdir=FOLDER / "own")
    rows = own.data["train"]
    with own.training() as run:
        try:
            run.train_on({name: x[:16] + HOST * (name == "x") for name, x in rows.items()})
        except meshfit.UsageError as error:
            message = str(error)
        while not run.finished:
            run.train_on({name: x[16 * run.step :][:16] for name, x in rows.items()})
    write_predictions(own, "train", str(FOLDER / "x.parquet"))
    return message


def schemes():
    options = {"steps": 3, "batch_size": 12, "shuffle": True, "microbatches": 3}
    trainer(Schemes, strategy=LAYOUTS["fsdp"], workdir=FOLDER / "schemes", **options).fit()


def mixing():
    """A loss that mixes rows, and metrics that collect them, with a short last batch."""

    class Mixing(Small):
        def make_data(self):
            return {"train": np.sin(np.arange(29.0 * 16) ** 2).reshape(29, 16)}

        def loss(self, model, x, ctx):
            return {
                "loss": model(x).std(0).mean(),
                "first": meshfit.metrics.Collect(x[:, 0], list),
                "auroc": meshfit.metrics.auroc(x[:, 0], x[:, 0] + x[:, 1] > 0),
            }

    options = {"steps": 2, "batch_size": 12, "microbatches": 3, "workdir": None, "shuffle": False}
    results = []
    for name in ("pmap", "fsdp"):
        run = trainer(Mixing, strategy=LAYOUTS[name], **options)
        run.fit()
        results.append(run.evaluate("train"))
    return results


found = {name: globals()[name]() for name in sys.argv[2:]}
(FOLDER / f"host-{HOST}.json").write_text(json.dumps(found))
