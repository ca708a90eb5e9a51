MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN = .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST = $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# These need the extras or a browser, or start so many processes that `make test` would take too long.
EXTRA_TESTS = tests/extras tests/webui tests/cli/test_commands.py tests/batch/test_batch.py

.PHONY: serve test test-gpu test-extras test-all lint bench bench-large compare-templates llama-server-tests compare-mtp install dist native

serve: install
	exec $(BIN)/corral serve "$$MODEL" $(FLAGS)

test:
	@$(PYTHON) scripts/install.py test
	$(PYTEST) $(EXTRA_TESTS:%=--ignore %) $(FLAGS)

test-gpu:
	@$(PYTHON) scripts/install.py test
	$(BIN)/corral doctor
	$(BIN)/pytest tests/engine/test_reuse_is_exact.py tests/loading/test_placement.py -k "not fake" $(FLAGS)

test-extras:
	@$(PYTHON) scripts/install.py test-all extras
	$(PYTEST) $(EXTRA_TESTS) $(FLAGS)

test-all: test test-extras

lint:
	@$(PYTHON) scripts/install.py lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	for platform in linux darwin win32; do $(BIN)/mypy --platform $$platform || exit; done
	$(BIN)/lint-imports

bench: .peer/bin/llama-server
	@$(PYTHON) scripts/install.py bench
	$(BIN)/python -m bench.race $(FLAGS)

bench-large: .peer/bin/llama-server
	$(BIN)/python -m bench.race_large $(FLAGS)

compare-templates: .peer/bin/llama-server
	$(BIN)/python -m bench.templates $(FLAGS)

compare-mtp: .peer/bin/llama-server
	$(BIN)/python -m bench.mtp $(FLAGS)

llama-server-tests: .peer/bin/llama-server
	@$(PYTHON) scripts/install.py test
	$(BIN)/python -m bench.llama_server_tests $(FLAGS)

.peer/bin/llama-server: | install
	bench/build-peer .peer

install:
	@$(PYTHON) scripts/install.py

dist:
	@$(PYTHON) scripts/dist.py

# Rebuilds only what changed in native/, with the system's CMake. `install` rebuilds it too, but through pip.
native:
	@cmake -S native -B build -DCMAKE_BUILD_TYPE=Release --log-level=WARNING
	@MAKEFLAGS=--silent cmake --build build --config Release

export MODEL
