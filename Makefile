PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

BENCH_VENV ?= .venv-bench
FRAMEWORKS_VENV ?= .venv-frameworks
MINDSPORE_VENV ?= .venv-mindspore
DOCS_VENV ?= .venv-docs

.PHONY: env demo test test-storage test-parallel test-commands test-cuda test-frameworks test-mindspore test-versions bench gpu-check gpu-counts docs lint format

env: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e ".[hf]"
	touch $@

# One for each GPU, or else two.
RANKS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)")

demo: env
	$(BIN)/python examples/demo_chat.py write build/demo
	$(BIN)/shardwise finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --lora --packing --nproc $(RANKS) \
		--data build/demo/train.jsonl --eval-data build/demo/held_out.jsonl \
		--batch-size 2 --max-steps 24 --lr 1e-3 --output build/demo/adapter --overwrite
	$(BIN)/python examples/demo_chat.py ask build/demo/adapter

# These have targets of their own, or `make test` would take more than ten minutes.
STORAGE_TESTS := tests/checkpoint tests/offload
COMMAND_TESTS := tests/cli tests/faults tests/finetune tests/integrations tests/launch
CORE_TESTS := -n 2 --dist worksteal $(addprefix --ignore=,$(COMMAND_TESTS) tests/parallel tests/cuda)

test test-storage test-parallel test-commands test-frameworks test-mindspore: export CUDA_VISIBLE_DEVICES =

test: env
	$(BIN)/python -m pytest $(CORE_TESTS) $(addprefix --ignore=,$(STORAGE_TESTS))

test-storage: env
	$(BIN)/python -m pytest -n 2 --dist worksteal $(STORAGE_TESTS)

test-parallel: env
	$(BIN)/python -m pytest -n 2 --dist worksteal tests/parallel

test-commands: env
	$(BIN)/python -m pytest -n 2 --dist worksteal $(COMMAND_TESTS)

# Triton lies apart, so that the other suites run without it. A CUDA build of torch brings its own.
$(VENV)/triton: requirements-cuda.txt | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ -r requirements-cuda.txt
	touch $@

SIMULATED := PYTHONPATH=$(abspath tests/helpers/simulated_cuda/startup):$(abspath tests/helpers):$(abspath $(VENV))/triton

test-cuda: $(VENV)/triton
	$(SIMULATED) $(BIN)/python -m pytest -n 2 --dist worksteal tests/cuda $(ARGS)

gpu-counts: $(VENV)/triton
	$(SIMULATED) $(BIN)/python benchmarks/gpu_counts.py

# It installs nothing: PYTHON must have a CUDA build of torch, Shardwise's dependencies, transformers and pytest.
gpu-check:
	PYTHONPATH="$(abspath src):$$PYTHONPATH" $(PYTHON) benchmarks/gpu_check.py $(ARGS)

# Any other pair, such as `make test-versions PYTHON=python3.10 TORCH=2.11.0`.
TORCH ?= 2.11.0
VERSIONS_VENV = .venv-$(notdir $(PYTHON))-torch$(TORCH)

test-versions:
	$(PYTHON) -m venv $(VERSIONS_VENV)
	$(VERSIONS_VENV)/bin/python -m pip install --quiet torch==$(TORCH) -e ".[hf,qlora,tensorboard,wandb]" \
		hypothesis jsonschema pytest pytest-timeout pytest-xdist
	CUDA_VISIBLE_DEVICES= $(VERSIONS_VENV)/bin/python -m pytest $(CORE_TESTS) $(ARGS)

# torch comes first, or pip may fetch another build for a framework. DeepSpeed is built against it.
$(FRAMEWORKS_VENV)/.installed: pyproject.toml requirements-dev.txt requirements-frameworks.txt
	$(PYTHON) -m venv $(FRAMEWORKS_VENV)
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet -c requirements-dev.txt torch ninja setuptools wheel
	$(FRAMEWORKS_VENV)/bin/python -m pip install --quiet -c requirements-dev.txt -e ".[hf]"
	DS_ACCELERATOR=cpu $(FRAMEWORKS_VENV)/bin/python -m pip install --quiet --no-build-isolation \
		-c requirements-dev.txt -r requirements-frameworks.txt
	touch $@

test-frameworks: $(FRAMEWORKS_VENV)/.installed
	$(FRAMEWORKS_VENV)/bin/python -m pytest tests/frameworks $(ARGS)

$(MINDSPORE_VENV)/.installed: pyproject.toml requirements-mindspore.txt
	$(PYTHON) -m venv $(MINDSPORE_VENV)
	$(MINDSPORE_VENV)/bin/python -m pip install --quiet -r requirements-mindspore.txt -e ".[mindspore]"
	touch $@

test-mindspore: $(MINDSPORE_VENV)/.installed
	$(MINDSPORE_VENV)/bin/python -m pytest tests/cells tests/platforms/test_platform_contract.py $(ARGS)

$(BENCH_VENV)/.installed: pyproject.toml requirements-dev.txt benchmarks/requirements.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet -c requirements-dev.txt -e ".[hf]" ninja setuptools wheel
	$(BENCH_VENV)/bin/python -m pip install --quiet --no-build-isolation -r benchmarks/requirements.txt
	touch $@

# DeepSpeed looks for ninja on PATH.
bench: $(BENCH_VENV)/.installed
	PATH="$(abspath $(BENCH_VENV))/bin:$$PATH" python benchmarks/training.py $(ARGS)
	$(if $(ARGS),,PATH="$(abspath $(BENCH_VENV))/bin:$$PATH" python benchmarks/parallel_axes.py)

$(DOCS_VENV)/.installed: requirements-docs.txt
	$(PYTHON) -m venv $(DOCS_VENV)
	$(DOCS_VENV)/bin/python -m pip install --quiet -r requirements-docs.txt
	touch $@

docs: $(DOCS_VENV)/.installed
	$(DOCS_VENV)/bin/mkdocs build

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: env
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
