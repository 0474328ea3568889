PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo example test test-all lint tools bench chaos planted-bugs coding-agent real-model lock redis

demo: .venv/installed redis
	$(BIN)/relay demo $(ARGS)

example: .venv/installed redis
	@scripts/install.sh example
	@npm run --silent --prefix examples/webchat build
	@$(BIN)/python examples/webchat/run.py

# The tests start hundreds of Python processes, so bytecode is cached even where the environment says not to.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

# The quick suite, which needs only Python and redis-server. tests/harness/suites.py says what it leaves out.
test: .venv/developing redis
	$(PYTEST) --quick $(ARGS)

# Every test. Those that need a program from `make tools` are skipped without it.
test-all: .venv/developing redis
	$(PYTEST) $(ARGS)

lint: .venv/developing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

tools:
	scripts/install.sh tools

bench: .venv/developing
	scripts/install.sh bench
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/developing
	scripts/install.sh chaos
	$(BIN)/python -m chaos $(ARGS)

# Checks chaos itself, and not the relay. Run it after a change to chaos/ or to a line in which it plants a bug.
planted-bugs: .venv/developing
	scripts/install.sh chaos
	$(BIN)/pytest tests/chaos/planted_bugs.py $(ARGS)

# A real coding agent against a mock model. It is a large download, so `make test-all` leaves it out.
coding-agent: .venv/developing
	scripts/install.sh coding-agent
	$(BIN)/pytest tests/coding_agent.py $(ARGS)

# A small real model in Ollama and in llama.cpp, through the viewer and OpenAI's SDK. It is a large download too.
real-model: .venv/developing
	scripts/install.sh real-model
	$(BIN)/pytest tests/real_model.py $(ARGS)

redis:
	@scripts/install.sh redis

.venv/bin/pip:
	@PYTHON=$(PYTHON) scripts/install.sh venv
	$(PYTHON) -m venv .venv

.venv/installed: requirements.lock pyproject.toml | .venv/bin/pip
	$(BIN)/pip install --quiet --require-hashes -r requirements.lock
	$(BIN)/pip install --quiet --no-deps -e .
	@touch $@

.venv/developing: requirements-dev.lock .venv/installed
	$(BIN)/pip install --quiet -r requirements-dev.lock
	@touch $@

# Needs uv. Run it after changing a dependency in pyproject.toml.
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
lock:
	$(COMPILE) --group dev --extra otel -o requirements-dev.lock
	$(COMPILE) --extra otel --generate-hashes -c requirements-dev.lock -o requirements.lock
