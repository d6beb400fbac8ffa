PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo clusters test quick lint

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[gnn,mpi,dashboard,dev]'
	touch $@

demo: install
	$(BIN)/submit examples/gnn/pipeline.json
	@cat examples/gnn/.submit/latest/train/metrics.json

# The schedulers, the browser and Prometheus are Debian packages and need root. Without them their tests are skipped, with the reason.
clusters:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then tests/clusters/install.sh; fi

test: install clusters
	$(BIN)/pytest --numprocesses 4 --dist worksteal

quick: install
	$(BIN)/pytest --numprocesses auto -m 'not cluster and not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
