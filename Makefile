PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install browser demo test mypy pytest test-all test-master test-oldest bench offline-bundle gpu-check

install: $(VENV)/.installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,all,bench]'
	touch $@

# The demo needs none of the optional packages, and none of those for development.
$(BIN)/unite: | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .

demo: | $(BIN)/unite
	$(BIN)/unite train const.yaml --out runs/demo $(if $(wildcard runs/demo),--resume)

# The pages' tests need Chromium and Firefox, and are skipped without. Only root can install them.
browser: $(if $(shell command -v npm),$(VENV)/web)
	{ command -v chromium && { command -v firefox || command -v firefox-esr; }; } || [ "$$(id -u)" != 0 ] || ! command -v apt-get || \
		{ apt-get update -qq && apt-get install -y -qq chromium firefox-esr; }

# Exported files are also tested in Chromium, if there is npm to fetch their runtime.
$(VENV)/web: | $(BIN)/pip
	mkdir -p $@.part && cd $@.part && tar xzf "$$(npm pack --silent onnxruntime-web@1.31.1)"
	mv $@.part $@

test: install browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 --keep-going mypy pytest

mypy: install
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$$PWD" "$$links/unite" && \
		MYPYPATH=$$links $(BIN)/mypy

pytest: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ALL)

# Also the tests that are marked slow.
test-all:
	$(MAKE) test ALL=--all

# Against a real master that you are logged in to. Its agents must have MOUNT at the same path.
test-master: install
	$(BIN)/pytest tests/cluster/test_any_master.py --all --master='$(MASTER)' --mount='$(MOUNT)'

# For example: make bench BENCH='--nyud /path/to/nyuv2 --only loader'
bench: install
	$(BIN)/python -m benchmarks $(BENCH)

# Wheels for machines and containers with no network. MORE adds packages, without their dependencies.
PYTHONS ?= 3.10 3.12
offline-bundle: | $(BIN)/pip
	$(BIN)/pip install --quiet packaging
	$(BIN)/python -m unite.utils.packages bundle offline-bundle --pythons $(PYTHONS) --more $(MORE)

# With a bundle it runs on PYTHON's own torch, and needs no network. CPU=1 rehearses it.
BUNDLED := $(wildcard offline-bundle/*.whl)
gpu-check: $(if $(BUNDLED),,install)
	$(if $(BUNDLED),$(PYTHON),$(BIN)/python) -m benchmarks.gpu_check \
		$(if $(CPU),--cpu) $(if $(PARTS),--parts $(PARTS)) $(BENCH)

# The stock image's Python and NumPy. Its torch lies between 2.2 and 2.3.
OLDEST_PYTHON ?= python3.10
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install 'torch==2.2.*' 'torchvision==0.17.*' 'numpy==1.26.*' --editable '.[dev,dinov2,exr,heic,video]'
	.venv-oldest/bin/pytest --numprocesses 2 --dist worksteal
