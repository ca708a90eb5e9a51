MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN = .venv/bin

.PHONY: serve test lint install

serve: install
	exec $(BIN)/corral serve "$$MODEL" $(FLAGS)

test:
	@$(PYTHON) scripts/install.py test
	$(BIN)/pytest $(FLAGS)

lint:
	@$(PYTHON) scripts/install.py lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install:
	@$(PYTHON) scripts/install.py

export MODEL
