PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo lab test lint exported export

install: .venv/installed

# The last step compiles UMAP, which takes most of a minute, once.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -c "import numpy; from pleo_stage.core.projection import project; project(numpy.random.rand(50, 4), 'UMAP')"
	touch $@

demo: install
	$(BIN)/pleo-stage demo

lab: install
	$(BIN)/jupyter lab nbs/+start_here.ipynb

# One worker runs the demo and its tests, and the other runs the rest.
test: lint exported
	$(BIN)/nbdev_test
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 NUMBA_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy

# Export a copy of the notebooks, and compare it with the library.
exported: install
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R nbs pyproject.toml "$$copy" && mkdir "$$copy/pleo_stage" \
	&& cp pleo_stage/__init__.py "$$copy/pleo_stage" && (cd "$$copy" && nbdev-export) \
	&& diff -r -x __pycache__ "$$copy/pleo_stage" pleo_stage \
	|| { echo "pleo_stage/ differs from the notebooks. Run: make export"; exit 1; }

# nbdev rewrites pyproject.toml unchanged, which is no reason to install again.
export: install
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev-export
	@touch .venv/installed
