# Each target first installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Without bytecode, each of the many processes would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test test-slow test-gpu lint bench chaos screenshot notebooks

demo: $(VENV)/has-demo
	@$(BIN)/python -m tests.support.run_notebook notebooks/quickstart.ipynb

lab: $(VENV)/has-demo $(VENV)/has-lab
	$(BIN)/jupyter lab notebooks/quickstart.ipynb $(ARGS)

# More processes than a small machine has cores, as many tests only wait.
test: $(VENV)/has-test
	$(BIN)/pytest -n 3 -m "not slow and not gpu" $(ARGS)

test-slow: $(VENV)/has-test $(VENV)/has-browser $(VENV)/has-bench $(VENV)/has-libraries
	$(BIN)/pytest -n 4 -m slow $(ARGS)

# One test at a time, as each takes the whole card.
test-gpu: $(VENV)/has-test $(VENV)/has-models
	$(BIN)/nbcluster doctor --gpu
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/python -m benchmarks --parts gpu --device cuda

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench $(VENV)/has-test $(VENV)/has-models
	tests/bin/loopback-only $(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/has-test
	$(BIN)/python -m chaos $(ARGS)

screenshot: $(VENV)/has-test $(VENV)/has-browser
	$(BIN)/python -m tests.jupyter.panel.screenshot

notebooks: $(VENV)/has-demo $(VENV)/has-models
	$(BIN)/python -m tests.support.run_notebook --save $(or $(ARGS),notebooks/*.ipynb)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
