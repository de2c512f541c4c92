"""What one trace of the loss shows about a step, before anything is compiled."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr
from ml_collections import ConfigDict

from meshfit import trees
from meshfit.data.sources import Source
from meshfit.errors import UsageError, some_of, suggest
from meshfit.metrics.totals import Entry
from meshfit.model.linen import fixed_keys
from meshfit.model.policy import AttentionCall, Findings
from meshfit.model.site import has_length
from meshfit.model.spec import ModelSpec
from meshfit.step import jaxprs
from meshfit.step.forms import form_for
from meshfit.step.objective import class_name
from meshfit.trees import Example
from meshfit.units import format_bytes

_MOST_STEPS_PER_CALL = 32
_DATA_PER_CALL = 16 * 2**20
# A loop around the step about doubles the time to compile it, which by now is minutes.
_MOST_ARRAYS_IN_A_LOOP = 2000
_LARGE_CONSTANT_BYTES = 4_000_000


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a training step does, for examples of one shape."""

    example: Example
    # Of a whole step's matmuls, with the backward pass taken as twice the forward one.
    flops: int
    trained_arrays: int
    is_random: bool
    measures_batches: bool  # Whether a BatchNorm is in training mode.
    entries: tuple[Entry, ...]
    attention: frozenset[AttentionCall]
    # By mesh width, how many numbers of a batch's forward pass the layers hand to it.
    handed: dict[str, int]
    # Arrays that the model or the loss closes over, which are baked into the program.
    constants: list[trees.Shaped]
    # Settings and code that do not do what their user will think.
    surprises: list[str]

    @property
    def heads(self) -> set[int]:
        """The query heads of each call of `layers.attention`."""
        return {call.heads for call in self.attention}

    def hazards(self) -> Iterator[str]:
        yield from self.surprises
        sizes = {id(x): (x, trees.total_bytes(x)) for x in self.constants}
        if large := [
            f"{x.dtype}{list(x.shape)} ({format_bytes(size)})"
            for x, size in sizes.values()
            if size >= _LARGE_CONSTANT_BYTES
        ]:
            yield (
                f"The model or the loss captures {some_of(large)} as a constant, so it is copied "
                "into the compiled program and whole onto every device. Load weights in "
                "make_weights, keep tables in an nnx.Variable that it fills, and pass data "
                "through the batch."
            )


def survey(
    spec: ModelSpec,
    config: ConfigDict,
    example: Example,
    trace: ClosedJaxpr,
    findings: Sequence[Findings],
    entries: tuple[Entry, ...],
    mistakes: Iterable[str],
) -> Survey:
    """`trace` is of the loss on a whole batch, and `findings` has an item for each phase.

    `mistakes` are the warnings of what would keep the model from learning.
    """
    _refuse_unused_remat(config, findings)
    if "activations" in config.offload:
        _refuse_offloading_in_a_derivative(trace)
    return Survey(
        example=example,
        flops=3 * jaxprs.matmul_flops(trace.jaxpr),
        trained_arrays=len(spec.trainable),
        is_random=any(e.primitive.name == "random_bits" for e in jaxprs.walk(trace)),
        measures_batches=any(found.measures_batches for found in findings),
        entries=entries,
        attention=frozenset().union(*(found.attention for found in findings)),
        handed=dict(sum((found.handed for found in findings), collections.Counter[str]())),
        constants=[*trace.consts, *spec.constants],
        surprises=[*mistakes, *_surprises(config, findings, trace.jaxpr)],
    )


def _refuse_unused_remat(config: ConfigDict, findings: Sequence[Findings]) -> None:
    wanted = set(map(class_name, config.remat))
    if unused := sorted(wanted.difference(*(found.rematerialised for found in findings))):
        hint = suggest(unused[0], {name for found in findings for name, _ in found.calls})
        raise UsageError(f"remat: the loss calls no module of class {unused[0]!r}. {hint}")


