PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin

.PHONY: bench install demo clusters test quick lint check-wheel check-upgrade check-install check-pythons check-meshroom check-window

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[gnn,mpi,dashboard,test,dev]'
	touch $@

demo: install
	$(BIN)/submit examples/gnn/pipeline.json
	@cat examples/gnn/.submit/latest/train/metrics.json

# The schedulers, the browser and Prometheus are Debian packages and need root. Without them their tests are skipped, with the reason.
clusters:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then tests/clusters/install.sh; fi

test: install clusters
	$(BIN)/pytest --numprocesses 6 --dist worksteal

quick: install
	$(BIN)/pytest --numprocesses auto -m 'not cluster and not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Run this on an idle machine. It installs what it compares under .bench. ONLY picks groups, such as ONLY="local planning".
bench: install clusters
	$(BIN)/python -m benchmarks $(ONLY)

# These install into fresh environments, so they need a package index and are no part of `make test`.
check-wheel: install
	$(BIN)/pytest tests/installation/check_wheel.py

check-upgrade: install clusters
	$(BIN)/pytest tests/installation/check_upgrade.py

check-install: install clusters
	$(BIN)/pytest --timeout 1800 tests/installation/check_*.py

# These need real checkouts of Meshroom, named by MESHROOM_ROOT: 2023.3.0 for its templates, and 2025.1.0 for its window.
check-meshroom: install clusters
	$(BIN)/pytest --numprocesses 3 tests/meshroom/test_*.py tests/meshroom/check_templates.py

check-window: install
	tests/meshroom/install_window.sh .meshroom-window/venv
	$(BIN)/pytest tests/meshroom/check_window.py
	@echo "The screenshots are in .meshroom-window"

check-pythons:
	tests/installation/core_tests.sh $(OLDEST_PYTHON) lowest
	tests/installation/core_tests.sh $(NEWEST_PYTHON)
