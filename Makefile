PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# Importing ml_dtypes 0.7.0 takes most of a second, and the tests start hundreds of processes.
SLOW_TO_IMPORT := "ml_dtypes!=0.7.0"

.PHONY: run test lint

run: $(READY)
	$(BIN)/opcheck run $(ARGS)

test: $(READY)
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]" $(SLOW_TO_IMPORT)
	touch $@
