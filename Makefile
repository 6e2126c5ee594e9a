PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test benchmark-quality benchmark-speed

demo: .venv/.demo
	$(BIN)/python train.py

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist loadfile

benchmark-quality: .venv/.benchmarks
	$(BIN)/python -m benchmarks.quality $(ARGS)

benchmark-speed: .venv/.benchmarks
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) torch==2.13.0
	touch $@

.venv/.demo: pyproject.toml .venv/.torch
	$(INSTALL) torch==2.13.0 --editable '.[demo]'
	touch $@

.venv/.test: pyproject.toml .venv/.torch
	$(INSTALL) torch==2.13.0 --editable '.[demo,notebooks,onnx,optuna,triton]' --group test
	touch $@

.venv/.benchmarks: pyproject.toml .venv/.torch
	$(INSTALL) torch==2.13.0 --editable '.[demo,triton]' --group benchmarks
	touch $@
