# Short for `python make.py TASK`, as in `make test EXTRAS=box2d,mujoco`.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test quick lint site install
demo test quick lint site install:
	$(PYTHON) make.py $@ --venv "$(VENV)" --extras "$(EXTRAS)"
