"""Models with the structure of Flax's SST-2, OGB and Gemma examples, as their authors would write
them: nothing in them is there for meshfit's sake."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.lax import with_sharding_constraint
from support import assert_close, configure, logged, make, plain_loop

import meshfit

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("error:The (loss|Linen)")]
RNG = np.random.default_rng(0)


def follows_apply(module, data, inputs, loss, strategy, **changes):
    """Two steps of SGD, against `module.apply`."""
    first = jax.tree.map(lambda x: x[:1], inputs(data))
    trainer = make(
        configure(strategy, 4, steps=2, batch_size=8, optimizer__learning_rate=0.1, **changes),
        lambda rngs: meshfit.from_linen(module, *first, rngs=rngs),
        data,
        lambda model, batch, ctx: loss(model(*inputs(batch)), batch),
    )
    params = jax.tree.map(np.array, trainer.state.params)

    @jax.jit
    def step(params):
        def mean(params):
            return loss(module.apply({"params": params}, *inputs(data), False), data).mean()

        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(mean)(params))

    trainer.fit()
    assert_close(trainer.state.params, step(step(params)))


class Lstm(nn.Module):
    @functools.partial(
        nn.scan, variable_broadcast="params", in_axes=1, out_axes=1, split_rngs={"params": False}
    )
    @nn.compact
    def __call__(self, carry, x):
        return nn.OptimizedLSTMCell(4)(carry, x)


class WordDropout(nn.Module):
    rate: float
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, words, deterministic=None):
        if nn.merge_param("deterministic", self.deterministic, deterministic) or not self.rate:
            return words
        return jnp.where(
            jax.random.bernoulli(self.make_rng("dropout"), self.rate, words.shape), 0, words
        )


class Sentiment(nn.Module):
    rate: float
    deterministic: bool | None = None

    def setup(self):
        self.drop, self.embed, self.head = WordDropout(self.rate), nn.Embed(9, 4), nn.Dense(1)
        self.forward, self.backward = Lstm(), Lstm()

    def __call__(self, words, lengths, deterministic=None):
        off = nn.merge_param("deterministic", self.deterministic, deterministic)
        words = self.drop(words, deterministic=off)
        x, start = self.embed(words), (jnp.zeros((len(words), 4)),) * 2
        flip = (lengths[:, None] - 1 - jnp.arange(words.shape[1])) % words.shape[1]
        back = self.backward(start, jnp.take_along_axis(x, flip[..., None], 1))[1]
        states = jnp.concatenate([self.forward(start, x)[1], back], -1)
        mask = jnp.arange(words.shape[1]) < lengths[:, None]
        return self.head(states.mean(1, where=mask[..., None]))[:, 0], (words == 0).mean(-1)


SENTENCES = {
    "words": RNG.integers(1, 9, (8, 50)),
    "lengths": RNG.integers(1, 50, 8),
    "label": RNG.integers(2, size=8),
}


def sentences(batch):
    return batch["words"], batch["lengths"]


@pytest.mark.parametrize(
    "name, changes", [("pmap", {"remat": "Lstm"}), ("fsdp", {"microbatches": 2})]
)
def test_a_scanned_bilstm(name, changes):
    def loss(out, batch):
        return optax.sigmoid_binary_cross_entropy(out[0], batch["label"])

    follows_apply(Sentiment(0.0), SENTENCES, sentences, loss, name, **changes)


def test_its_word_dropout_is_on_in_training_alone(tmp_path):
    def loss(model, batch, ctx):
        return dict(zip(("loss", "dropped"), model(*sentences(batch)), strict=True))

    def model(rngs):
        return meshfit.from_linen(Sentiment(0.5), *sentences(SENTENCES), rngs=rngs)

    trainer = make(configure(devices=2, batch_size=8, workdir=tmp_path), model, SENTENCES, loss)
    trainer.fit()
    assert logged(tmp_path)[0]["dropped"] == pytest.approx(0.5, abs=0.1)
    assert trainer.evaluate("train")["dropped"] == 0


class Graph(NamedTuple):
    nodes: Any
    edges: Any
    senders: Any
    receivers: Any
    globals: Any
    smiles: Any


class GraphNet(nn.Module):
    @nn.compact
    def __call__(self, graph, deterministic):
        nodes = nn.Dense(4)(graph.nodes)
        for _ in range(2):
            sent = jax.vmap(lambda x, i: x[i])(nodes, graph.senders)
            messages = nn.relu(nn.Dense(4)(jnp.concatenate([sent, graph.edges], -1)))
            add_up = functools.partial(jax.ops.segment_sum, num_segments=nodes.shape[1])
            update = nn.Dropout(0.0)(jax.vmap(add_up)(messages, graph.receivers), deterministic)
            nodes = nn.LayerNorm()(nodes + update)
        return nn.Dense(1)(nodes.mean(1))


@pytest.mark.parametrize("name, form", [("pmap", "examples"), ("zero1", "columns")])
def test_a_graph_network_on_named_tuples(name, form):
    ends = RNG.integers(5, size=(2, 8, 6))
    graphs = Graph(RNG.random((8, 5, 3), "f"), RNG.random((8, 6, 2), "f"), *ends, None, None)
    source = graphs._replace(smiles=["CCO"] * 8)
    if form == "examples":
        source = [
            jax.tree.map(lambda x, i=i: x[i], graphs)._replace(smiles="C" * i) for i in range(8)
        ]
    first = jax.tree.map(lambda x: x[:1], graphs)
    trainer = make(
        configure(name, 4, batch_size=8, optimizer__learning_rate=0.1),
        lambda rngs: meshfit.from_linen(GraphNet(), first, rngs=rngs),
        source,
        lambda model, graph, ctx: (model(graph) - 1) ** 2,
    )
    params = jax.tree.map(np.array, trainer.state.params)
    grads = jax.jit(
        jax.grad(lambda p: ((GraphNet().apply({"params": p}, graphs, False) - 1) ** 2).mean())
    )(params)
    trainer.fit()
    assert_close(trainer.state.params, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))


class Einsum(nnx.Module):
    def __init__(self, equation, shape, axes, rngs):
        self.equation = equation
        self.w = nnx.Param(0.3 * rngs.normal(shape), out_sharding=axes)

    def __call__(self, x):
        return jnp.einsum(self.equation, x, self.w[...])


class Gemma(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Param(rngs.normal((8, 4)), out_sharding=("tp", "fsdp"))
        self.qkv = Einsum("btd,sndh->sbtnh", (3, 2, 4, 2), (None, "tp", "fsdp", None), rngs)
        self.out = Einsum("btnh,nhd->btd", (2, 2, 4), ("tp", None, "fsdp"), rngs)

    def __call__(self, tokens):
        x = with_sharding_constraint(self.table[tokens], jax.P("fsdp", None, "embed"))
        q, k, v = jax.lax.with_sharding_constraint(list(self.qkv(x)), jax.P("fsdp", None, "tp"))
        scores = 5 * jnp.tanh(jnp.einsum("btnh,bsnh->bnts", q, k) / 5)
        weights = jax.nn.softmax(scores, where=jnp.tri(tokens.shape[1], dtype=bool))
        return (x + self.out(jnp.einsum("bnts,bsnh->btnh", weights, v))) @ self.table.T


@pytest.mark.parametrize("name, tensor", [("pmap", 1), ("jit", 1), ("fsdp", 2)])
def test_einsum_layers_with_their_own_constraints(name, tensor):
    tokens = np.random.default_rng(0).integers(8, size=(14, 5))

    def loss(model, batch, ctx=None):
        logits = model(batch["x"][:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["x"][:, 1:])

    options = {"steps": 2, "batch_size": 7, "optimizer__learning_rate": 0.1}
    trainer = make(
        configure(name, 4, strategy__tensor=tensor, **options), Gemma, {"x": tokens}, loss
    )
    trainer.fit()
    mesh = jax.sharding.Mesh(np.array(jax.devices()[0]).reshape(1, 1, 1), ("fsdp", "tp", "embed"))
    with jax.set_mesh(mesh):
        model, mean = Gemma(nnx.Rngs(0)), lambda model, batch: loss(model, batch).mean()
        expected = plain_loop(model, {"x": tokens}, mean, 7, 2, optax.sgd(0.1))
    assert_close(trainer.state.params, expected)
