PYTHON ?= python3
PORT ?= 8000
BIN = .venv/bin
PYTEST = $(BIN)/pytest -q -n 4 --dist worksteal
FETCH_EVENT_SOURCE = 2.0.1

.PHONY: install install-js run demo test test-all lint eval soak load bench installs client container

install: .venv/has-analysis .venv/has-test

install-js: .venv/js/has-$(FETCH_EVENT_SOURCE)

run: .venv/has-analysis
	$(BIN)/analyst-stream --port $(PORT)

demo: .venv/has-analysis
	$(BIN)/python -m tests.demo --port $(PORT)

test: install
	$(PYTEST) -m "not extended"

test-all: install
	$(PYTEST)

lint: .venv/has-lint .venv/has-analysis
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

eval: install
	@$(BIN)/python -m tests.tools.evaluate $(ARGS)

soak: install
	$(BIN)/python -m tests.tools.soak $(ARGS)

load: install .venv/has-load
	$(BIN)/python -m tests.tools.load $(ARGS)

bench: install
	$(BIN)/python -m tests.tools.bench $(ARGS)

installs: install
	$(BIN)/python -m tests.tools.installs

client: .venv/has-test .venv/has-client
	$(BIN)/python -m tests.tools.generated_client

container:
	tests/tools/container.sh

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 15) else "Python 3.11 to 3.14 is needed: make PYTHON=python3.13")'
	$(PYTHON) -m venv .venv

# The library that one of the docs' recipes is for.
.venv/js/has-$(FETCH_EVENT_SOURCE): | $(BIN)/python
	npm install --prefix .venv/js --no-save --no-package-lock --ignore-scripts --no-audit --no-fund \
	  @microsoft/fetch-event-source@$(FETCH_EVENT_SOURCE)
	@touch $@

# Each target installs only the extras that it needs.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$*]'
	@touch $@
