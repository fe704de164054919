PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu

demo: $(VENV)/.installed
	$(BIN)/seqjax train demo --out runs/demo
	$(BIN)/seqjax plot runs/demo --out runs/demo/loss.png
	$(BIN)/seqjax generate runs/demo --prompt 'The "for" statement' --temperature 0.7

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: $(VENV)/.installed-dev $(VENV)/.installed-cuda
	PYTHON=$(BIN)/python bash benchmarks/gpu_check.sh

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "seqjax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.installed-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
