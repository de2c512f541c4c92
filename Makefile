# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-release test-libraries test-libraries-full test-compilers lint bench compiled accelerator soak

demo: $(VENV)/.has-examples
	rm -rf runs/demo
	$(BIN)/meshfit train --config examples/digits.py --cpu-devices 8 --config.workdir=runs/demo

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow and not compilers and not release and not libraries" $(ARGS)

# Several processes, signals, the examples, the docs' code and the built wheel.
test-slow: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 2 -m slow --optimise $(ARGS)

# The released docs and examples, from git, on today's code.
test-release: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 2 -m release $(ARGS)

# Every Flax layer and Optax optimizer against a plain loop: each in one arrangement, or in all.
test-libraries: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m libraries $(ARGS)

test-libraries-full: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m libraries --every-arrangement $(ARGS)

# The GPU compiler has an environment of its own, since JAX complains wherever it finds no GPU.
test-compilers: $(VENV)-compilers/.ready
	$(VENV)-compilers/bin/pytest -q -n auto --maxprocesses 2 --optimise tests/compilers $(ARGS)

compiled: $(VENV)-compilers/.ready
	$(VENV)-compilers/bin/python benchmarks/compiled.py $(ARGS)

# mypy needs the folders under the names that they are imported by.
lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -r trainer build/typed/meshfit && cp -r configs strategies build/typed/meshfit
	$(BIN)/mypy build/typed/meshfit

# On an accelerator: make bench EXTRA=cuda, or EXTRA=tpu. PyTorch is raced on the CPU either way.
EXTRA ?= examples
WITH_TORCH = CUDA_VISIBLE_DEVICES= JAX_NUM_CPU_DEVICES=1 $(VENV)-torch/bin/python
bench: $(VENV)/.has-$(EXTRA) $(VENV)-keras/.ready $(VENV)-kauldron/.ready $(VENV)-torch/.ready
	$(BIN)/python benchmarks/throughput.py
	$(VENV)-keras/bin/python benchmarks/throughput.py --peer keras
	$(VENV)-kauldron/bin/python benchmarks/throughput.py --peer kauldron
	$(WITH_TORCH) benchmarks/throughput.py --peer torch --strategies jit
	$(WITH_TORCH) benchmarks/lora.py
	$(WITH_TORCH) benchmarks/published.py
	$(WITH_TORCH) benchmarks/checkpoints.py
	$(WITH_TORCH) benchmarks/loader.py
	$(BIN)/python benchmarks/schemes.py
	$(BIN)/python benchmarks/overheads.py

# On a TPU: make accelerator ACCELERATOR=tpu. With neither: ACCELERATOR=examples.
ACCELERATOR ?= cuda
accelerator: $(VENV)-on-$(ACCELERATOR)/.ready $(VENV)-torch/.ready
	$(VENV)-on-$(ACCELERATOR)/bin/python benchmarks/accelerator.py --torch-python $(VENV)-torch/bin/python $(ARGS)

soak: $(VENV)/.has-test
	$(BIN)/python benchmarks/soak.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

$(VENV)-compilers/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[test-compilers]"
	touch $@

$(VENV)-on-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[$*]"
	touch $@

# PyTorch's CUDA libraries would overwrite JAX's, so the JAX beside it has none.
$(VENV)-torch/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q torch peft -e ".[examples]"
	touch $@

$(VENV)-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q $* -e ".[$(EXTRA)]"
	touch $@
