"""What is printed, and kept in the run directory, when training starts."""

import datetime
import math
import re
from collections.abc import Iterator, Sequence

import jax

from meshfit import trees
from meshfit.analysis.survey import Survey
from meshfit.cluster.hardware import lacks_bfloat16
from meshfit.cluster.roll_call import Answer
from meshfit.data.shards import Shards
from meshfit.errors import some_of
from meshfit.layers import attending
from meshfit.step import offloading
from meshfit.step.program import Program
from meshfit.step.routes import Route
from meshfit.strategies.arrangements import Arrangement
from meshfit.units import format_bytes, format_table, plural


def device_signature(devices: Sequence[jax.Device]) -> str:
    """The kind and the number of the devices and their hosts, in words."""
    hosts = len({device.process_index for device in devices})
    return f"{len(devices)} × {devices[0].device_kind} on {plural(hosts, 'host')}"


def hosts_in(signature: str) -> int | None:
    """The number of hosts in a `device_signature`."""
    found = re.search(r" on (\d+) hosts?$", signature)
    return int(found[1]) if found else None


def state_bytes(program: Program) -> dict[str, int]:
    """What the parameters, the optimizer and the rest of the state take on each device."""
    layout = program.layout
    parts = {
        "parameters": trees.bytes_per_device((layout.params, layout.ema, layout.ema_variables)),
        "optimizer": trees.bytes_per_device((layout.opt_state, layout.remainders)),
    }
    return parts | {"other": trees.bytes_per_device(layout) - sum(parts.values())}


def describe_start(
    program: Program,
    shards: Shards,
    answers: Sequence[Answer],
    steps_per_call: int,
    survey: Survey | None,
) -> str:
    """The start-up lines. In a user's own loop, there is no `survey` until the first batch."""
    strategy, config, spec = program.strategy, program.config, program.spec
    devices = device_signature(strategy.devices)
    if (idle := jax.device_count() - len(strategy.devices)) > 0:
        ids = some_of(device.id for device in strategy.devices)
        devices += f" (ids {ids}; strategy.devices leaves {idle} visible but unused)"
    rows = [("strategy", str(Arrangement.of(strategy.options))), ("devices", devices)]
    for host, answer in enumerate(answers if len(answers) > 1 else ()):
        ids = some_of(answer["devices"])
        rows.append((f"  host {host}", f"{answer['node']}, process {answer['pid']}, devices {ids}"))

    count = config.microbatches
    group = "device" if shards.count == len(strategy.devices) else "device group"
    batch = (
        f"global batch {config.batch_size} = {plural(shards.count, group)} × "
        f"{plural(count, 'microbatch')} × {plural(shards.rows // count, 'row')}"
    )
    if padding := shards.count * shards.rows - config.batch_size:
        batch += f", less {padding} of padding"
    if steps_per_call > 1:
        batch += f"; {steps_per_call} steps per call"

    arrays = spec.whole_arrays(spec.abstract_arrays())
    total, trained, quantized = (
        sum(math.prod(arrays[name].shape) for name in names)
        for names in (set(map(spec.whole_path, spec.parameters)), program.trained, spec.quantized)
    )
    model = plural(total, "parameter")
    if trained < total:
        model += f", {trained:,} of them trained"
    if quantized:
        model += f", {quantized:,} in {config.quantize}"
    parts = state_bytes(program)
    detail = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())
    state = f"{format_bytes(sum(parts.values()))} per device ({detail})"
    rows += [("batch", batch), ("model", f"{model}, {config.precision}"), ("state", state)]
    rows += [*_statistics(program, survey), *_pipeline(program), *_offload(program)]
    rows += _precision(program)
    route = survey and program.training_route(survey.example)
    rows += _attention(program, survey) if survey else ()
    return format_table([*rows, exact_path(route)] if route and route.note else rows)


def exact_path(route: Route) -> tuple[str, str]:
    """The start-up line that says why the loss is given the whole batch, and what that costs."""
    return "exact path", route.note


def _statistics(program: Program, survey: Survey | None) -> Iterator[tuple[str, str]]:
    config, layout, notes = program.config, program.layout, []
    measures_batches = survey.measures_batches if survey else program.spec.statistics
    if measures_batches and config.microbatches > 1:
        rows = plural(-(-config.batch_size // config.microbatches), "row")
        notes.append(f"BatchNorm's are per microbatch, of {rows}")
    if layout.ema is None and layout.ema_variables is not None:
        notes.append("measured at the schedule-free weights too, in one more forward pass")
    if notes:
        yield "statistics", "; ".join(notes)


def _precision(program: Program) -> Iterator[tuple[str, str]]:
    device = program.strategy.devices[0]
    if program.config.precision == "bfloat16" and lacks_bfloat16(device):
        yield (
            "precision",
            f"a {device.device_kind} computes bfloat16 in float32, with no tensor cores; "
            "precision='float16' would use them",
        )


def _attention(program: Program, survey: Survey) -> Iterator[tuple[str, str]]:
    size, count = program.config.batch_size, program.config.microbatches
    calls = (
        call._replace(rows=-(-call.rows // count)) if call.rows % size == 0 else call
        for call in survey.attention
    )
    if choices := {str(attending.choose(program.site.in_a_stage, call)) for call in calls}:
        yield "attention", "; ".join(sorted(choices))


def _pipeline(program: Program) -> Iterator[tuple[str, str]]:
    stages, parts = program.site.axes.stages.width, program.config.microbatches
    if stages > 1:
        idle = (stages - 1) / (parts + stages - 1)
        advice = "; more microbatches would lower that" if idle > 0.2 else ""
        advice += "; each gathers its weights once a step" if program.gathered else ""
        yield (
            "pipeline",
            f"{stages} stages, {plural(parts, 'microbatch')}: idle {idle:.0%} of the time{advice}",
        )


def _offload(program: Program) -> Iterator[tuple[str, str]]:
    held = []
    if "activations" in program.config.offload:
        held.append("the inputs of remat blocks")
    if "optimizer" in program.config.offload:
        size = trees.bytes_per_device(offloading.movable(program.layout.opt_state))
        held.append(f"{format_bytes(size)} of each device's optimizer state")
    if held:
        is_cpu = program.strategy.devices[0].platform == "cpu"
        note = "; on a CPU that saves nothing" if is_cpu else ""
        yield "offload", f"{' and '.join(held)} in host memory{note}"


def start_record(program: Program, step: int, **more: object) -> trees.Json:
    """A line of `starts.jsonl`."""
    strategy = program.strategy
    return {
        "step": step,
        "time": datetime.datetime.now(datetime.UTC).isoformat(),
        "strategy": str(Arrangement.of(strategy.options)),
        "devices": device_signature(strategy.devices),
        "mesh": dict(strategy.mesh.shape),
        "bytes_per_device": state_bytes(program),
        **more,
        "arrays": {
            name: {
                "shape": array.shape,
                "dtype": str(array.dtype),
                "layout": list(array.sharding.spec),
                "bytes_per_device": trees.bytes_per_device(array),
            }
            for name, array in trees.named(program.layout).items()
        },
    }
