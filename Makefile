PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install browser demo test test-oldest bench gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,dinov2,onnx,bench]'
	touch $@

demo: install
	$(BIN)/unite train const.yaml --out runs/demo-$$(date +%Y%m%d-%H%M%S)

# The report's test opens it in Chromium, and is skipped without one. Only root can install it.
browser:
	command -v chromium || [ "$$(id -u)" != 0 ] || ! command -v apt-get || \
		{ apt-get update -qq && apt-get install -y -qq chromium; }

test: install browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# For example: make bench BENCH='--nyud /path/to/nyuv2 --only loader'
bench: install
	$(BIN)/python -m benchmarks $(BENCH)

gpu-check: install
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU.")'
	UNITE_TEST_GPU=1 $(BIN)/pytest tests/gpu
	$(BIN)/python -m benchmarks --only limit step evaluation memory loader --rounds 10 $(BENCH)

# The versions in Determined's stock image.
OLDEST_PYTHON ?= python3.10
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install 'torch==2.3.*' 'torchvision==0.18.*' 'numpy==1.26.*' --editable '.[dev,dinov2]'
	.venv-oldest/bin/pytest --numprocesses 2 --dist worksteal
