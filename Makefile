# PYTHON=/path/to/python overrides the search of scripts/find-python.sh.
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := $(BIN)/python experiments/benchmarks

.DEFAULT_GOAL := $(VENV)/.installed
.PHONY: demo test lint test-integration test-processes test-slow test-cluster test-wheel gpu benchmark FORCE

# The recipe always runs, but changes the file only when it creates or replaces the environment.
$(VENV)/pyvenv.cfg: FORCE
	@scripts/ensure-venv.sh $(VENV)

# Pinned torch comes first, so that nothing else pulls in another build.
$(VENV)/.installed: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[$*]'
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python -m archlab.study study=quickstart out=runs/quickstart

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-integration: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m 'integration and not slow'

test-processes: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m processes

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow

test-cluster: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m cluster tests/cluster

test-wheel:
	scripts/test-wheel.sh 3.15

benchmark: $(VENV)/.installed-peers $(VENV)/.installed-deploy
	$(BENCH)/training.py A B C
	$(BENCH)/shares.py
	$(BENCH)/memory.py
	$(BENCH)/startup.py
	$(BENCH)/quality.py time
	$(BIN)/python -m archlab.train -m arch=enc-dec,decoder-only,prefix data=multi30k size=small \
	  batch.examples=128 tokenizer.vocab_size=8000 trainer.max_steps=300 out=runs/benchmark
	$(BENCH)/decoding.py runs/benchmark/* --methods int8 int4 onnx

gpu: $(VENV)/.installed-dev $(VENV)/.installed-peers
	PYTHON=$(BIN)/python bash experiments/benchmarks/gpu.sh $(PARTS)
