# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
SHELL := bash

.PHONY: demo test lint bench matrix

# pip 24.1 and later refuse the omegaconf that fairseq needs.
$(VENV)/ready: setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q 'pip<24.1' wheel
	$(VENV)/bin/pip install -q torch==2.13.0
	$(VENV)/bin/pip install -q -e '.[train,transformers,test]' ruff mypy types-tabulate types-tqdm
	touch $@

demo: $(VENV)/ready
	rm -rf scratch/demo
	source recipes/tiny.env && WORK=scratch/demo bash recipes/finetune.sh

test: $(VENV)/ready
	pytest -n 2 --dist worksteal

lint: $(VENV)/ready
	ruff check .
	ruff format --check .
	mypy

bench: $(VENV)/ready
	python -m benchmarks --folder scratch/bench $(ARGS)

matrix: $(VENV)/ready
	bash .ci/matrix
