PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready$(shell $(PYTHON) bootstrap.py --suffix)

.PHONY: run test test-long test-all lint setup

run: $(READY)
	$(BIN)/opcheck run --allow-confirmed $(ARGS)

# As `opcheck run` sets for its workers: glibc keeps freed arrays, and no BLAS thread spins.
TUNING := MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TOP_PAD_=33554432 \
	MALLOC_TRIM_THRESHOLD_=268435456 OPENBLAS_NUM_THREADS=1

test: MARKERS := not long
test-long: MARKERS := long
test-all: MARKERS :=

# Under PYTHONDONTWRITEBYTECODE, each process would compile the package anew.
test test-long test-all: $(READY)
	$(BIN)/python -m compileall -q opcheck suites benchmarks tests/emulator
	$(TUNING) $(BIN)/pytest -n auto --dist worksteal -m "$(MARKERS)" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) bootstrap.py
