# Each target first builds the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
DEMO := experiments/demo

.PHONY: install demo lint test-quick test test-full bench

install: .venv/installed

demo: .venv/installed
	$(BIN)/algoperf run --framework=pytorch --workload=digits --submission_path=nadamw \
		--num_tuning_trials=5 --rng_seed=1 --overwrite \
		--experiment_dir=$(DEMO) --experiment_name=nadamw/study_0

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-quick: .venv/installed
	$(PYTEST) -m 'not slow and not full'

test: lint
	$(PYTEST) -m 'not full'

test-full: lint
	$(PYTEST)

bench: .venv/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.harness_cost
	$(BIN)/python -m benchmarks.logged_row
	.venv-peers/bin/python -m benchmarks.model_speed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# timm needs torchvision, which pins its own torch, so the speed peers live apart.
.venv-peers/installed: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r benchmarks/peers.txt -e .
	touch $@
