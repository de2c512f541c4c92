"""Checks meshfit on the accelerator at hand, races it, and writes the results as JSON.

Each part is a process of its own, and the results are written after each. The exit status is 1 if
a part fails; a lost race, or a peer that is not installed, is only reported. It downloads nothing.
On a CPU it runs at a small size, which shows that it works and measures nothing.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LANGUAGE_MODEL = Path(__file__).parent.parent / "examples/language_model.py"


def device(small):
    import jax

    from meshfit.cluster.hardware import peak_flops

    first = jax.devices()[0]
    about = {"kind": first.device_kind, "platform": first.platform, "count": jax.device_count()}
    return about | {"jax": jax.__version__, "peak_flops": peak_flops(first.device_kind)}


def kernels(small):
    """Each layer's largest error, in values and gradients, over the plain form's largest value."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax

    from meshfit import layers
    from meshfit.layers import fused

    rng, length = np.random.default_rng(0), 130 if small else 1000
    segments = np.sort(rng.integers(3, size=(2, length)), 1)
    labels = rng.integers(8192, size=(2, length))

    def error(ours, plain, shapes, dtype):
        def both(function, *inputs):
            out, pull_back = jax.vjp(function, *inputs)
            return out, *pull_back(jnp.cos(jnp.arange(out.shape[-1])) + 0 * out)

        inputs = [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]
        run = jax.jit(both, static_argnums=0)
        with jax.default_matmul_precision("highest"):
            expected = run(plain, *(x.astype("float32") for x in inputs))
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            got = run(lambda *x: ours(*x).astype("float32"), *inputs)
        return max(
            float(abs(a - b).max() / abs(b).max()) for a, b in zip(got, expected, strict=True)
        )

    errors, heads = {}, [(2, length, 4, 64), (2, length, 2, 64), (2, length, 2, 64)]
    same = segments[:, None, :, None] == segments[:, None, None]
    for dtype in ("float32", "bfloat16"):
        for name, ours, theirs in [
            ("causal", {}, {}),
            ("segments", {"segments": segments}, {"mask": same}),
            ("window", {"window": 100}, {"local_window_size": (99, 0)}),
            (
                "segments and window",
                {"segments": segments, "window": 100},
                {"mask": same, "local_window_size": (99, 0)},
            ),
        ]:
            errors[f"attention, {name}, {dtype}"] = error(
                lambda *x, ours=ours: layers.attention(*x, causal=True, **ours),
                lambda *x, theirs=theirs: jax.nn.dot_product_attention(
                    *x, is_causal=True, **theirs
                ),
                heads,
                dtype,
            )
    errors["attention, depth 256, bfloat16"] = error(
        functools.partial(layers.attention, causal=True),
        functools.partial(jax.nn.dot_product_attention, is_causal=True),
        [(*shape[:3], 256) for shape in heads],
        "bfloat16",
    )
    # Past the longest mask, segments take another form.
    ids = np.sort(rng.integers(40, size=(1, length if small else fused.LONGEST_MASK + 128)), 1)
    errors["attention, long segments, bfloat16"] = error(
        lambda *x: layers.attention(*x, segments=ids),
        lambda *x: jax.nn.dot_product_attention(
            *x, mask=jnp.equal(ids[:, None, :, None], ids[:, None, None])
        ),
        [(*ids.shape, 1, 64)] * 3,
        "bfloat16",
    )
    errors["cross_entropy, float32"] = error(
        lambda w, x: layers.cross_entropy(lambda x: x @ w / 8, x, labels),
        lambda w, x: optax.softmax_cross_entropy_with_integer_labels(x @ w / 8, labels),
        [(64, 8192), (2, length, 64)],
        "float32",
    )
    ok = all(size <= (0.03 if "bfloat16" in name else 1e-5) for name, size in errors.items())
    return {"ok": ok, "errors": errors}


