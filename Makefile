# Every target sets up what it needs in .venv, and again only when the requirements change.
PYTHON ?= python3
BIN := .venv/bin
# On PyPI for Linux this version is the CUDA build. For the small one, point pip at PyTorch's CPU
# index: PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu make test
TORCH ?= torch==2.13.0

export OMP_NUM_THREADS ?= 1
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: test test-slow lint demo bench bench-all torture fuzz

test: .venv/ready
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not exhaustive" $(ARGS)

test-slow: .venv/engines .venv-paddle/ready .venv-paddlenlp/ready
	$(BIN)/pytest -q -m "slow and not exhaustive" $(ARGS)

lint: .venv/engines
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/ready
	$(BIN)/python examples/demo.py $(ARGS)

bench: .venv/bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-all: bench .venv-paddle/ready
	for name in scale shared_reads offload compression convert; do $(BIN)/python benchmarks/$$name.py || exit; done
	.venv-paddle/bin/python benchmarks/paddle_speed.py

torture: .venv/ready
	$(BIN)/python tests/torture/run.py $(ARGS)

fuzz: .venv/ready
	$(BIN)/python tests/torture/fuzz.py $(ARGS)

.venv/ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	$(BIN)/pip install -q "$(TORCH)" -r requirements/dev.txt -e .
	touch $@

.venv/engines: .venv/ready requirements/slow.txt
	$(BIN)/pip install -q setuptools wheel ninja
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install -q --no-build-isolation "$(TORCH)" -r requirements/slow.txt
	touch $@

.venv/bench: .venv/ready requirements/bench.txt
	$(BIN)/pip install -q "$(TORCH)" -r requirements/bench.txt
	touch $@

# Paddle is tested without torch, and PaddleNLP needs old versions of several packages.
.venv-paddle/ready: pyproject.toml requirements/paddle.txt
	$(PYTHON) -m venv .venv-paddle
	.venv-paddle/bin/pip install -q -r requirements/paddle.txt -e .
	touch $@

.venv-paddlenlp/ready: requirements/paddlenlp.txt
	$(PYTHON) -m venv .venv-paddlenlp
	.venv-paddlenlp/bin/pip install -q -r requirements/paddlenlp.txt
	touch $@
