PYTHON ?= python3
BIN := .venv/bin
H100 := .venv-h100
# pyenv's shim needs to be told that any 3.12 will do.
PYTHON_3_12 ?= PYENV_VERSION=3.12 python3.12
ADAPTER_TESTS := tests/adapters/test_gym.py tests/adapters/test_openenv.py tests/serving/test_peers.py
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda12)

.PHONY: quickstart test-quick test test-long test-parity test-adapters test-gpu h100 lint docs

quickstart: .venv/has-jaxrl
	$(BIN)/python -m jaxrl.train --config configs/quickstart.yaml $(ARGS)

# Tiny models spend their time in the compiler, so its machine-code optimiser is turned off.
test-quick: .venv/has-dev
	JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not long" @tests/quick.txt $(ARGS)

test: .venv/has-dev
	JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not parity and not gpu and not long" $(ARGS)

# Twenty kills, 2,000 steps, every mode on two hosts, every family in a whole run, and the slower runs that have to learn something.
test-long: .venv/has-dev .venv/has-parity
	JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(BIN)/pytest -n 2 --dist worksteal -rP -m long $(ARGS)

test-parity: .venv/has-dev .venv/has-parity
	JAX_PLATFORMS=cpu $(BIN)/pytest -n 2 -m "parity and not long" $(addprefix --ignore=,$(ADAPTER_TESTS)) $(ARGS)

# OpenEnv needs another mcp than verifiers does, so each of these two targets installs its own. GEM pins an older
# reasoning-gym, which its games do not use.
test-adapters: .venv/has-dev .venv/has-parity
	@rm .venv/has-parity
	$(BIN)/pip install --quiet --no-warn-conflicts --editable ".[openenv]" "mcp<2" msgspec nltk
	$(BIN)/pip install --quiet --no-deps "gem-llm~=0.1.0"
	$(BIN)/python -c "import gem, openenv.core"
	JAX_PLATFORMS=cpu $(BIN)/pytest -n 2 --dist loadfile -m parity $(ADAPTER_TESTS) $(ARGS)

test-gpu: .venv/has-dev
	PYTHON=$(BIN)/python benchmarks/gpu.sh

# Needs x86-64 Linux and Python 3.12, but no GPU. Only the results go to stdout.
h100: $(H100)/has-jaxrl
	@JAX_PLATFORMS=cpu $(H100)/bin/pytest -q -m h100 tests/benchmarks >&2
	@JAX_PLATFORMS=cpu $(H100)/bin/python -m benchmarks.h100 $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After a change to a config key, its docstring, a flag or a public name.
docs: .venv/has-jaxrl
	$(BIN)/python -m tests.manual.reference
	$(BIN)/python -m tests.manual.interface

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-jaxrl: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(CUDA),[$(CUDA)])"
	@touch $@

$(H100)/has-jaxrl: pyproject.toml
	@$(PYTHON_3_12) -m venv $(H100)
	@$(H100)/bin/pip install --quiet --editable ".[cuda13]" "jax==0.11.2" "tokamax==0.0.17" hypothesis pytest >&2
	@touch $@

.venv/has-%: .venv/has-jaxrl
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
