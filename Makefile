PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint typecheck

$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

test: $(VENV)/.installed
	$(BIN)/pytest

lint: typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow setup.py's mapping, so it reads the folders linked as they install.
typecheck:
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && mkdir $$tree/contrafuse && \
	ln -s $(CURDIR)/engine/* $(CURDIR)/triton_kernels $(CURDIR)/bench $$tree/contrafuse && \
	cd $$tree && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache -p contrafuse
