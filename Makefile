PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
BIN := .venv/bin
OLDEST := .venv-oldest/bin
HUB := .venv-hub/bin
PYTEST := -m pytest -q -n 2 --dist worksteal
CORE_TESTS := tests/layers tests/models tests/noise tests/export/test_reusable.py \
	tests/robustness/test_certificates.py tests/regression/test_estimator.py tests/test_keras_internals.py \
	tests/test_stored_models.py
STORED_TESTS := $(wildcard tests/test_stored_*.py) \
	tests/export/test_reusable.py::test_stored_files_still_open_and_predict
BENCHMARKS ?= steps time_to_accuracy parity draws shared_passes serving robustness regression comparisons views

.PHONY: demo test test-slow test-oldest test-hub lint docs bench

demo: .venv/.base
	TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python examples/compare_digits.py

test: .venv/.dev
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(BIN)/python $(PYTEST) --dist load -m slow

test-oldest: .venv-oldest/.tools
	$(OLDEST)/python $(PYTEST) -m "oldest or not slow" $(CORE_TESTS)

# The only tier that needs a network. KerasHub holds Keras back, so stored files are read here too.
test-hub: .venv-hub/.tools
	$(HUB)/python $(PYTEST) --forbid-skips tests/hub $(STORED_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/python docs/build_reference.py

# KCM_CIFAR names a CIFAR-10 .npz, and KCM_UCI, KCM_TABLES and KCM_CAMVID folders of data; see docs/results.md.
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

.venv-hub/.tools: pyproject.toml
	$(PYTHON) -m venv .venv-hub
	$(HUB)/pip install -q -e ".[hub,onnx]" ai-edge-litert hypothesis pandas pytest pytest-xdist
	touch $@

# A plain install beside the oldest versions must run, and replace none of them.
.venv-oldest/.tools: pyproject.toml .ci/oldest.txt
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	$(OLDEST)/pip install -q -r .ci/oldest.txt
	$(OLDEST)/pip install -q -e .
	$(OLDEST)/pip install -q --no-index --no-deps -r .ci/oldest.txt
	$(OLDEST)/keras-kcm train --data moons --epochs 1 --out .venv-oldest/run
	$(OLDEST)/pip install -q -c .ci/oldest.txt hypothesis keras-hub pandas pytest pytest-xdist
	touch $@
