PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint requirements/pins.txt
OLDEST_TE := 2.5.0
export OMP_NUM_THREADS ?= 1
# Packages are installed without bytecode. Unless their first import may cache it, every process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest-te test-oldest-trainers test-install view lint bench faults causes restarts healthy collapse finetune audit dashboards reference gpu-check

demo: .venv/.demo
	$(BIN)/fp8guard demo

test: .venv/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

test-oldest-te: .venv/.dev build/te-$(OLDEST_TE)
	PYTHONPATH=build/te-$(OLDEST_TE) $(BIN)/pytest --quiet -m te tests/hooks tests/guard/training

test-oldest-trainers: .venv/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/oldest-trainers --requirement tests/support/trainers/oldest.txt
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=build/oldest-trainers $(BIN)/pytest --quiet -k "not megatron and not torchtitan" \
		$(addprefix tests/guard/trainers/test_,huggingface.py lightning.py accelerate.py every_trainer.py data_parallel.py)

test-install: .venv/.dev
	scripts/check_install.sh

# Type checkers, editors and import-linter cannot follow the package-dir mapping, so they get a view of links.
view:
	rm -rf build/view && mkdir -p build/view/fp8guard
	ln -s "$(CURDIR)"/guard/* "$(CURDIR)"/hooks "$(CURDIR)"/rules "$(CURDIR)"/dashboards build/view/fp8guard/

lint: .venv/.dev view
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/view $(BIN)/lint-imports --no-cache

bench: .venv/.dev
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/endurance.py

dashboards: .venv/.dev
	$(BIN)/python -m scripts.dashboards

reference: .venv/.demo
	$(BIN)/python -m scripts.reference

faults: .venv/.demo
	$(BIN)/python benchmarks/faults.py

causes: .venv/.demo
	$(BIN)/python benchmarks/causes.py

restarts: .venv/.dev
	$(BIN)/python benchmarks/restarts.py
	$(BIN)/python benchmarks/resume_cost.py

healthy: .venv/.demo
	$(BIN)/python benchmarks/healthy.py --seeds 0 1 2 --jobs 2

collapse: .venv/.demo
	$(BIN)/python benchmarks/collapse.py

audit: .venv/.dev
	$(BIN)/python benchmarks/audit.py

finetune: .venv/.dev
	$(INSTALL) --requirement requirements/benchmarks.txt
	$(BIN)/python benchmarks/finetune.py

# Runs in the GPU machine's own Python, with its own torch.
gpu-check:
	$(PYTHON) scripts/gpu_check.py

.venv/.demo: pyproject.toml requirements/pins.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[demo]'
	$(MAKE) --silent view
	touch $@

.venv/.dev: .venv/.demo requirements/dev.txt requirements/trainers.txt
	$(INSTALL) --requirement requirements/dev.txt
	$(INSTALL) --no-deps --requirement requirements/trainers.txt
	touch $@

build/te-%: | .venv/.demo
	$(BIN)/pip install --quiet --no-deps --target $@ transformer-engine==$*
