DEVICE ?= cpu
PYTHON ?= python3

BIN := .venv/bin
CLI := $(BIN)/vllm-images
TARGETS := vllm-openai vllm-test vllm-dev
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps

# The user's values reach the commands through the environment, so a shell never parses them.
export DEVICE GPU MODEL RELEASE SOURCES
CHOICES = --device "$$DEVICE" $${RELEASE:+--release "$$RELEASE"}

.PHONY: help serve images test test-full test-gpu bench lint unit container-tests tiny-tests network-tests stand-in-tests host-tests arm-tests env host-locks snapshot

help: ## Show this list. Variables: DEVICE=cpu|cuda, MODEL, RELEASE, SOURCES=auto|upstream|pypi
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

serve: $(CLI) ## Build what is missing, and serve MODEL on 127.0.0.1:8000
	@exec $(CLI) serve $(CHOICES) $${MODEL:+"$$MODEL"}

images: $(CLI) ## Build vllm-openai, vllm-test and vllm-dev. With DEVICE=cuda, GPU=none saves the time of compiling for a GPU
	@$(CLI) build $(CHOICES) $(if $(filter cuda,$(DEVICE)),$${GPU:+--gpu "$$GPU"}) $(TARGETS:%=--target %)

test: lint unit container-tests ## Lint, types, unit tests, the three images and their container tests

test-full: lint unit ## Every test: both devices, the default CPU release, the second host, arm64 and the slow tests
	$(MAKE) network-tests
	$(MAKE) DEVICE=cpu container-tests $(CPU_SUITES:%=slow-%)
	$(MAKE) stand-in-tests
	$(MAKE) DEVICE=cuda container-tests $(CUDA_SUITES:%=slow-%)
	$(MAKE) host-tests SELECT=
	$(MAKE) arm-tests

test-gpu: $(CLI) ## Build the CUDA vllm-test image, and serve and test on this machine's GPU. Skipped without one
	@if ! nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then echo 'Skipped: this machine has no NVIDIA GPU.'; exit; fi; \
	if ! docker info >/dev/null 2>&1; then echo 'Skipped: no Docker engine answers.'; exit; fi; \
	$(CLI) build --device cuda $${RELEASE:+--release "$$RELEASE"} --target vllm-test --tag vllm-test:cuda && \
	docker run --rm --pull never --network none --shm-size 2g $(GPUS) --volume "$$PWD/tests/gpu:/gpu:ro" \
		--env PYTHONPATH=/opt/vllm-images vllm-test:cuda pytest -p no:cacheprovider -rsP /gpu
GPUS ?= --gpus all

bench: $(BIN)/pytest ## Measure our images beside a plain baseline. BENCH=--help lists the options
	PYTHONPATH=benchmarks:tests $(BIN)/python -m side_by_side $(BENCH)

lint: $(BIN)/pytest ## ruff, mypy, hadolint and shellcheck
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/hadolint docker/Dockerfile.*
	$(BIN)/shellcheck $(SHELL_SCRIPTS)
# Files with a shell's shebang, and *.sh files, which may be sourced and have none.
SHELL_SCRIPTS = $(shell find . \( -name .git -o -name .venv -o -name dist \) -prune -o -type f -exec \
	awk '/^.!.*[ \/](ba|da)?sh( |$$)/ || FILENAME ~ /\.sh$$/ { print FILENAME } { nextfile }' {} +)

unit: $(BIN)/pytest ## The tests that need no engine
	$(BIN)/pytest tests/unit --numprocesses auto --maxprocesses 4

# tests/docker/conftest.py says which tests each suite has.
CPU_SUITES := contents serving fast-start models builds shipping patches
CUDA_SUITES := contents serving patches gpu-code
slow-%: images $(BIN)/pytest ## Run one suite of slow tests. CONTRIBUTING.md lists them
	$(BIN)/pytest tests/docker --device "$$DEVICE" --suite $* --durations 10

SELECT := -m 'not slow'
container-tests: images $(BIN)/pytest ## Build TARGETS and test them
	$(BIN)/pytest tests/docker --device "$$DEVICE" --targets $(shell echo $(TARGETS) | tr ' ' ,) $(SELECT) --durations 10

tiny-tests: $(BIN)/pytest ## The container tests that need no full-size image. They build tiny locks through the real stages
	$(BIN)/pytest tests/docker --device "$$DEVICE" -m 'not full_size and not slow' --durations 10

network-tests: $(BIN)/pytest ## The tests that need PyPI, and no engine
	$(BIN)/pytest tests/network

host-tests: $(BIN)/pytest ## As root on Debian, test on a second host with a current Docker, Podman and an ordinary user
	$(BIN)/pytest tests/hosts $(SELECT) --durations 10

arm-tests: $(BIN)/pytest ## As root on Debian, build every target for arm64 under QEMU, from the tiny locks
	$(BIN)/pytest tests/arm --durations 10

# The default release needs triton-cpu, which is not on PyPI. These images hold a slow stand-in for it, and are for tests only.
STAND_IN := stand-in-triton
stand-in-tests: $(BIN)/pytest ## Test the default release's CPU images, built with a stand-in for triton-cpu
	rm -rf .venv/$(STAND_IN)
	PYTHONPATH=tests $(BIN)/python -m support.interpreted_triton .venv/$(STAND_IN)
	for target in $(TARGETS); do \
		$(CLI) build --sources pypi --wheelhouse .venv/$(STAND_IN) --target $$target --tag $$target:$(STAND_IN) || exit; done
	$(BIN)/pytest tests/docker --tag $(STAND_IN) --wheelhouse .venv/$(STAND_IN) -m full_size --durations 10

env: $(CLI) ## Shell lines that point docker at the engine in use: eval "$(make -s env)"
	@$(CLI) engine env

host-locks: $(CLI) ## Lock the Python packages of .venv again, after a change to pyproject.toml
	$(BIN)/uv pip compile $(LOCK) --group editable -o requirements/host/run.txt
	$(BIN)/uv pip compile $(LOCK) --group dev --constraint requirements/host/run.txt -o requirements/host/dev.txt
LOCK := pyproject.toml --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate

snapshot: $(BIN)/pytest ## At a release, save its interface, which the tests then keep from shrinking
	PYTHONPATH=tests $(BIN)/python -m released

$(CLI): pyproject.toml requirements/host/run.txt
	@echo 'Setting up .venv' >&2
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo 'error: Python 3.11 or newer with its venv module is needed' >&2; \
		echo 'fix: apt-get install python3-venv (on a Mac, brew install python), or name another with PYTHON=' >&2; exit 1; }
	@$(PYTHON) -m venv .venv
	@$(PIP) --require-hashes -r requirements/host/run.txt >&2
	@$(PIP) --no-build-isolation --editable . >&2
	@touch $@

$(BIN)/pytest: $(CLI) requirements/host/dev.txt
	@$(PIP) --require-hashes -r requirements/host/dev.txt >&2
	@touch $@
