"""Every config key, with its default, its reader and its meaning in docs/config.md."""

from typing import NamedTuple

from meshfit.configs import values as v


class Key(NamedTuple):
    default: object
    read: v.Reader
    meaning: str


# Readers that several keys share.
_COUNT, _NUMBER = v.optional(v.whole(1)), v.optional(v.number())
_PATH, _PATTERNS = v.optional(v.path), v.several(v.text)

# Sections whose keys belong to the user.
OPEN_SECTIONS = {
    "model": "Yours: any keys, read by `make_model`.",
    "data": "Yours: any keys, read by `make_data`.",
    "optimizer.options": "Further arguments for the Optax alias, such as `momentum` or `b2`.",
}

KEYS = {
    "trainer": Key(
        None,
        v.optional(v.class_or_name),
        'The `Trainer` subclass, or `"module:Class"`. Only the command line needs it.',
    ),
    "workdir": Key(None, _PATH, "The run directory. `None` writes nothing."),
    "seed": Key(0, v.whole(0, 2**32 - 1), "Seeds the weights, data order and random draws."),
    "steps": Key(1000, v.whole(0, 2**31 - 1), "Batches to train on in total, across resumes."),
    "epochs": Key(None, _NUMBER, "Passes over the training split. If set, replaces `steps`."),
    "shuffle": Key(True, v.flag, "Give each epoch an order of its own."),
    "batch_size": Key(32, v.whole(1), "Examples per step, over all devices and microbatches."),
    "microbatches": Key(
        1,
        v.or_auto(v.whole(1)),
        'Parts of a batch, for gradient accumulation or to fill a pipeline; or `"auto"`.',
    ),
    "steps_per_call": Key(
        None,
        v.optional(v.whole(1, 1024)),
        "Steps in one compiled call. `None` picks it from the step's size.",
    ),
    "strategy.name": Key(
        "jit",
        v.class_or_name,
        '`"jit"`, `"pmap"`, `"zero1"`, `"fsdp"`, `"auto"`, a registered name or `"module:Class"`.',
    ),
    "strategy.devices": Key((), v.several(v.whole(0)), "Device ids to use. Empty means all."),
    "strategy.replicas": Key(
        1, v.whole(1), "Hybrid sharding: copies of the group that `fsdp` or `zero1` shards over."
    ),
    "strategy.tensor": Key(1, v.whole(1), "Devices for tensor parallelism."),
    "strategy.sequence": Key(1, v.whole(1), "Devices for sequence parallelism."),
    "strategy.experts": Key(
        1, v.whole(1), "Devices for expert parallelism, with `layers.Experts`."
    ),
    "strategy.stages": Key(1, v.whole(1), "Stages for pipeline parallelism, with `layers.Stack`."),
    "strategy.rules": Key(
        (), v.rules, "(path pattern, axes) pairs that say which axes `tensor` splits."
    ),
    "strategy.memory": Key(
        None,
        v.optional(v.size),
        'Memory per device for `"auto"` and `plan`, such as `"16GiB"`. `None` asks the device.',
    ),
    "optimizer.name": Key(
        "adam", v.text, 'An [Optax optimizer](optimizers.md): `"sgd"`, `"adam"`, `"adamw"`, ...'
    ),
    "optimizer.learning_rate": Key(1e-3, v.number(zero=True), "The peak learning rate."),
    "optimizer.schedule": Key(
        "constant",
        v.one_of("constant", "cosine", "linear"),
        '`"constant"`, or `"cosine"` or `"linear"` decay that ends with the run.',
    ),
    "optimizer.warmup_steps": Key(0, v.whole(0), "Steps of linear warm-up from 0."),
    "optimizer.decay_steps": Key(None, _COUNT, "Decay only over the last so many steps."),
    "optimizer.final_scale": Key(
        0.0, v.number(zero=True), "The share of the peak rate that a decay ends at."
    ),
    "optimizer.groups": Key(
        (),
        v.groups,
        "(path pattern, options) pairs; the first match applies. The options are "
        "`learning_rate_scale`, `weight_decay`, and `start`, the steps done before they train.",
    ),
    "optimizer.weight_decay": Key(
        0.0, v.number(zero=True), "Decoupled weight decay. It skips biases and norms."
    ),
    "optimizer.clip_norm": Key(None, _NUMBER, "The largest global norm of the gradient."),
    "precision": Key(
        "float32",
        v.one_of("float32", "bfloat16", "float16"),
        '`"bfloat16"` or `"float16"` turns on [mixed precision](optimizers.md#mixed-precision).',
    ),
    "remat": Key(
        (),
        v.several(v.class_or_name),
        'Activation checkpointing: the block classes, or their names, to recompute; or `"auto"`.',
    ),
    "remat_policy": Key(
        None,
        v.optional(v.one_of("matmuls")),
        '`"matmuls"` keeps the results of those blocks\' linear and convolution layers.',
    ),
    "offload": Key(
        (),
        v.several(v.one_of("activations", "optimizer")),
        'Kept in host memory: `"activations"` (the inputs of `remat` blocks), `"optimizer"`.',
    ),
    "ema_decay": Key(
        None,
        v.optional(v.number(below=1)),
        "Keep a moving average of the weights, and evaluate and export that.",
    ),
    "freeze": Key(
        (),
        _PATTERNS,
        'Path patterns of parameters not to train. A later `"!pattern"` takes some back.',
    ),
    "eval_mode": Key(
        (),
        _PATTERNS,
        "Path patterns of modules that stay in eval mode while their parameters train.",
    ),
    "lora.rank": Key(None, _COUNT, "The rank of LoRA adapters. `None` adds none."),
    "lora.alpha": Key(None, _NUMBER, "Adapters are scaled by `alpha / rank`. `None` makes that 1."),
    "lora.dropout": Key(
        0.0, v.number(zero=True, below=1), "Dropout on each adapter's input, in training."
    ),
    "lora.targets": Key(
        (),
        _PATTERNS,
        "Path patterns of the linear layers to adapt. Empty means all but a published model's "
        "heads and what `freeze` matches.",
    ),
    "lora.train": Key((), _PATTERNS, "Path patterns of parameters that train beside the adapters."),
    "quantize": Key(
        None,
        v.optional(v.one_of("int8", "nf4")),
        '`"int8"` or `"nf4"` stores frozen linear kernels [quantised](pretrained.md#quantisation).',
    ),
    "init_from": Key(
        None,
        _PATH,
        "Starting weights: a run, a checkpoint, safetensors, `.npz` or `hf://org/name`.",
    ),
    "resume_from": Key(
        None,
        _PATH,
        "A run, or one of its checkpoints, that a new workdir goes on from. Ignored once the "
        "workdir has a checkpoint.",
    ),
    "stall_seconds": Key(
        None,
        _NUMBER,
        "End the run if one step's data or devices take this long. `None` warns after a minute.",
    ),
    "skip_nonfinite": Key(
        0, v.whole(0), "Steps with a non-finite loss or gradient to skip before the run stops."
    ),
    "skip_spikes": Key(
        None,
        v.optional(v.above(1)),
        "[Skip a step](logging.md#skipping-spikes) whose gradient norm is over this many times "
        "the recent median.",
    ),
    "log_every": Key(100, v.whole(1), "Steps between log lines; each gives their mean."),
    "log_norms": Key(
        False,
        v.flag,
        "Log [each array's](logging.md#norms-by-layer) weight, gradient and update norms.",
    ),
    "eval_every": Key(
        1000,
        v.optional(v.whole(0)),
        "Steps between evaluations of the other splits; also at the end. 0 or `None`: never.",
    ),
    "writers": Key(
        ("tensorboard",),
        v.several(v.one_of("tensorboard", "wandb")),
        'Where logs go besides `metrics.jsonl`: `"tensorboard"`, `"wandb"`.',
    ),
    "checkpoint.every": Key(
        1000, v.optional(v.whole(0)), "Steps between saves. The last step is saved too."
    ),
    "checkpoint.every_seconds": Key(
        1800.0, _NUMBER, "Also save this many seconds after the last save."
    ),
    "checkpoint.keep": Key(3, _COUNT, "How many of the newest steps to keep. `None` keeps all."),
    "checkpoint.best": Key(
        None,
        v.optional(v.text),
        'Also keep the best step by a metric: `"loss"`, `"test/accuracy"`, `"max:test/score"`.',
    ),
    "loader.workers": Key(0, v.whole(0), "Workers that read and transform examples in parallel."),
    "loader.processes": Key(
        False, v.flag, "Make the workers processes, for Python code that holds the GIL."
    ),
    "profile.start": Key(
        None, v.optional(v.whole(0)), "Record a profiler trace once this many steps are done."
    ),
    "profile.steps": Key(5, v.whole(1), "Steps in that trace."),
}

SECTIONS = {key.rpartition(".")[0] for key in KEYS} - {""}
