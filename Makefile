PYTHON ?= python3
VENV ?= .venv
# Further pip requirements, such as jax==0.10.2.
PINS ?=
# Compiling is most of the tests' time, and this takes a third off.
TEST_FLAGS ?= --xla_backend_optimization_level=0
# Which tests to run, by their marks. Leave it empty for all.
MARKS ?= not slow
# Or by their files.
TESTS ?=

.PHONY: demo test lint recipes

demo: $(VENV)/installed
	$(VENV)/bin/python examples/private_images.py --plot demo.png

test: $(VENV)/installed
	XLA_FLAGS="$(strip $(XLA_FLAGS) $(TEST_FLAGS))" $(VENV)/bin/python -m pytest -n auto --maxprocesses 8 --dist loadfile -m "$(MARKS)" $(TESTS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# PyTorch and TensorFlow take gigabytes, and cannot always share a process.
recipes: $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --editable ".[torch]" keras-hub "keras<3.16"
	$(VENV)/bin/python -m pytest tests/test_docs.py -k PyTorch
	$(VENV)/bin/python -m pytest tests/test_docs.py -k KerasHub

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[test,lint]" $(PINS)
	touch $@
