"""Labels each operation of the loss with its module and its line of the user's code.

A label is a named scope. JAX gives an operation's scopes to its derivative and to its
recomputation, so every equation of the backward pass can be traced to its `Source` too.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn

from meshfit import trees
from meshfit.debugging.observing import ModuleObserver, map_floats
from meshfit.metrics.totals import Tally
from meshfit.model.policy import Module
from meshfit.model.spec import Arrays
from meshfit.model.stacked import LAYERS
from meshfit.step import jaxprs, microbatches
from meshfit.step.microbatches import Turns
from meshfit.step.objective import Inputs
from meshfit.step.phases import ONLY
from meshfit.trees import PyTree

_LABEL, _MODULE, _PROBE, _FIELD = (f"meshfit_{x}_" for x in ("op", "module", "probe", "field"))
# Their derivatives are traced later, from rules that no label reaches. They count as one operation.
_WHOLE = ("custom_jvp_call", "custom_vjp_call")
# Their result is still the parameter that they were given, as far as a reader is concerned.
_RENAMING = (
    *("convert_element_type", "sharding_constraint", "stop_gradient", "copy", "name"),
    *("reshape", "transpose"),
)

Loss = Callable[[Arrays, Inputs], tuple[Tally, Arrays]]


@dataclasses.dataclass(eq=False)
class Source:
    """One operation of the loss's forward pass."""

    number: int  # In the order of the code.
    phase: str
    module: str | None  # None outside the model. It has no numbers for the layers of a loop.
    line: str | None
    operation: str
    function: str  # The library function that the user called, if it is not the operation itself.
    is_learned: bool  # Whether it depends on a parameter. A mask does not.
    is_probe: bool = False  # It multiplies a module's result by 1, so that it can be measured.
    field: str | None = None  # It does the same to this field of the batch.
    table: str | None = None  # The parameter that is its first operand.
    stack: str | None = None  # For a loop over layers, the module that holds them.
    turns: Turns | None = None  # For a loop over microbatches.


class _Value(NamedTuple):
    """What is known of an array in the forward pass."""

    is_learned: bool = False
    parameter: str | None = None


