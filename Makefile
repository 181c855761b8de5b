# Each target installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-arm test-arm-quick test-cuda test-install bench lint types format

demo: $(VENV)/.demo
	$(BIN)/hotloop demo $(ARGS)

test: $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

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

# A wheel with the oldest dependencies, the newest JAX, a git URL, and the README's steps in a clone, each in a new environment.
test-install: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 tests/package/installs.py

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
