PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Modules are compiled on first use. Compiling all that is installed would take minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test gpu install

demo: $(INSTALLED)
	$(BIN)/accelerate launch --config_file accelerate_config.yaml recipes/ndsdf.py

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

# The GPU tests and shortened benchmarks, on built-in data.
gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch finds no CUDA device")'
	$(BIN)/pytest -m gpu --numprocesses 4; tests=$$?; \
	$(BIN)/python benchmarks/overhead.py --rounds 5 --long 0 && \
	$(BIN)/python benchmarks/speed.py runs/speed/$$(date +%Y%m%d-%H%M%S) --paper-minutes 0.5 \
		--settings steps=2000 mesh.resolution=192 preview_downscale=4 && exit $$tests

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Plainloop needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --editable '.[test]'
	touch $@
