PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
BIN := $(VENV)/bin
PACKAGER := build/packager-$(notdir $(PYTHON))

comma := ,
GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),$(comma)cuda)
NATIVE := $(wildcard src/fusile/_native/*.[ch] src/fusile/_native/*/*.[ch]) setup.py pyproject.toml

.PHONY: demo test check-gpu bench lint docs wheel clean

demo: $(VENV)/with-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/with-test
	$(BIN)/python -m pytest -n auto --maxprocesses 12 -m "not pretrained" $(TESTS)

# It installs nothing, so that it can run where there is no network. It says what is missing.
check-gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) tools/check_gpu.py

# The peers must be installed by hand.
bench:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/everything.py

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	$(BIN)/python tools/reference.py build/docs

# The wheel is built from the source distribution, for $(PYTHON). Its tag names the oldest glibc that it runs on.
wheel: $(PACKAGER)/bin/auditwheel
	rm -rf build/unrepaired
	$(PACKAGER)/bin/python -m build --quiet --outdir build/unrepaired
	PATH="$(PACKAGER)/bin:$$PATH" auditwheel repair --strip --wheel-dir $(DIST) build/unrepaired/*.whl

clean:
	rm -rf $(VENV) build dist .kernel-cache

$(PACKAGER)/bin/auditwheel:
	$(PYTHON) -m venv $(PACKAGER)
	$(PACKAGER)/bin/python -m pip install --quiet auditwheel build patchelf

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# `make .venv/with-NAME` installs the package, editable, with the extra NAME.
$(VENV)/with-%: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*$(GPU)]"
	touch $@