def _refuse_offloading_in_a_derivative(trace: ClosedJaxpr) -> None:
    """A trace of the loss alone has arrays on the host only if the loss takes a derivative."""
    moved = (x.outvars[0] for x in jaxprs.walk(trace) if x.primitive.name == "device_put")
    if any(jaxprs.aval(x).memory_space == jax.memory.Space.Host for x in moved):
        raise UsageError(
            "offload='activations' reaches a block that the loss itself differentiates, and JAX "
            "cannot take a second derivative of that. Let the function close over the model, as "
            "in jax.grad(lambda x: model(x).sum()), or leave 'activations' out of offload."
        )


def refuse_repeated_draws(trace: ClosedJaxpr) -> None:
    """Refuses a Linen module whose random key is the same at each turn of a JAX loop."""
    marks = list(jaxprs.marks(jaxprs.without_dead_code(trace.jaxpr)))
    fixed = [(name, in_loop) for name, in_loop in marks if name.startswith(fixed_keys.FIXED)]
    is_reused = len(set(fixed)) < len(fixed) or any(in_loop for _, in_loop in fixed)
    if is_reused or fixed_keys.REPEATED in dict(marks):
        raise UsageError(
            "A Linen module draws random numbers inside a JAX loop, a vmap, or a jitted function "
            "that is called twice, where it would draw the same ones each time. Give each call a "
            "key, as in model(x, rngs=key), or use Linen's own transforms inside the module."
        )


def _surprises(config: ConfigDict, findings: Sequence[Findings], jaxpr: Jaxpr) -> Iterator[str]:
    first, width = findings[0], config.strategy.sequence
    shapes = [shape for each in findings for shape in each.shapes]
    if (
        width > 1
        and not any(p.attention for p in findings)
        and not any(has_length(s, width) for s in shapes)
    ):
        yield (
            f"strategy.sequence={width} has nothing to split, so devices repeat each other's work: "
            f"no module returns an array with the axes (batch, length, ...) and a length of at "
            f"least {width}. Set strategy.sequence=1."
        )
    if config.remat_policy and not config.remat:
        yield "remat_policy has no effect until remat names a block."
    narrow, total = jaxprs.matmul_flops(jaxpr, narrow_only=True), jaxprs.matmul_flops(jaxpr)
    if config.precision != "float32" and narrow < total / 2:
        fix = f"Cast the operands of your own matmuls with .astype(jnp.{config.precision})."
        if first.wide_layers:
            fix = f"These layers name a dtype: {some_of(first.wide_layers)}. Leave it as None."
        share = f"{narrow / total:.0%} of the arithmetic"
        yield f"precision={config.precision!r} reaches only {share}. {fix}"
    if first.dropouts and not any(first.dropouts):
        yield (
            "The Linen module keeps all of its dropout off in training. If a field such as "
            "deterministic=True does that, make the module with deterministic=False: meshfit turns "
            "dropout off for evaluation."
        )


def choose_steps_per_call(
    facts: Survey,
    config: ConfigDict,
    source: Source,
    example: Example,
    platform: str,
    periods: Iterable[int | None] = (),
) -> int:
    """As many small steps as fit a short call. No timing enters, so every host agrees.

    `periods` are the steps between the calls of each callback.
    """
    if source.has_stream or source.buckets:
        return 1  # Whether there is a next batch, and its shape, are known only one at a time.
    if config.steps_per_call:
        return config.steps_per_call
    if facts.trained_arrays > _MOST_ARRAYS_IN_A_LOOP:
        return 1
    form = form_for(platform)
    count = min(
        _MOST_STEPS_PER_CALL,
        int(form.flops_per_call // max(facts.flops, 1)),
        _DATA_PER_CALL // max(config.batch_size * trees.total_bytes(example), 1),
    )
    if not form.counts_steps:
        # A call that a hook cuts short costs as much as a whole one, so let none be cut.
        every = (config.log_every, config.eval_every, config.checkpoint.every, *periods)
        period = math.gcd(*filter(None, every))
        count = next((n for n in range(count, 1, -1) if period % n == 0), 1)
    return count if count >= 4 else 1
