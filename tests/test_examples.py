"""Every example runs, as shipped but for its length."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, command, hazards, logged, no_false_alarm, run

import meshfit

pytestmark = [pytest.mark.slow, no_false_alarm]


def example(name, workdir, **changes):
    file, _, argument = name.partition(":")
    config = meshfit.load_config(f"{ROOT}/examples/{file}.py" + f":{argument}" * bool(argument))
    config.update({"workdir": workdir, "strategy": {"devices": (0, 1)}, **changes})
    return config.trainer(config)


def test_digits_reaches_97_percent(tmp_path):
    trainer = example("digits", tmp_path)
    trainer.fit()
    assert (trainer.predict("test") == trainer.data["test"]["label"]).mean() >= 0.97


@pytest.mark.parametrize("name", ["language_model", "resnet", "diffusion"])
def test_it_learns(name, tmp_path):
    trainer = example(name, tmp_path, steps=100, epochs=None)
    before = trainer.evaluate("test")["loss"]
    trainer.fit()
    assert logged(tmp_path, "test")[-1]["loss"] < 0.7 * before


def test_lbfgs_takes_the_pinn_far_beyond_adam(tmp_path):
    (first := example("pinn", tmp_path / "adam")).fit()
    (second := example("pinn:lbfgs", None, init_from=tmp_path / "adam")).fit()
    before, after = (trainer.evaluate("train") for trainer in (first, second))
    assert after["loss"] < before["loss"] / 10 and after["error"] < 1e-3


def test_the_unet_learns_as_one_run_goes_from_layout_to_layout(tmp_path):
    ways = [("pmap", 1), ("jit", 2), ("fsdp", 1), ("pmap", 2), ("jit", 1), ("fsdp", 2)]
    for turn, (name, count) in enumerate(ways, 1):
        changes = {"steps": 20 * turn, "microbatches": count, "eval_every": 0, "steps_per_call": 1}
        trainer = example("unet", tmp_path, optimizer={"schedule": "constant"}, **changes)
        trainer.config.strategy.name = name
        trainer.fit()
    guess, truth = trainer.predict("test"), trainer.data["test"]["mask"]
    assert 2 * (guess & truth).sum() / (guess.sum() + truth.sum()) > 0.8


@pytest.mark.parametrize(
    "name", ["digits", "language_model", "resnet", "diffusion", "llama", "gan"]
)
@pytest.mark.parametrize("one_row", [False, True])
def test_an_example_that_treats_rows_alone_is_proven_to(name, one_row):
    trainer = example(name, None, strategy={"name": "pmap", "devices": (0, 1)})
    trainer.config.microbatches = trainer.config.batch_size // 2 if one_row else 2
    trainer = type(trainer)(trainer.config)
    route = trainer._engine.program.training_route(trainer._engine.example())
    assert (route.is_mapped, route.note) == (True, "")


def test_the_mixture_of_experts_learns_under_all_three_widths():
    widths = {"sequence": 2, "experts": 2, "stages": 2}
    changes = {"steps": 40, "log_every": 10, "eval_every": 0, "optimizer": {"warmup_steps": 5}}
    trainer = example("mixture_of_experts", None, strategy=widths, batch_size=16, **changes)
    trainer.fit()
    # Below what the bytes' frequencies alone would give.
    shares = np.unique(trainer.data["train"], return_counts=True)[1] / trainer.data["train"].size
    assert trainer.history[-1]["perplexity"] < np.exp(-(shares * np.log(shares)).sum())
    assert 1 <= trainer.history[-1]["expert_imbalance"] < 2


@pytest.mark.parametrize("name", ["digits", "language_model", "resnet", "diffusion", "unet"])
def test_it_verifies(name):
    result = meshfit.verify(example(name, None))
    assert result.ok, result


def test_the_language_model_compiles_under_fsdp_with_no_resharding(tmp_path):
    words = command("train", "--config", ROOT / "examples/language_model.py", "--config.steps=1")
    env = {
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=.*train_step.*",
    }
    assert run([*words, "--config.workdir=None", "--config.eval_every=0"], env=env).stderr == ""
    (program,) = tmp_path.glob("*train_step*after_optimizations.txt")
    assert "all-gather" in program.read_text()


def test_fashion_mnist_trains_through_tfds(tmp_path, small_fashion):
    data = {"idx_dir": small_fashion, "dir": tmp_path / "tfds"}
    example("fashion_mnist", tmp_path / "run", data=data).fit()
    assert logged(tmp_path / "run", "test")[-1]["accuracy"] > 0.7


def test_llama_plans_at_full_size_and_trains_when_small(tmp_path):
    words = command("plan", "--config", ROOT / "examples/llama.py", "--memory=4GiB", "--json")
    rows = json.loads(run(words).stdout)
    parameters = 32 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 2 * 32000 * 4096 + 4096
    assert {row["parameter_bytes"] for row in rows if row["strategy"] == "jit"} == {4 * parameters}
    assert not any(row["fits"] for row in rows)

    (np.arange(5000) % 7).astype("uint16").tofile(tmp_path / "tokens")
    small = {"model": {"vocabulary": 8, "width": 16, "hidden": 32, "heads": 2, "layers": 2}}
    small |= {
        "data": {"tokens": tmp_path / "tokens", "length": 8},
        "optimizer": {"learning_rate": 0.02},
    }
    example(
        "llama",
        tmp_path / "run",
        steps=60,
        log_every=30,
        strategy={"devices": range(4), "tensor": 2},
        **small,
    ).fit()
    assert logged(tmp_path / "run")[-1]["loss"] < 0.2


def test_gpt2_matches_transformers_and_fine_tunes(distilgpt2):
    """The fixture's logits are from `transformers`; see tests/fixtures/README.md."""
    expected = np.load(ROOT / "tests/fixtures/distilgpt2_logits.npz")
    trainer = example(
        "finetune_gpt2:lora", None, steps=6, batch_size=4, data={"length": 32}, eval_every=0
    )
    logits = np.asarray(trainer.model(expected["tokens"]))
    np.testing.assert_allclose(logits[..., ::97], expected["logits"], 0, 1e-3)
    before = trainer.evaluate("test")["loss"]
    trainer.fit()
    assert trainer.evaluate("test")["loss"] < before


