# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
OWN_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
SHELL := bash
# Only the modules that are used get compiled, when they are first imported.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(VENV)/bin/pip install -q --no-compile

.PHONY: demo test test-quick test-published lint bench matrix deepspeed gpu-check gpu-wheels

# pip 24.1 and later refuse the omegaconf that fairseq needs. iopath changes fairseq's logging, so it stays apart.
$(VENV)/ready: setup.py fairseq_ckpt_upgrade/extras.py .ci/transformers4.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip<24.1' wheel
	$(INSTALL) torch==2.13.0
	CFLAGS=-g0 $(INSTALL) -e '.[train,transformers,test]' ruff mypy import-linter types-tabulate types-tqdm
	$(INSTALL) --no-deps --upgrade --target $(VENV)/apart iopath==0.1.10
	$(INSTALL) --no-deps --upgrade --target $(VENV)/transformers4 -r .ci/transformers4.txt
	touch $@

# In a folder of its own, which only the tests of cpu_adam put on the path.
DEEPSPEED_FOLDER ?= $(VENV)/deepspeed
export DEEPSPEED_FOLDER
deepspeed: $(DEEPSPEED_FOLDER)/ready
$(DEEPSPEED_FOLDER)/ready: .ci/deepspeed.txt $(VENV)/ready
	rm -rf $(@D)/compiled
	$(INSTALL) --no-deps --upgrade --target $(@D) -r $<
	$(VENV)/bin/python tests/support/deepspeed_op.py
	touch $@

demo: $(VENV)/ready
	@rm -rf scratch/demo
	@WORK=scratch/demo bash recipes/demo.sh

test: $(VENV)/ready deepspeed
	pytest -n 2 --dist worksteal

test-quick: $(VENV)/ready
	pytest -n 2 --dist worksteal -m 'not (network or slow)'

test-published: $(VENV)/ready
	pytest -m network

lint: $(VENV)/ready
	ruff check .
	ruff format --check .
	mypy
	lint-imports

bench: $(VENV)/ready
	python -m benchmarks --folder scratch/bench $(ARGS)

matrix:
	[ -x $(VENV)/uv/bin/uv ] || $(PYTHON) -m pip install -q --target $(VENV)/uv uv
	PATH="$(abspath $(VENV))/uv/bin:$(OWN_PATH)" bash .ci/matrix

# With gathered wheels it uses the machine's own Python and torch. REHEARSE=1 runs the same checks on CPUs.
WHEELS ?= .gpu-wheels
export WHEELS
gpu-check: $(if $(wildcard $(WHEELS)/*.whl),,$(VENV)/ready deepspeed)
	PATH="$(if $^,$(PATH),$(OWN_PATH))" bash .ci/gpu-check

gpu-wheels:
	bash .ci/gpu-wheels
