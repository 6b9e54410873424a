PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := 6.0.0
# The tests share two cores, so an OpenMP thread that waits must sleep and not spin.
ON_CPU := CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=PASSIVE
# A test mostly waits for its ranks or workers, so two files run at a time.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-gpu test-standin test-oldest lint

$(READY): setup.py requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -r requirements-dev.txt -e .
	touch $@

# Accelerate starts several processes only with --multi_gpu, also on CPUs.
demo: $(READY)
	ACCELERATE_USE_CPU=true $(BIN)/accelerate launch --multi_gpu --num_processes 2 --num_machines 1 \
		--mixed_precision no --dynamo_backend no examples/demo.py

test: $(READY)
	$(ON_CPU) $(PYTEST) --ignore tests/gpu -m 'not slow'

test-slow: $(READY)
	$(ON_CPU) $(PYTEST) --ignore tests/gpu -m slow

test-gpu: $(READY)
	$(BIN)/pytest tests/gpu

# The same tests on a second torch device that keeps CUDA's rules.
test-standin: $(READY)
	$(ON_CPU) PYTHONPATH=$(abspath tests/support/standin_site)$${PYTHONPATH:+:$$PYTHONPATH} $(PYTEST) -rs tests/gpu

# A short check on the oldest sentence-transformers that setup.py accepts.
test-oldest: $(READY)
	$(BIN)/pip install --upgrade --no-deps --target $(VENV)/oldest sentence-transformers==$(OLDEST)
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/python -c \
		'import sentence_transformers as s; assert s.__version__ == "$(OLDEST)" and s.accelerated.is_installed()'
	$(ON_CPU) PYTHONPATH=$(abspath $(VENV)/oldest) $(PYTEST) -k 'not three and not sharded' tests/test_patch.py \
		tests/losses tests/training/fit/test_fit.py tests/training/fit/test_evaluation.py tests/encoding/engines/test_pool.py \
		tests/encoding/test_in_process.py tests/encoding/test_in_process_safety.py tests/encoding/test_scores.py \
		tests/encoding/engines/test_stock_pools.py::test_the_input_queue_takes_what_the_installed_release_sends

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=sentence_transformers $(BIN)/lint-imports --no-cache
