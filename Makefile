PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# EXTRAS=vllm, or a list with commas, adds the project's extras to an install.
EXTRAS ?=
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# The tested torch, unless one is there already or vLLM brings its own.
TORCH = $(if $(findstring vllm,$(EXTRAS))$(wildcard $(VENV)/lib/*/site-packages/torch),,$(shell sed -n 's/^torch>\(=[^,]*\).*/torch=\1/p' constraints.txt))
FORGE := contracts/tools/foundry forge
BENCHMARKS ?= toploc replay verification_cost engine streaming turns episode_verdicts training_step plan_memory plan_ranks load_problems shardcast_speed shardcast_relays updates worker_memory learning api scale real_size default_run

.PHONY: devnet install test lint test-solidity test-python test-slow test-gpu gpu-report test-vllm test-verifiers bench

# ARGS="--model tiny" passes flags on. With exec, make waits while Ctrl-C stops the network.
devnet: install
	@exec $(BIN)/prime-devnet up $(ARGS)

install: $(VENV)/.installed
	$(if $(EXTRAS),$(PIP) --editable ".[$(EXTRAS)]")

# The installs come first, and the three parts then run side by side.
test: $(VENV)/.dev-installed contracts/node_modules/.package-lock.json
	@$(MAKE) --no-print-directory --jobs 3 --output-sync=target lint test-solidity test-python

lint: $(VENV)/.dev-installed contracts/node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(FORGE) fmt --check

test-solidity: contracts/node_modules/.package-lock.json
	PRIME_ARTIFACTS=contracts/prime_contracts/artifacts $(FORGE) test
	contracts/tools/coverage

# One process more than there are cores, because tests spend a part of their time waiting.
test-python: $(VENV)/.dev-installed contracts/node_modules/.package-lock.json
	$(BIN)/pytest -ra --numprocesses $$(( $$(getconf _NPROCESSORS_ONLN) + 1 )) --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/.dev-installed contracts/node_modules/.package-lock.json
	$(BIN)/pytest -ra -m slow

test-gpu: $(VENV)/.dev-installed
	$(BIN)/pytest -ra tests/gpu

# It installs nothing, so it also runs on a machine with only PyTorch and transformers.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu/report $(ARGS)

test-vllm: install
	tests/vllm/run.sh

test-verifiers: $(VENV)/.dev-installed
	tests/bridge/run.sh

# One at a time, and all of them even if one misses its target.
bench: $(VENV)/.dev-installed
	@status=0; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python -m tests.bench.$$name || status=1; done; exit $$status

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "prime-swarm needs Python 3.11 or later. Name one with: make PYTHON=python3.12"; exit 1; }
	@printf '#include <gmp.h>\n#include <Python.h>\n' | \
		$(CC) $(CPPFLAGS) $(CFLAGS) -I"$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')" -E - >/dev/null 2>&1 || { \
		echo "libp2p compiles an extension, which needs a C compiler and the headers of GMP and Python. Install them:"; \
		echo "  Debian, Ubuntu: sudo apt-get install gcc libgmp-dev python3-dev python3-venv"; \
		echo "  Fedora:         sudo dnf install gcc gmp-devel python3-devel"; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .$(if $(EXTRAS),"[$(EXTRAS)]") $(TORCH)
	@$(BIN)/python -m compileall -q */prime_*  # an editable install leaves this to each start, which may not write
	@touch $@

$(VENV)/.dev-installed: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	@touch $@

contracts/node_modules/.package-lock.json: contracts/package-lock.json
	@command -v npm >/dev/null || { echo "The Solidity tests need Node.js 20 or later, with npm."; exit 1; }
	npm ci --prefix contracts --no-audit --no-fund
