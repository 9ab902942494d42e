# Every target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
RUN := $(BIN)/globalmode run -q

.PHONY: demo test lint fuzz bench gpu-check

demo: .venv/.examples
	$(RUN) -n 2 examples/demo.py

test: .venv/.dev
	$(BIN)/pytest -q

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

fuzz: .venv/.dev
	GLOBALMODE_PROGRAMS=200 $(BIN)/pytest -q tests/core/test_programs.py

bench: .venv/.dev
	$(RUN) -n 2 --device cpu -m benchmarks.speed --chart docs/speed.png
	$(RUN) -n 2 --device cpu -m benchmarks.steady
	for ranks in 2 4 8; do $(RUN) -n $$ranks --device cpu -m benchmarks.traffic || exit; done
	$(BIN)/python -m benchmarks.traffic
	$(RUN) -n 2 --device cpu benchmarks/boxing.py

gpu-check: .venv/.dev
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU. Without one, make test compiles and emulates the kernels.')"
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python benchmarks/kernels.py

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
