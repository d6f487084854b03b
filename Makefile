PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: serve test lint test-models bench stress

serve: .venv/.service
	$(BIN)/opserve serve $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --quiet $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-models: .venv/.test .venv/.bench
	$(BIN)/python -m pytest -m models --quiet $(ARGS)

bench: .venv/.test .venv/.bench
	$(BIN)/python -m bench $(ARGS)

stress: .venv/.test .venv/.stress
	$(BIN)/python -m bench.stress $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.service: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.test .venv/.bench .venv/.stress: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
