PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
RECIPE ?= wgan_gp
# What the `gpu` tests run on: any, simulated or real. tests/conftest.py explains them.
CUDA ?= any
# What test-torch puts in front of the pinned torch and torchao. By default the newest, as a user's pip picks.
TORCH ?= torch
OTHER := .venv/other-torch
CORE_TESTS ?= tests/guard tests/diagnosis tests/precision tests/ops tests/optim tests/ways_in tests/hosts/test_plain.py \
	tests/test_torch_private.py tests/test_missing_private_apis.py

# The tests start hundreds of processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# Two passes, because a device would become the default of the tests that are written for the CPU.
define test_with
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist loadfile -m "not gpu and $(1)"
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "gpu and $(1)" --cuda=$(CUDA) -rfEs
endef

.PHONY: run test test-all test-long test-oldest test-torch lint wheel-check benchmark gpu-prepare gpu

run: .venv/has-package
	$(BIN)/python -m safetrain +recipe=$(RECIPE)

test: .venv/has-test
	$(call test_with,not slow and not long)

test-all: .venv/has-test
	$(call test_with,not long)

test-long: .venv/has-test .venv/has-long
	$(BIN)/python -m pytest -m long

# The old packages are put in front of the pinned ones. Their pytest plugins are not those that are registered.
OLDEST_TESTS = CUDA_VISIBLE_DEVICES= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest

# That peft cannot be imported beside the pinned torchao, and that accelerate has no context parallelism.
test-oldest: .venv/has-test .venv/oldest/trainers .venv/oldest/trl
	PYTHONPATH=.venv/oldest/trainers $(OLDEST_TESTS) -m "not gpu and not slow" tests/hosts/huggingface tests/hosts/lightning \
		--ignore tests/hosts/huggingface/test_trl.py -k "not lora and not Context"
	PYTHONPATH=.venv/oldest/trl $(OLDEST_TESTS) -m "not gpu and not long" tests/hosts/huggingface/test_trl.py

.venv/oldest/%: .ci/oldest/%.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ --requirement $<

test-torch: .venv/has-test
	rm -rf $(OTHER)
	$(BIN)/python -m pip install --quiet --no-compile --target $(OTHER) $(TORCH)
	PYTHONPATH=$(CURDIR)/$(OTHER) CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -m "not gpu and not slow and not long" $(CORE_TESTS)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pytest -q tests/test_structure.py

wheel-check: .venv/has-test
	$(BIN)/python .ci/check_install.py

benchmark: .venv/has-benchmark
	$(BIN)/python -m benchmarks
	$(BIN)/python -m tests.simulated_cuda -m benchmarks faults

# For a GPU machine without a network: run this where there is one, and bring .gpu-wheels/ along.
gpu-prepare:
	$(PYTHON) .ci/gpu.py prepare

# Uses the Python that has your CUDA build of torch, and ends within ten minutes.
gpu:
	$(PYTHON) .ci/gpu.py run

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/has-%: .venv/has-package
	$(INSTALL) --editable ".[$*]"
	touch $@
