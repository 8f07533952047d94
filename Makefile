# Each target sets up what it needs in .venv, and again only when the requirements change.
PYTHON ?= python3
BIN := .venv/bin
# On PyPI for Linux this version is the CUDA build. For the small one, point pip at PyTorch's CPU
# index: PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu make test
TORCH ?= torch==2.13.0
WORKERS ?= 2

# Compiling every module would be most of an install's time, and few are ever imported. Those few
# are compiled at first use, so Python must be allowed to keep their bytecode.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

# A file's tests stay on one worker, where they share its ranks and checkpoints.
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --dist loadfile

export OMP_NUM_THREADS ?= 1
export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: test test-slow test-all environments programs lint demo bench bench-all gpu-check torture fuzz

test: .venv/ready
	$(PYTEST) -m "not slow and not exhaustive" $(ARGS)

test-slow: environments programs
	$(BIN)/python scripts/fetch-hub-models.py
	$(PYTEST) -m "slow and not exhaustive" $(ARGS)

test-all: environments programs
	$(BIN)/python scripts/fetch-hub-models.py --all
	$(PYTEST) -m "" $(ARGS)

lint: .venv/slow
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

demo: .venv/ready
	$(BIN)/python examples/demo.py $(ARGS)

bench: .venv/bench .venv/slow
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-all: bench .venv-paddlenlp/ready
	for name in scale shared_reads offload compression convert average colossalai_speed; do $(BIN)/python benchmarks/$$name.py || exit; done
	.venv-paddlenlp/bin/python benchmarks/paddlenlp_speed.py
	for name in paddle_sharding paddle_speed; do .venv-paddle/bin/python benchmarks/$$name.py || exit; done

# This one installs nothing, since a machine with a GPU may have no network. $(PYTHON) needs torch
# and anyshard's dependencies.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

torture: .venv/ready
	$(BIN)/python tests/torture/run.py $(ARGS)

fuzz: .venv/ready
	$(BIN)/python tests/torture/fuzz.py $(ARGS)

STACKS := .venv-torchtitan/ready .venv-megatron/ready .venv-verl/ready
environments: .venv/slow .venv-paddle/ready .venv-paddlenlp/ready .venv-paddleformers/ready $(STACKS)

programs:
	scripts/install-storage.sh

# The imports compile the largest packages once, and not in several processes at the same time.
.venv/ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(INSTALL) "$(TORCH)" -r requirements/dev.txt -e .
	$(BIN)/python -c "import peft, torch._dynamo, torch.distributed.fsdp"
	touch $@

.venv/slow: .venv/ready requirements/slow.txt requirements/slow-no-deps.txt
	$(BIN)/pip $(INSTALL) setuptools wheel ninja
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip $(INSTALL) --no-build-isolation "$(TORCH)" -r requirements/slow.txt
	$(BIN)/pip $(INSTALL) --no-deps -r requirements/slow-no-deps.txt
	touch $@

# Here everything is compiled, so that no measurement includes compiling. Some packages ship files
# that do not compile.
.venv/bench: .venv/ready requirements/bench.txt
	$(BIN)/pip $(INSTALL) "$(TORCH)" -r requirements/bench.txt
	$(BIN)/python -m compileall -qq -j 0 .venv/lib src || true
	touch $@

# Paddle is tested without torch.
.venv-paddle/ready: pyproject.toml requirements/paddle.txt
	$(PYTHON) -m venv .venv-paddle
	.venv-paddle/bin/pip $(INSTALL) -r requirements/paddle.txt -e .
	touch $@

# PaddleNLP and PaddleFormers each need old versions of several packages, and not the same ones.
# They borrow the rest from .venv-paddle.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-paddlenlp/ready .venv-paddleformers/ready: .venv-%/ready: .venv-paddle/ready requirements/%.txt
	$(PYTHON) -m venv .venv-$*
	.venv-paddle/bin/python $(SITE) > "$$(.venv-$*/bin/python $(SITE))/borrowed.pth"
	echo "$(CURDIR)/src" > "$$(.venv-$*/bin/python $(SITE))/anyshard.pth"
	.venv-$*/bin/pip $(INSTALL) -r requirements/$*.txt
	touch $@

# Each stack borrows from .venv, and adds exactly what its file lists. Their own requirements would
# bring CUDA and other versions of torch, and other packages act differently once they are there.
$(STACKS): .venv-%/ready: .venv/slow requirements/%.txt
	$(PYTHON) -m venv --without-pip .venv-$*
	$(BIN)/python $(SITE) > "$$(.venv-$*/bin/python $(SITE))/borrowed.pth"
	echo "$(CURDIR)/src" > "$$(.venv-$*/bin/python $(SITE))/anyshard.pth"
	.venv-$*/bin/python -m pip $(INSTALL) --no-deps -r requirements/$*.txt
	touch $@
