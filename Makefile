# Ray has no build for Python 3.15 yet, so `make install` takes the one that .python-version names.
PYTHON ?= python3
VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
# uv leaves sources uncompiled, and the tests start hundreds of processes that import them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install run test test-unit docs lint openapi proofs torch-versions gpu secrets

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || python$(VERSION) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@

run: $(INSTALLED)
	$(BIN)/kenian run examples/digits.json

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-unit: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not (server or slow or hub)'

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

openapi: $(INSTALLED)
	$(BIN)/python -m kenian_services.api.openapi > api_schemas/openapi.json

proofs:
	lean/check.sh

# The library's tests on the oldest torch declared and on the newest. Each environment takes 7 GB.
torch-versions:
	PYTHON=python$(VERSION) tests/torch_versions.sh

# Every GPU test and benchmark. It uses $(PYTHON) as it is, and needs nothing of the service there:
# only a CUDA build of torch, Triton, Numba, SciPy, pytest, pytorch-optimizer, schedulefree and nvcc.
gpu: export PYTHONPATH := $(CURDIR)/kernels:$(CURDIR)/library:$(CURDIR)/api_schemas:$(CURDIR)/workers
gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU")'
	$(PYTHON) -m pytest -m gpu tests/kernels tests/library tests/workloads/test_llama.py \
		tests/workers/test_executors.py tests/workers/test_gpu.py
	$(PYTHON) benchmarks/update.py --device cuda
	$(PYTHON) benchmarks/gpu_training.py
	$(PYTHON) benchmarks/slice.py --device cuda --sizes 2M

# Three random secrets for docker-compose.yml. An existing .env is kept.
secrets: .env

.env:
	umask 077 && $(PYTHON) -c 'import secrets, sys; [print(f"{name}={secrets.token_hex(32)}") for name in sys.argv[1:]]' \
		KENIAN_TOKEN RAY_AUTH_TOKEN POSTGRES_PASSWORD > $@
