"""GPT-2 124M's shape in bfloat16 on one device, in three ways. Each needs a process of its own,
since a device's peak memory is counted by process."""

import collections

from workloads import RATE, fitting, jax_peak, tokens_per_second, transformer

# The vocabulary is rounded up to a multiple of 64, for every contender.
FULL = {"width": 768, "heads": 12, "layers": 12, "length": 1024, "vocabulary": 50304}
SMALL = {"width": 32, "heads": 2, "layers": 1, "length": 128, "vocabulary": 2048}


def workload_for(small):
    return transformer(2, (), **SMALL) if small else transformer(16, (), **FULL)


def flops_per_token(width, layers, length, vocabulary, heads):
    """With half of causal attention, as `mfu` counts it."""
    return 6 * (layers * (12 * width**2 + length * width) + vocabulary * width)


def measure(train, workload, small):
    tokens = workload.batch_size * workload.sizes["length"]
    speed = tokens_per_second(train, tokens, 4 if small else 100)
    return {"tokens_per_second": speed, "flops": speed * flops_per_token(**workload.sizes)}


def with_meshfit(small):
    import meshfit

    workload = workload_for(small)

    class Gpt2(meshfit.Trainer):
        def make_model(self, rngs):
            return workload.model(rngs)

        def make_data(self):
            return {"train": workload.data()}

        def loss(self, model, batch, ctx):
            features = model.features(batch["x"])
            return meshfit.layers.cross_entropy(model.tokens.attend, features, batch["y"])

    config = meshfit.default_config()
    config.update(steps=0, batch_size=workload.batch_size, precision="bfloat16")
    config.update(optimizer={"learning_rate": RATE}, strategy={"devices": (0,)})
    trainer = Gpt2(config)
    result = measure(fitting(trainer), workload, small) | {"peak": jax_peak()}
    return result | {"planned_peak": meshfit.plan(trainer).best.peak_bytes}


def by_hand(small):
    """Plain JAX with no framework: donated state, cuDNN's attention on a GPU, and whole logits."""
    import jax
    import jax.numpy as jnp
    import optax
    from contenders import batches
    from flax import nnx

    workload, optimizer = workload_for(small), optax.adam(RATE)
    kernel = "cudnn" if "NVIDIA" in jax.devices()[0].device_kind else "xla"

    def norm(p, x):
        return jax.nn.standardize(x, epsilon=1e-6) * p["scale"] + p["bias"]

    def dense(p, x):
        y = x.astype("bfloat16") @ p["kernel"].astype("bfloat16")
        return y + p["bias"].astype("bfloat16") if "bias" in p else y

    def loss(params, batch):
        table = params["tokens"]["embedding"]
        x = table[batch["x"]] + params["positions"]
        for p in params["blocks"].values():
            qkv = dense(p["qkv"], norm(p["norm1"], x))
            qkv = jnp.unstack(qkv.reshape(*x.shape[:2], 3, workload.sizes["heads"], -1), axis=2)
            mixed = jax.nn.dot_product_attention(*qkv, is_causal=True, implementation=kernel)
            x += dense(p["out"], mixed.reshape(x.shape))
            x += dense(p["down"], jax.nn.gelu(dense(p["up"], norm(p["norm2"], x))))
        logits = dense({"kernel": table.T}, norm(params["norm"], x)).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    @jax.jit
    def create():
        params = nnx.to_pure_dict(nnx.state(workload.model(nnx.Rngs(0))))
        return params, optimizer.init(params)

    @jax.jit(donate_argnums=0)
    def step(state, batch):
        value, grads = jax.value_and_grad(loss)(state[0], batch)
        updates, opt_state = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), value

    state, source = create(), batches(workload.data(), (workload.batch_size,))

    def train(steps):
        nonlocal state
        in_flight = collections.deque()
        for _ in range(steps):
            state, value = step(state, next(source))
            in_flight.append(value)
            if len(in_flight) == 4:
                in_flight.popleft().block_until_ready()
        value.block_until_ready()

    return measure(train, workload, small) | {"peak": jax_peak()}


def with_torch(small):
    import in_pytorch
    from contenders import batches

    workload = workload_for(small)
    model = in_pytorch.Transformer(**workload.sizes)
    source = batches(workload.data(), (workload.batch_size,))
    train = in_pytorch.loop(model, source, RATE, bfloat16=True, compiled=True)
    return measure(train, workload, small) | in_pytorch.where_it_ran()
