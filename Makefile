# Every target makes its own environment from Python 3.11+ and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest
ENGINES := $(or $(PERWATT_ENGINES),$(HOME)/.cache/perwatt-engines)
READY := $(VENV)/.ready

.PHONY: demo quick test test-containers test-engines test-lowest test-ray test-gpu measure-gpu lint pins

demo: $(READY)
	@mkdir -p perwatt-results
	$(BIN)/python examples/make_day.py > perwatt-results/day.csv
	$(BIN)/perwatt tune --from examples/compose.yaml --trace perwatt-results/day.csv --simulate h200 --no-gpu-control

# The tests that start no process and run no whole study, with few examples for each property test.
quick: $(READY)
	$(BIN)/pytest -q -m 'not slow' --hypothesis-profile quick

# The tests mostly wait on other processes, so more workers than cores pay off.
test: $(READY)
	$(BIN)/pytest -q -n 4 --dist worksteal

# The lowest version of each dependency that pyproject.toml allows. It runs the quick tests, and the slow ones that go
# deepest into those libraries: the CLI, the load client, stored formats, the HTML report and YAML editing.
LOWEST_SLOW := tests/cli/test_errors.py tests/cli/test_tune.py tests/client/test_driver.py tests/formats \
    tests/report/test_folder_and_page.py tests/deploy/test_writing_files.py tests/engines/test_process.py
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	grep -oE '"[a-z0-9.-]+>=[0-9.]+"' pyproject.toml | grep -v hatchling | tr -d '"' | sed 's/>=/==/' > $(LOWEST)/pins.txt
	grep -E '^(hypothesis|openai|pytest.*)==' constraints.txt >> $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install -q -r $(LOWEST)/pins.txt -e . scipy
	$(LOWEST)/bin/pytest -q -m 'not slow' --ignore tests/real
	$(LOWEST)/bin/pytest -q -m slow -n 4 --dist worksteal $(LOWEST_SLOW)

# Needs what the installers in .ci/ provide: see CONTRIBUTING.md.
test-engines: $(READY)
	$(BIN)/pytest -q -rsfE -m 'engines and not isolated' --timeout 900 --durations 8 tests/real
	$(BIN)/python -m tests.isolated $(BIN)/pytest -q -rsfE -m 'engines and isolated' --timeout 900 --durations 8 tests/real

# Needs root, the engines, and what .ci/install-podman and .ci/install-kubernetes provide.
test-containers: $(READY)
	$(ENGINES)/podman/bin/isolated $(BIN)/pytest -q -m containers --timeout 900 --durations 4 tests/real

# Needs Linux: the cluster gets a network namespace of its own.
test-ray: $(READY)
	$(BIN)/python -m tests.isolated $(BIN)/pytest -q -m cluster --timeout 400

# Only reads a real NVIDIA GPU.
test-gpu: $(READY)
	$(BIN)/pytest -q -rs -m gpu

# Stock, paced, and speculation with a pace, on a free NVIDIA GPU with `vllm` on PATH. It only reads the GPU.
measure-gpu: $(READY)
	$(BIN)/python -m benchmarks.measure_gpu

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "perwatt needs Python 3.11+: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# Pin the newest versions that pyproject.toml allows.
pins:
	rm -rf $(VENV)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip list --format freeze --exclude perwatt --exclude pip --exclude setuptools > constraints.txt
