PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

export RAY_USAGE_STATS_ENABLED := 0
export VLLM_NO_USAGE_STATS := 1

# A strict editable install links each file, so it is redone when the list of files changes.
SOURCES := $(sort $(shell find api cli cluster deployments drafters engine kernels telemetry -type f ! -path '*/__pycache__/*'))
LINKED := .venv/linked-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: install serve test test-quick test-gpu soak check format bench checkpoints constraints

install: .venv/compiled .venv/foredraft-training

.venv/installed: pyproject.toml constraints.txt
	@echo "Installing vLLM and Ray into .venv: about 9 GB and a few minutes, once."
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet -c constraints.txt uv; }
	$(INSTALL) --compile-bytecode -c constraints.txt -r pyproject.toml --extra dev
	@touch $@

.venv/foredraft-training: training.txt | .venv/installed
	@rm -rf $@ $@.partial
	$(INSTALL) --compile-bytecode --no-deps --target $@.partial -r training.txt
	@mv $@.partial $@

$(LINKED): .venv/installed
	$(INSTALL) --no-deps --reinstall-package foredraft -e . -C editable_mode=strict
	@rm -f .venv/linked-* && touch $@

# Numba's cache follows only the file that defines a kernel, not those that it inlines.
.venv/compiled: $(LINKED) $(wildcard kernels/cpu/*.py)
	find build -name '*.nb[ic]' -delete
	$(BIN)/python -c "from foredraft.kernels.cpu import attention, linear, lora, pointwise"
	@touch $@

serve: install
	$(BIN)/serve run foredraft:build $(ARGS)

# Most tests keep one core busy, so two files run at a time. They keep their order, because a process can
# open the lab of tests/engines only once. With ARGS, the chosen tests run one after another.
test: install
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -m "not alone" --numprocesses 2 --dist loadfile --no-loadscope-reorder
	$(BIN)/pytest -m "alone and not long"
endif

# Even collecting the tests of these folders is slow, since they import vLLM and the SDKs.
NEED_ENGINES := engines elastic served
test-quick: install
	$(BIN)/pytest -m "not engine and not long and not simulation" --numprocesses 2 --dist loadfile $(NEED_ENGINES:%=--ignore tests/%) $(ARGS)

# In the environment that has the GPU's vLLM, such as the image of infra/Dockerfile, and not in .venv.
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	FOREDRAFT_TEST_GPU=1 $(PYTHON) -m pytest tests/unit/kernels/test_*_kernels.py tests/engines $(ARGS)
	FOREDRAFT_TEST_GPU=1 $(PYTHON) -m pytest tests/served/test_gpu_defaults.py $(ARGS)
	foredraft sweep infra/acceptance.yaml --lengths 2,5 --concurrency 1,16 --max-tokens 64

soak: install
	$(BIN)/pytest -m long
	$(BIN)/python -m tests.soak $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p foredraft
	$(BIN)/lint-imports --no-logo

format: install
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

# For example: make bench ONLY=peer PEER=http://127.0.0.1:8080 PROMPTS="chat.jsonl code.jsonl" EDITS=edits.jsonl
# The variable keeps Ray on loopback. `serve` must not set it: a client without it could not connect.
bench: install
	RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 $(BIN)/python -m benchmarks --only $(ONLY) --prompt-files $(PROMPTS) \
	  --edits $(EDITS) --peer $(PEER) --edit-peer $(EDIT_PEER) --crowd-peer $(CROWD_PEER) \
	  --crowd-edit-peer $(CROWD_EDIT_PEER) -- $(ARGS)

bench-%:
	$(MAKE) bench ONLY=$*

checkpoints: install
	PYTHONPATH=.venv/foredraft-training OMP_NUM_THREADS=1 $(BIN)/python -m tests.support.train $(ARGS)

constraints:
	$(BIN)/uv pip freeze --quiet --python $(BIN)/python --exclude-editable --exclude pip > constraints.txt
