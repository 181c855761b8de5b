# Each target installs what it needs into .venv.
PYTHON ?= python3
# The newest that Numba supports.
NEWEST_PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-arm test-arm-quick test-cuda test-install test-newest test-newest-torch test-rest bench lint types format

demo: $(VENV)/.demo
	$(BIN)/hotloop demo $(ARGS)

PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# A sample of each test's cases, without the slow tests. `test-rest` runs all that this leaves out.
test: $(VENV)/.test
	$(PYTEST) --part quick $(ARGS)

test-rest: $(VENV)/.test
	$(PYTEST) --part rest $(ARGS)

# The kernels on real Arm code, under qemu: on a Neoverse N1, and bfloat16's dot products on a V1. It needs Debian's apt.
ARM_PYTEST := HOTLOOP_HOST_PYTHON=$(BIN)/python tests/arm/python -m pytest -p host_compiler

test-arm: $(VENV)/.test
	$(ARM_PYTEST) tests/arm/test_sample.py $(ARGS)
	NUMBA_CPU_NAME=neoverse-v1 QEMU_CPU=max $(ARM_PYTEST) tests/kernels/test_narrow_matmul.py \
		tests/kernels/test_narrow_elementwise.py -k 'pairs or every_number' --most-cases=4 $(ARGS)

test-arm-quick: $(VENV)/.test
	$(ARM_PYTEST) tests/arm/test_sample.py -k 'graph or threads and float32 or subnormals'

# The CUDA kernels, emulated on the CPU and compiled for two GPUs. It needs a C compiler, and no GPU.
# As on a machine that is lent for its GPU, the environment has the dependencies but not hotloop.
test-cuda: $(VENV)/.test-cuda
	$(BIN)/python tests/helpers/borrowed_environment.py build/without-hotloop
	build/without-hotloop/bin/python tests/gpu/run.py --emulated

# A wheel with the oldest dependencies, a git URL, and the README's steps in a clone, each in a new environment.
test-install: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 tests/package/installs.py

# The next two make their environments anew in each run, to get the latest releases.
# This one tries what depends most on them: reading bytecode, CPython's objects, pickles, and JAX's handlers and rules.
# It has its own cache, so that this Python compiles the kernels.
NEWEST_JAX_TESTS := header or reaches_the_caller or from_within or leaks or exports or (huber and (vmap or forward_mode))
test-newest:
	$(NEWEST_PYTHON) -m venv --clear build/newest
	build/newest/bin/pip install --quiet --no-compile --editable '.[bfloat16,jax]' pytest
	HOTLOOP_CACHE_DIR=$(CURDIR)/build/newest/kernel-cache build/newest/bin/pytest \
		tests/runtime/test_custom_kernels.py tests/package/test_stored_files.py \
		tests/interop/test_jax.py tests/interop/test_jax_accelerate.py tests/interop/test_jax_handler.py \
		-k '(test_custom_kernels and not test_tensors) or pickle or $(NEWEST_JAX_TESTS)'

# The bridge and the back end use private parts of PyTorch, which any release may change.
test-newest-torch:
	$(PYTHON) -m venv --clear build/newest-torch
	build/newest-torch/bin/pip install --quiet --no-compile --editable '.[bfloat16,torch]' \
		expecttest keras pytest transformers
	OMP_WAIT_POLICY=passive build/newest-torch/bin/pytest tests/interop/test_torch_*.py --most-cases=2 $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/pytest bench $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# mypy cannot follow setup.cfg's package_dir, and would pass after checking one folder: give it the package's real shape.
types: $(VENV)/.lint
	rm -rf build/types
	mkdir -p build/types/hotloop
	cp -pR hotloop/* build/types/hotloop/
	cp -pR interop kernels layers optim training build/types/hotloop/
	$(BIN)/mypy build/types/hotloop

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.%
$(VENV)/.%: setup.cfg pyproject.toml | $(BIN)/pip
	PYTHONWARNINGS=ignore $(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