def example(command, *flags):
    """The language model, long enough for the fused kernels."""
    words = [sys.executable, "-m", "meshfit", command, "--config", LANGUAGE_MODEL]
    sizes = ["model.length=128", "model.layers=1", "batch_size=8", "eval_every=0", *flags]
    return [*words, *(f"--config.{flag}" for flag in sizes)]


def verify(small):
    done = subprocess.run(example("verify", "workdir=None"), stdout=subprocess.PIPE, text=True)
    return {"ok": done.returncode == 0, "output": done.stdout.splitlines()}


def resume(small):
    """A run that is killed after its first checkpoint must end as an unbroken one does."""
    import numpy as np

    steps = 100 if small else 2000
    # Without this a GPU adds with atomics and picks kernels by timing, so no two runs are equal.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()
    options = {"env": os.environ | {"XLA_FLAGS": flags}, "stdout": sys.stderr}
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Path(folder, "whole"), Path(folder, "killed")

        def train(workdir):
            every = f"checkpoint.every={steps // 10}"
            return example("train", f"workdir={workdir}", f"steps={steps}", every)

        def saved():
            return [int(p.name) for p in killed.glob("checkpoints/*") if p.name.isdigit()]

        subprocess.run(train(whole), check=True, **options)
        with subprocess.Popen(train(killed), **options) as child:
            while child.poll() is None and not saved():
                time.sleep(0.01)
            child.kill()
        stopped_at = max(saved())
        subprocess.run(train(killed), check=True, **options)

        import meshfit

        a, b = meshfit.read_weights(whole), meshfit.read_weights(killed)
        is_equal = all(np.array_equal(a[name][...], b[name][...]) for name in a)
    return {"ok": is_equal and stopped_at < steps, "bitwise": is_equal, "killed_after": stopped_at}


def offload(small):
    """A save of offloaded moments must hold its own step's, though the next step has begun."""
    import numpy as np

    import meshfit

    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first"), Path(folder, "second")
        flags = ["offload=optimizer", "steps=4", "checkpoint.every=1", "checkpoint.keep=4"]
        flags += ["optimizer.warmup_steps=0"]
        for own in (
            [f"workdir={first}"],
            [f"workdir={second}", f"resume_from={first}/checkpoints/2"],
        ):
            subprocess.run(example("train", *flags, *own), check=True, stdout=sys.stderr)
        a, b = meshfit.read_weights(first), meshfit.read_weights(second)
        # Other moments would move a weight by about the learning rate, of 5e-3.
        gap = max(float(np.abs(a[name][...] - b[name][...]).mean()) for name in a)
    return {"ok": gap < 1e-5, "mean_difference": gap}


def gpt2(contender, small):
    import gpt2_race

    return getattr(gpt2_race, contender)(small)


def llama(is_lora, contender, small):
    import llama_race

    return getattr(llama_race, contender)(llama_race.Job(is_lora, small))


CHECKS = {"kernels": kernels, "verify": verify, "resume": resume, "offload": offload}
# Each is named RACE/CONTENDER.
RACERS = {
    "gpt2/meshfit": functools.partial(gpt2, "with_meshfit"),
    "gpt2/jax": functools.partial(gpt2, "by_hand"),
    "gpt2/torch.compile": functools.partial(gpt2, "with_torch"),
    "packed/meshfit": functools.partial(llama, False, "with_meshfit"),
    "packed/torch.compile": functools.partial(llama, False, "with_torch"),
    "lora/meshfit": functools.partial(llama, True, "with_meshfit"),
    "lora/peft": functools.partial(llama, True, "with_torch"),
}
PARTS = {"device": device, **CHECKS, **RACERS}
PEERS = ("torch", "transformers", "peft")


def run_here(name, small, out):
    try:
        result = PARTS[name](small)
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        result = {"skipped": f"{error.name} is not installed"}
    out.write_text(json.dumps({"ok": True} | result))


