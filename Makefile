# Each target sets up .venv for itself. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo sandbox test lint check-install check-image bench

demo: .venv/.installed
	$(BIN)/nodesmith simulate -f examples/shop -f examples/scenarios/shop-rush.yaml

sandbox: .venv/.installed
	$(BIN)/nodesmith sandbox -f examples/shop --until-running

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# A missed target fails it, but only once all have run.
bench: .venv/.installed-dev
	@status=0; for script in scale.py bills.py 'moving_cluster.py --for 1h --prices 0 default WhenEmpty' \
		turnover.py simulate_day.py rolls.py explain_dump.py launch_burst.py; do \
		echo "benchmarks/$$script"; $(BIN)/python benchmarks/$$script || status=1; done; exit $$status

# Installs the last commit from its git URL, by way of a wheel, and runs it away from the checkout.
check-install:
	@dir=$$(mktemp -d) && trap 'rm -rf "$$dir"' EXIT && cd "$$dir" && $(PYTHON) -m venv venv && \
	venv/bin/pip install --quiet --disable-pip-version-check --constraint "$(CURDIR)/constraints.txt" "git+file://$(CURDIR)" && \
	venv/bin/nodesmith crds >/dev/null && \
	venv/bin/python -c 'import nodesmith.cli.service.process, nodesmith.cli.commands.sandbox_session' && \
	venv/bin/nodesmith simulate -f "$(CURDIR)/examples/scenarios/half-empty.yaml" | tail -n 1 | grep "all kept"

# Builds the image, and runs it as the chart's pod. It needs root on Debian.
check-image: .venv/.installed-dev
	tests/image/run

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "nodesmith needs Python 3.11 or later, and $(PYTHON) is not that. Try: make PYTHON=python3.11" >&2; \
		exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.installed
