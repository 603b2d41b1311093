# Each target first builds the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(TESTS)
TEST_VENVS := .venv/installed .venv-xla/installed .venv-xpk/installed .venv-cuda/installed \
	.venv-hf/installed

# pip compiles nothing here, so the first import must. Without bytecode a launch takes thrice as long.
unexport PYTHONDONTWRITEBYTECODE

DEMO := experiments/demo
OTHER_STUDIES := nadamw/study_1 nadamw/study_2 \
	$(foreach name,adamw nesterov,$(name)/study_0 $(name)/study_1 $(name)/study_2)
study = OMP_NUM_THREADS=1 $(BIN)/algoperf run --framework=pytorch --workload=digits \
	--submission_path=$(firstword $(subst /, ,$1)) --num_tuning_trials=5 \
	--rng_seed=$(firstword $(shell echo $1 | cksum)) --eval_every_steps=10 --max_global_steps=2000 \
	--overwrite --save_checkpoints=false --experiment_dir=$(DEMO) --experiment_name=$1

.PHONY: install demo lint test-quick test test-only test-full bench

install: .venv/installed

# Three studies of five trials for each algorithm: one on screen, and the rest two at a time.
# Each has its own seed, from its name. A trial lasts under a second, so they are scored by steps.
demo: .venv/for-demo
	$(call study,nadamw/study_0)
	@$(MAKE) --no-print-directory -j2 $(OTHER_STUDIES:%=study/%)
	$(BIN)/algoperf report $(DEMO) --by=steps --output_dir=$(DEMO)_report

study/%:
	@echo "Tuning $*"
	@mkdir -p $(DEMO)/$*
	@$(call study,$*) > $(DEMO)/$*/run.log 2>&1 || { cat $(DEMO)/$*/run.log; false; }

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: .venv/installed
	$(PYTEST) -m 'not slow and not full'

test: lint test-only

test-only: $(TEST_VENVS)
	$(PYTEST) -m 'not full'

test-full: lint $(TEST_VENVS) .venv-peers/installed
	$(PYTEST)

BENCHMARKS := harness_cost ranks_cost resume_cost xla_feed logged_row optimizer_speed scoring_cost \
	report_cost input_at_scale input_from_buckets prepared_input speech_eval translation_eval \
	input_speed model_speed beaten_replay screening conformance
venv_of = .venv$(if $(filter xla_feed,$1),-xla)$(if $(filter input_speed model_speed,$1),-peers)

# One at a time, to keep the machine quiet, and on past a miss.
bench: .venv/installed .venv-xla/installed .venv-peers/installed
	@$(MAKE) --no-print-directory --jobs=1 --keep-going $(BENCHMARKS:%=bench/%)

bench/%:
	$(call venv_of,$*)/bin/python -m benchmarks.$*

# The demo needs only PyTorch. `make install` later adds JAX and the tools to the same environment.
.venv/for-demo .venv/installed: pyproject.toml constraints.txt setup.py \
		$(wildcard algoperf/data/images/kernel/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt \
		-e '.[$(if $(filter %demo,$@),pytorch,dev)]'
	touch .venv/for-demo $@

# torch_xla pins its own torch, which can come while .venv is made. The pins of all else are the same.
XLA_INSTALL := .venv-xla/bin/python -m pip install --quiet --no-compile -c .venv-xla/constraints.txt
.venv-xla/torch: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-xla
	grep -v '^torch==' constraints.txt > .venv-xla/constraints.txt
	$(XLA_INSTALL) $$(grep '^xla =' pyproject.toml | grep -o 'torch[a-z_]*==[^"]*')
	touch $@

# Two builds of the C kernel must not run at once.
.venv-xla/installed: .venv-xla/torch | .venv/installed
	$(XLA_INSTALL) -e '.[xla]'
	touch $@

# xpk pins all of its dependencies, and is only ever called as a program.
.venv-xpk/installed: constraints.txt
	$(PYTHON) -m venv .venv-xpk
	.venv-xpk/bin/python -m pip install --quiet --no-compile $$(grep '^xpk==' constraints.txt)
	touch $@

# XLA's compiler for GPUs, without CUDA's libraries. Only the tests that use it put it on the path.
.venv-cuda/installed: constraints.txt | .venv/installed
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target .venv-cuda \
		-c constraints.txt jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
	touch $@

# Hugging Face's libraries need an older tokenizers than `data prepare` does. Only the tests that use
# them put this folder on the path.
.venv-hf/installed: constraints.txt | .venv/installed
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target .venv-hf \
		$$(grep -E '^(datasets|transformers)==' constraints.txt) tokenizers==0.23.3 \
		dill==0.4.1 multiprocess==0.70.19 shellingham typer
	touch $@

# The peers live apart: torchvision pins its own torch, and other libraries import TensorFlow
# wherever they find it.
.venv-peers/installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r benchmarks/peers.txt -e .
	touch $@
