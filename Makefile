# Every target sets up what it needs in .venv, at the versions in constraints.txt; but see gpu-check.
PYTHON ?= python3
BIN := .venv/bin
RUN := $(BIN)/globalmode run -q

.PHONY: demo test lint fuzz bench gpu-wheels gpu-check

demo: .venv/.examples
	$(RUN) -n 2 examples/demo.py

# The tests start many interpreters. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
test: .venv/.dev
	$(BIN)/python -m compileall -q globalmode kernels rewriter
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

fuzz: .venv/.dev
	GLOBALMODE_PROGRAMS=200 $(BIN)/pytest -q tests/core/test_random_ops.py tests/programs/test_random_modules.py \
	  tests/leader/test_values.py

bench: .venv/.dev
	$(RUN) -n 2 --device cpu -m benchmarks.speed --chart docs/speed.png
	$(RUN) -n 2 --device cpu -m benchmarks.steady
	for ranks in 2 4 8; do $(RUN) -n $$ranks --device cpu -m benchmarks.traffic || exit; done
	$(BIN)/python -m benchmarks.traffic
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.leader
	$(BIN)/python -m benchmarks.leader_steady
	$(BIN)/python -m benchmarks.sharding
	$(RUN) -n 2 --device cpu benchmarks/boxing.py
	$(BIN)/python -m benchmarks.fusion_host

# For a GPU machine with no package index: run this elsewhere, and copy the checkout with its WHEELS folder.
WHEELS ?= .wheels
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
WANTED := $(if $(ONLY),--no-deps $(ONLY),-r tests/gpu/requirements.txt)
gpu-wheels:
	$(PYTHON) -m pip download -q -d "$(WHEELS)" -c constraints.txt --only-binary=:all: --python-version $(GPU_PYTHON) \
	  $(foreach glibc,_2_28 _2_27 _2_17 2014,--platform manylinux$(glibc)_$(GPU_ARCH)) $(WANTED)

# With wheels, this uses the machine's own Python, torch and CuPy.
HAS_WHEELS := $(shell test -d "$(WHEELS)" && echo yes)
gpu-check: $(if $(HAS_WHEELS),,.venv/.dev)
	@$(if $(HAS_WHEELS),$(PYTHON),$(BIN)/python) -m tests.gpu.check \
	  $(if $(HAS_WHEELS),--wheels "$(WHEELS)") $(if $(DEVICE),--device $(DEVICE)) $(PARTS)

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
