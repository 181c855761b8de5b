# Each target installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-arm test-cuda test-install bench lint types format

demo: $(VENV)/.demo
	$(BIN)/hotloop demo $(ARGS)

test: $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# The 16-bit conversions and bfloat16's dot products on real Arm code, under qemu. It needs Debian or one of its kin.
test-arm:
	NUMBA_CPU_NAME=neoverse-v1 tests/arm/python -m pytest tests/arm tests/kernels/test_narrow_matmul.py \
		tests/kernels/test_narrow_elementwise.py -k 'bfdot or pairs or every_number' $(ARGS)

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
