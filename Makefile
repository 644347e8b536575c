# Every target installs what it needs into VENV. To use your own build of torch, install it there first.
VENV ?= .venv
PYTHON ?= python3
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Packages are installed without bytecode, which is quicker, so Python must be free to cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

INSTALLED := $(VENV)/.semdec-installed
PIP := $(VENV)/bin/python -m pip install --quiet --no-compile
OLDEST_VENV := .venv-oldest
WHEEL_VENV := .venv-wheel
NEWEST_TORCH := 2.14.1
NEWEST_TORCHVISION := 0.29.1
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal
SEAWEEDFS := .venv-seaweedfs

.PHONY: install demo test test-quick test-slow test-compiler test-cluster test-gpu bench lint test-oldest test-wheel

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -c 'import torch' 2>/dev/null || $(PIP) -c constraints.txt torch
	grep -v '^torch==' constraints.txt > $(VENV)/constraints.txt
	$(PIP) -c $(VENV)/constraints.txt -e '.[test]'
	touch $@

demo: $(INSTALLED)
	$(VENV)/bin/python examples/word_problems.py write data/demo
	$(VENV)/bin/semdec-prep build data/demo/train.jsonl --val data/demo/val.jsonl --out data/demo/shards --overwrite \
		--encoder sentence-transformers/all-MiniLM-L6-v2 --max_target_tokens 64
	$(VENV)/bin/deepspeed --quiet --num_gpus 1 launch/train.py --deepspeed ds_configs/zero2.json \
		--config small --data data/demo/shards --out runs/demo-small --train.steps 200
	$(VENV)/bin/python examples/word_problems.py score data/demo runs/demo-small

test: $(INSTALLED)
	$(VENV)/bin/pytest $(PARALLEL)

# For everyday use: the models, and one rank's training against the oracle.
test-quick: $(INSTALLED)
	$(VENV)/bin/pytest tests/models tests/training/test_step.py -k 'not (compiled or bf16 or several_ranks)'

# The examples, the benchmarks, commands in a new interpreter, and the further cases of wide sweeps.
test-slow: $(INSTALLED)
	$(VENV)/bin/pytest $(PARALLEL) -m slow

test-compiler: $(INSTALLED)
	$(VENV)/bin/pytest -m compiler

# Needs root, micromamba, and the Debian packages that .ci/run installs.
test-cluster: $(INSTALLED) $(SEAWEEDFS)/bin/weed
	PATH="$$PATH:$(abspath $(SEAWEEDFS))/bin" $(VENV)/bin/pytest -m cluster

$(SEAWEEDFS)/bin/weed:
	micromamba create --quiet --yes --prefix $(abspath $(SEAWEEDFS)) --channel conda-forge seaweedfs

test-gpu: $(INSTALLED)
	$(VENV)/bin/pytest -m gpu

# For example: make bench ARGS="--size quick", or ARGS="preset loader".
bench: $(INSTALLED)
	$(VENV)/bin/python -m benchmarks $(ARGS)

lint: $(INSTALLED)
	$(PIP) -c $(VENV)/constraints.txt -e '.[lint]'
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The lowest versions that pyproject.toml allows. Run it when a bound changes: it downloads several GB.
test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet uv
	$(OLDEST_VENV)/bin/uv pip install --quiet --python $(OLDEST_VENV) --resolution lowest-direct -e '.[test]'
	$(OLDEST_VENV)/bin/pytest $(PARALLEL) -m 'not (cluster or compiler or gpu or installed)'

# The wheel, in an environment of its own. That has the torch that a plain install gives, which is a CUDA build of
# several GB, and transformers 4, which Semantic-Lite-2's code needs. It also has timm.
test-wheel:
	rm -rf build dist
	$(PYTHON) -m venv --clear $(WHEEL_VENV)
	$(WHEEL_VENV)/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(WHEEL_VENV)/bin/python -m pip install --quiet --no-compile torch==$(NEWEST_TORCH) torchvision==$(NEWEST_TORCHVISION) \
		"$$(ls dist/*.whl)[semantic-lite,test,timm]"
	$(WHEEL_VENV)/bin/pytest $(PARALLEL) -m 'not gpu' -k 'not (compiled or bf16_stays)' tests/test_installed.py \
		tests/saved/test_formats.py tests/inference/test_generate.py tests/inference/test_standalone.py \
		tests/inference/test_search.py tests/shards/test_shards.py \
		tests/training/test_step.py tests/models tests/frozen/test_encoder.py tests/frozen/test_sentences.py \
		tests/media/test_building.py tests/media/test_answers.py tests/media/test_whole_pictures.py
