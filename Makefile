ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
# The newest that the tests have run on. macOS 13 has none after 2.11.
TORCH := 'torch>=2.11,<=2.13.0'
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
QUICK := core/test_hierarchy core/test_loss core/test_decoder data/test_corpus data/test_splits \
	training/test_plan encoders/test_new_encoder
# Only the modules that get imported are compiled, which pays only if their bytecode is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs lint pictures test test-quick test-gpu benchmark-large benchmark-office benchmark-quality benchmark-speed

demo: .venv/.demo
	$(BIN)/python train.py

# The manual, as build/site/index.html. A broken link is an error.
docs: .venv/.test
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md docs notebooks build/pages
	$(BIN)/mkdocs build

pictures: .venv/.benchmarks
	$(BIN)/python -m benchmarks.quality.pictures $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -n 2
	$(BIN)/lint-imports

test: lint docs
	$(BIN)/pytest -q -n 2 --dist worksteal

# The mathematics, the reading of rows, and whole runs on features and on texts.
test-quick: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/pytest -q hierloss $(QUICK:%=tests/%.py)

# READY=python uses an environment that is already set up, in place of .venv.
test-gpu: RUN = $(or $(READY),$(BIN)/python)
test-gpu: $(if $(READY),,.venv/.test)
	@$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("there is no CUDA device")'
	$(RUN) -m pytest -q -m cuda tests/devices tests/core/fused tests/metrics
	$(RUN) -m benchmarks.speed --device cuda --sections plain fused run --rounds 3 $(ARGS)

benchmark-large: .venv/.benchmarks
	$(BIN)/python -m benchmarks.large $(ARGS)

benchmark-office: .venv/.benchmarks
	$(BIN)/python -m benchmarks.office $(ARGS)

benchmark-quality: .venv/.benchmarks
	$(BIN)/python -m benchmarks.quality $(ARGS)

benchmark-speed: .venv/.benchmarks
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("hierloss needs Python 3.11 or later, and $(PYTHON) is %d.%d; name another, as in: make demo PYTHON=python3.12" % sys.version_info[:2])'
	$(PYTHON) -m venv .venv
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) $(TORCH)
	touch $@

.venv/.demo: pyproject.toml .venv/.torch
	$(INSTALL) $(TORCH) --editable '.[demo]'
	touch $@

.venv/.test: pyproject.toml .venv/.torch
	$(INSTALL) $(TORCH) --editable '.[demo,onnx,optuna,serve,triton]' --group test
	touch $@

.venv/.benchmarks: pyproject.toml .venv/.torch
	$(INSTALL) $(TORCH) --editable '.[demo,onnx,serve,triton]' --group benchmarks --group text-rivals
	touch $@
