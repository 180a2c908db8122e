PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/gpu
DEMO ?= runs/demo
# Another environment, as in `make gpu BIN=/path/to/bin`, is used as it is.
INSTALLED := $(if $(filter .venv/bin,$(BIN)),.venv/installed)
RUNNABLE := $(INSTALLED:installed=runnable)

# Modules are compiled on first use. Compiling all that is installed would take minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test analyse pytest gpu install

demo: $(RUNNABLE)
	$(BIN)/python recipes/ndsdf.py draft.yaml run.dir="$(DEMO)"
	$(BIN)/python recipes/ndsdf.py export run.dir="$(DEMO)"

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 analyse pytest

analyse: $(INSTALLED)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

pytest: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

# The GPU tests and shortened benchmarks, on built-in data.
gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py "$(OUT)"

install: $(INSTALLED)

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Plainloop needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# What the demo needs. PyPI's PyTorch brings 5 GB of CUDA libraries, so without a GPU its CPU build is tried first.
.venv/runnable: setup.cfg pyproject.toml | .venv/pyvenv.cfg
	-command -v nvidia-smi || $(BIN)/python -m pip install --no-compile --retries 0 --index-url https://download.pytorch.org/whl/cpu torch torchvision
	$(BIN)/python -m pip install --no-compile --editable '.[export]'
	touch $@

.venv/installed: setup.cfg pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --no-compile --editable '.[test]'
	touch .venv/runnable $@
