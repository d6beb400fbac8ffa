PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test quick lint

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[gnn,dev]'
	touch $@

demo: install
	$(BIN)/submit examples/gnn/pipeline.json
	@cat examples/gnn/.submit/latest/train/metrics.json

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

quick: install
	$(BIN)/pytest --numprocesses auto -m 'not cluster and not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