def test_a_short_soak(quick_code):
    words = [sys.executable, ROOT / "benchmarks/soak.py", "--kills=2", "--stores=disk"]
    assert "bitwise equal" in run(words, timeout=400).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_beside_the_users_own_modules(source, tmp_path):
    clone, site, project = tmp_path / "clone", tmp_path / "site", tmp_path / "project"
    clone.mkdir()
    subprocess.run(
        [
            "cp",
            "-r",
            *(
                ROOT / n
                for n in ("pyproject.toml", "README.md", "trainer", "configs", "strategies")
            ),
            clone,
        ],
        check=True,
    )
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        run([*pip, "wheel", "--no-deps", "-w", tmp_path, clone])
        (wanted,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run([*git, *words])
        wanted = f"git+{clone.as_uri()}"
    run([*pip, "install", "--no-deps", "--target", site, wanted])
    assert {p.name.partition("-")[0] for p in site.iterdir()} == {"meshfit", "bin"}
    shipped = {str(p.relative_to(site / "meshfit")) for p in site.glob("meshfit/**/*.py")}
    assert {str(p.relative_to(ROOT / "trainer")) for p in ROOT.glob("trainer/**/*.py")} <= shipped
    assert (site / "meshfit/py.typed").exists()

    (project / "configs").mkdir(parents=True)
    (project / "trainer.py").write_bytes((ROOT / "examples/digits.py").read_bytes())
    (project / "configs/mine.py").write_text(
        "import meshfit\nfrom trainer import get_config\nprint(meshfit.__file__)\n"
    )
    words = [site / "bin/meshfit", "train", "--config", "configs/mine.py", "--config.steps=5"]
    result = run(words, cwd=project, env={"PYTHONPATH": os.fspath(site)})
    assert result.stdout.startswith(str(site)) and (project / "runs/digits/checkpoints/5").exists()


def test_a_failing_part_of_the_accelerator_checks_loses_no_other(tmp_path, quick_code):
    out, parts = tmp_path / "out.json", ["kernels", "gpt2/torch.compile", "packed/meshfit"]
    words = [sys.executable, ROOT / "benchmarks/accelerator.py", "--out", out, "--parts", *parts]
    run(
        [*words, "--torch-python", "false"], status=1, timeout=300, env={"JAX_NUM_CPU_DEVICES": "2"}
    )
    results = json.loads(out.read_text())
    assert [results[name]["ok"] for name in parts] == [True, False, True]
    assert results["packed/meshfit"]["planned_peak"] > 0
    assert results["packed/meshfit"]["attention"].startswith("blockwise")


@pytest.mark.skipif("not config.getoption('every_arrangement')", reason="takes minutes")
def test_the_accelerator_checks_run_on_a_cpu(tmp_path, quick_code):
    words = [sys.executable, ROOT / "benchmarks/accelerator.py", "--out", tmp_path / "out.json"]
    run(words, timeout=900, env={"JAX_NUM_CPU_DEVICES": "2"})
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["resume"]["bitwise"] and results["gpt2/meshfit"]["planned_peak"] > 0
    assert all(result["flops"] > 0 for name, result in results.items() if "/" in name)


@pytest.mark.parametrize(
    "name", ["digits", "language_model", "resnet", "diffusion", "llama", "mixture_of_experts"]
)
def test_no_example_draws_a_warning_where_the_layout_could_matter(name):
    trainer = example(name, None, microbatches=2, precision="bfloat16")
    assert hazards(trainer) == []


@pytest.mark.parametrize("name", ["gan", "contrastive", "ppo"])
def test_no_example_that_other_tests_run_in_a_process_draws_a_warning(name):
    trainer = example(name, None)
    engine = trainer._engine
    move = np.float32([0] * 4), np.int32(0), *np.float32([0] * 3)
    assert not list(engine.analysis.survey(move if name == "ppo" else engine.example()).hazards())
