PYTHON ?= python3
VENV ?= .venv
# Comma-separated extras to install beside the test tools, such as EXTRAS=box2d,mujoco
EXTRAS ?=
PIP_FLAGS ?=
BIN := $(VENV)/bin
comma := ,
INSTALLED := $(VENV)/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: demo test quick lint install

demo: $(INSTALLED)
	$(BIN)/python run_lab.py demo train

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

quick: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else "Python 3.11 to 3.14 is needed: make PYTHON=python3.11")'
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	@echo "Installing. On Linux, torch comes with several GB of CUDA libraries, unless $(VENV) already has its CPU build."
	$(BIN)/python -m pip install $(PIP_FLAGS) --no-compile -c constraints.txt -e ".[test,lint$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	touch $@