def run_part(name, small, options, **env):
    is_torch = name.endswith(("torch.compile", "peft"))
    # Those parts import JAX for their data alone, and it must not take the GPU's memory.
    env |= {"HF_HUB_OFFLINE": "1"} | ({"JAX_PLATFORMS": "cpu"} if is_torch else {})
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        out, log = Path(folder, "result.json"), Path(folder, "log")
        words = [options.torch_python if is_torch else sys.executable, __file__]
        words += ["--here", name, "--out", out, *(["--small"] if small else [])]
        with log.open("w") as file:
            child = subprocess.Popen(
                words, stdout=file, stderr=file, env=os.environ | env, process_group=0
            )
        try:
            child.wait(options.timeout)
        except subprocess.TimeoutExpired:
            print(f"{name}: stopped after {options.timeout} s; raise --timeout.", flush=True)
        finally:  # With any process that it has started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        said = log.read_text(errors="replace")
        result = (
            json.loads(out.read_text()) if out.exists() else {"ok": False, "error": said[-3000:]}
        )
    result["seconds"] = round(time.monotonic() - began)
    if kernel := re.search(r"^attention +(.*)", said, re.MULTILINE):
        result["attention"] = kernel[1]
    verdict = result.get("skipped", "ok") if result["ok"] else f"FAILED {result}"
    print(f"{name}: {verdict}, in {result['seconds']} s", flush=True)
    return result


def show_races(results):
    def gibibytes(count):
        return f"{count / 2**30:.2f} GiB" if count else "not counted"

    device = results["device"]
    finished = {name: results[name] for name in RACERS if "flops" in results.get(name, {})}
    for name, result in finished.items():
        speed, ours = result["tokens_per_second"], finished.get(f"{name.split('/')[0]}/meshfit")
        line = f"{name:21} {speed:10,.0f} tokens/s, peak {gibibytes(result['peak'])}"
        if result.get("platform", device["platform"]) != device["platform"]:
            line += ", but on the CPU: this PyTorch cannot use the accelerator"
        elif device["peak_flops"]:
            result["utilisation"] = result["flops"] / device["peak_flops"]
            line += f", utilisation {result['utilisation']:.1%}"
        if result is ours:
            line += f"; the plan's peak is {gibibytes(result['planned_peak'])}"
        elif ours:
            line += f"; meshfit is at {ours['tokens_per_second'] / speed:.2f} of that"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/accelerator.json"))
    parser.add_argument("--small", action="store_true", help="the default on a CPU")
    parser.add_argument("--parts", nargs="+", choices=[*CHECKS, *RACERS], default=list(PARTS))
    parser.add_argument("--torch-python", default=sys.executable, help="runs PyTorch's parts")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for each part")
    parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        run_here(options.here, options.small, options.out)
        return 0
    if not shutil.which(options.torch_python):
        parser.error(f"--torch-python: there is no program {options.torch_python}")

    results = {}
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def keep(more):
        results.update(more)
        options.out.write_text(json.dumps(results, indent=2) + "\n")

    keep({"device": run_part("device", True, options)})
    if not results["device"]["ok"]:
        return 1
    platform = results["device"]["platform"]
    small = results["device"]["small"] = options.small or platform == "cpu"
    print(f"On {results['device']['kind']}, at {'a small' if small else 'full'} size.")

    def check(name):
        return {name: run_part(name, small, options, XLA_PYTHON_CLIENT_PREALLOCATE="false")}

    # The checks are small and mostly compile, so they share the device. A TPU cannot be shared.
    with concurrent.futures.ThreadPoolExecutor(1 if platform == "tpu" else len(CHECKS)) as pool:
        checks = [pool.submit(check, name) for name in CHECKS if name in options.parts]
        for done in concurrent.futures.as_completed(checks):
            keep(done.result())
    for name in RACERS:
        if name in options.parts:
            keep({name: run_part(name, small, options)})
    show_races(results)
    keep({})  # With the utilisations.
    print(f"Wrote {options.out}.")
    return 0 if all(result["ok"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
