"""Checks meshfit on the accelerator at hand, races it, and writes the results as JSON.

Each part is a process of its own. The exit status is 1 if any check fails; a lost race is only
reported. On a CPU it runs at a small size, which shows that it works and measures nothing.
"""

import argparse
import concurrent.futures
import json
import os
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
        ]:
            errors[f"attention, {name}, {dtype}"] = error(
                lambda *x, ours=ours: layers.attention(*x, causal=True, **ours),
                lambda *x, theirs=theirs: jax.nn.dot_product_attention(
                    *x, is_causal=True, **theirs
                ),
                heads,
                dtype,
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


def racer(name):
    def part(small):
        import gpt2_race

        result = getattr(gpt2_race, name)(small)
        sizes = gpt2_race.workload_for(small).sizes
        return result | {"flops": result["tokens_per_second"] * gpt2_race.flops_per_token(**sizes)}

    return part


CHECKS = {"kernels": kernels, "verify": verify, "resume": resume}
RACERS = {
    "meshfit": racer("with_meshfit"),
    "by hand": racer("by_hand"),
    "torch.compile": racer("with_torch"),
}
PARTS = {"device": device, **CHECKS, **RACERS}


def run_part(name, small, **env):
    words = [sys.executable, __file__, "--part", name, *(["--small"] if small else [])]
    began = time.monotonic()
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | env)
    if done.returncode:
        result = {"ok": False, "error": done.stderr[-3000:]}
    else:
        result = {"ok": True} | json.loads(done.stdout.splitlines()[-1])
    seconds = round(time.monotonic() - began)
    print(f"{name}: {'ok' if result['ok'] else f'FAILED {result}'} in {seconds} s", flush=True)
    return result | {"seconds": seconds}


def show_race(results):
    def gibibytes(count):
        return f"{count / 2**30:.2f} GiB" if count else "not counted"

    peak_flops, ours = results["device"]["peak_flops"], results["meshfit"]
    for name in RACERS:
        if not (result := results[name])["ok"]:
            continue
        speed = result["tokens_per_second"]
        line = f"{name:14} {speed:10,.0f} tokens/s, peak {gibibytes(result['peak'])}"
        if result.get("platform", results["device"]["platform"]) != results["device"]["platform"]:
            line += ", but on the CPU: this PyTorch cannot use the accelerator"
        elif peak_flops:
            result["utilisation"] = result["flops"] / peak_flops
            line += f", utilisation {result['utilisation']:.1%}"
        if ours["ok"] and result is not ours:
            line += f"; meshfit is at {ours['tokens_per_second'] / speed:.2f} of that"
        print(line)
    if ours["ok"]:
        planned, counted = gibibytes(ours["planned_peak"]), gibibytes(ours["peak"])
        print(f"plan's peak {planned}, the device's {counted}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/accelerator.json"))
    parser.add_argument("--small", action="store_true", help="the default on a CPU")
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        print(json.dumps(PARTS[options.part](options.small)))
        return 0

    results = {"device": run_part("device", True)}
    if not results["device"]["ok"]:
        return 1
    platform = results["device"]["platform"]
    small = results["small"] = options.small or platform == "cpu"
    print(f"On {results['device']['kind']}, at {'a small' if small else 'full'} size.")
    # The checks are small and mostly compile, so they share the device. A TPU cannot be shared.
    with concurrent.futures.ThreadPoolExecutor(1 if platform == "tpu" else len(CHECKS)) as pool:
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        checks = pool.map(lambda name: run_part(name, small, **shared), CHECKS)
        results |= dict(zip(CHECKS, checks, strict=True))
    results |= {name: run_part(name, small) for name in RACERS}
    show_race(results)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {options.out}.")
    return 0 if all(results[name]["ok"] for name in PARTS) else 1


if __name__ == "__main__":
    sys.exit(main())