class Sources(ModuleObserver):
    """The labels of one trace of a step."""

    def __init__(self, parameters: Collection[str]) -> None:
        super().__init__()
        self._parameters, self._all = set(parameters), list[Source]()
        self._phase = ONLY
        self._names: list[str] = []  # Scopes have an index here, since a path may hold any text.

    def of(self, scopes: str) -> Source | None:
        """The source of an equation that has these named scopes."""
        number = _last(_LABEL, scopes)
        return None if number is None else self._all[number]

    def _scope(self, kind: str, name: str) -> Any:
        self._names.append(name)
        return jax.named_scope(f"{kind}{len(self._names) - 1}")

    def observe(
        self, module: Module, path: str, method: str, run: Callable[[], PyTree], inputs: PyTree
    ) -> PyTree:
        with self._scope(_MODULE, path):
            result = run()
            with self._scope(_PROBE, path):
                return map_floats(lambda x: x * 1, result) if method == "__call__" else result

    def call_labelled(
        self, phase: str, loss: Loss, arrays: Arrays, inputs: Inputs
    ) -> tuple[Tally, Arrays]:
        """`loss(arrays, inputs)`, with a label on each operation. It must call this observer."""

        def marked(name: str, field: jax.Array) -> jax.Array:
            with self._scope(_FIELD, name):
                return field & field if field.dtype == bool else field * 1

        def run(arrays: Arrays, batch: PyTree, step: jax.Array, key: jax.Array) -> Any:
            return loss(arrays, Inputs(trees.map_named(marked, batch), step, key, inputs.training))

        given, self._phase = (arrays, inputs.batch, inputs.step, inputs.key), phase
        traced, shapes = jax.make_jaxpr(run, return_shape=True)(*given)
        values = [_Value(True, n) if n in self._parameters else _Value() for n in sorted(arrays)]
        values += [_Value()] * len(jax.tree.leaves(given[1:]))
        results = core.jaxpr_as_fun(self._label(traced, values, ())[0])(*jax.tree.leaves(given))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _label(
        self, body: Any, inputs: Sequence[_Value], outer: tuple[JaxprEqn, ...]
    ) -> tuple[Any, list[_Value]]:
        """`body` with labels, and what is known of its results. `outer` has the calls around it."""
        jaxpr, constants = jaxprs.opened(body)
        known, equations = dict(zip(map(id, jaxpr.invars), inputs, strict=True)), []
        for equation in jaxpr.eqns:
            operands = [known.get(id(v), _Value()) for v in equation.invars]
            source = self._source((*outer, equation), operands)
            params, results = self._label_bodies(source, (*outer, equation), operands)
            known.update(zip(map(id, equation.outvars), results, strict=True))
            scope = source_info_util.new_name_stack(f"{_LABEL}{source.number}")
            place = equation.source_info.replace(name_stack=scope)
            equations.append(equation.replace(params=params, source_info=place))
        labelled = jaxpr.replace(eqns=equations)
        results = [known.get(id(v), _Value()) for v in jaxpr.outvars]
        return labelled if body is jaxpr else core.ClosedJaxpr(labelled, constants), results

    def _label_bodies(
        self, source: Source, calls: tuple[JaxprEqn, ...], operands: list[_Value]
    ) -> tuple[dict[str, Any], list[_Value]]:
        """An equation's params, with labels in its bodies, and what is known of its results."""
        equation = calls[-1]
        kind, params = equation.primitive.name, dict(equation.params)
        results = [_Value(source.is_learned, source.table if kind in _RENAMING else None)]
        results *= len(equation.outvars)
        if kind == "cond":
            branches = params["branches"]
            params["branches"] = tuple(self._label(x, operands[1:], calls)[0] for x in branches)
        elif kind == "scan":
            carry, first_x = jaxprs.scanned(equation)
            operands[carry] = [_Value(source.is_learned)] * len(operands[carry])
            params["jaxpr"] = self._label(params["jaxpr"], operands, calls)[0]
            source.turns = microbatches.turns_in(str(equation.source_info.name_stack))
            source.stack = self._stack_of(source, equation, operands[first_x:])
        elif kind in jaxprs.CALLS:
            key = "jaxpr" if "jaxpr" in params else "call_jaxpr"
            params[key], results = self._label(params[key], operands, calls)
        return params, results

    def _stack_of(self, loop: Source, scan: JaxprEqn, stacked: Sequence[_Value]) -> str | None:
        """The module whose layers a loop goes through: a `Stack`, or one under Flax's scan."""
        if LAYERS in str(scan.source_info.name_stack):
            return loop.module
        called = {x.module for x in self._all[loop.number :]} - {loop.module}
        names = [x.parameter for x in stacked if x.parameter]
        owners = (x for x in called if x and any(name.startswith(f"{x}/") for name in names))
        return min(owners, key=len, default=None)

    def _source(self, calls: tuple[JaxprEqn, ...], operands: Sequence[_Value]) -> Source:
        scopes = "/".join(str(x.source_info.name_stack) for x in calls)
        module, field = _last(_MODULE, scopes), _last(_FIELD, scopes)
        kind, function = calls[-1].primitive.name, _function(calls)
        operation = function or jaxprs.name_of(calls[-1]) if kind in _WHOLE else kind
        source = Source(
            len(self._all),
            self._phase,
            None if module is None else self._names[module],
            jaxprs.users_line(calls),
            operation,
            "" if function == operation else function,
            is_learned=any(x.is_learned for x in operands),
            # Not the derivative of one, which a gradient penalty has in its forward pass.
            is_probe=kind == "mul" and _PROBE in scopes and "transpose(" not in scopes,
            field=None if field is None else self._names[field],
            table=operands[0].parameter if operands else None,
        )
        self._all.append(source)
        return source


def _last(prefix: str, scopes: str) -> int | None:
    numbers = re.findall(rf"{prefix}(\d+)", scopes)
    return int(numbers[-1]) if numbers else None


def _function(calls: Sequence[JaxprEqn]) -> str:
    """The function of JAX or Optax that the user's line called, if it has a name that they know."""
    names: list[str] = []
    for equation in reversed(calls):
        if equation.primitive.name in ("jit", *_WHOLE):
            names.append(equation.params.get("name") or jaxprs.name_of(equation))
        for frame in jaxprs.frames(equation):
            if jaxprs.is_users(frame):
                known = (x.lstrip("_") for x in reversed(names))
                libraries = jax.nn, jax.numpy, jax.numpy.linalg, optax.losses
                return next((x for x in known if any(x in vars(each) for each in libraries)), "")
            names.append(frame.function_name)
    return ""
