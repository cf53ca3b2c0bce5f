PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS ?= steps parity draws serving robustness regression

.PHONY: demo test lint docs bench

demo: .venv/.base
	$(BIN)/keras-kcm compare --data digits --epochs 6 --out runs/demo

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/python docs/build_reference.py

# KCM_CIFAR names a CIFAR-10 .npz and KCM_UCI a folder of UCI sets; see docs/results.md.
bench: .venv/.bench
	for name in $(BENCHMARKS); do $(BIN)/python -m tests.benchmarks.$$name || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
