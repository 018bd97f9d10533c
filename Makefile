PYTHON ?= python3
# 2.13.0 is the release that the tests are run with.
TORCH ?= torch==2.13.0
# PtyRAD's solver needs Python 3.12.
HOSTS_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
PYTEST_FLAGS ?= -q -n auto --maxprocesses 8
BARE = install -q --no-deps --ignore-requires-python -r tests/requirements/bare.txt

.PHONY: run lint test test-all test-hosts bench gpu-check

run: .venv/ready
	.venv/bin/framefeed demo

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: .venv/ready
	.venv/bin/pytest $(PYTEST_FLAGS) -m 'not hosts and not packaging'

test-all: .venv-all/ready
	FRAMEFEED_NO_SKIPS=1 .venv-all/bin/pytest $(PYTEST_FLAGS)

test-hosts: .venv-hosts/ready
	FRAMEFEED_NO_SKIPS=1 .venv-hosts/bin/pytest -q -m hosts tests/hosts

bench: .venv-all/ready .venv-hosts/ready
	.venv-all/bin/python -m bench

# Uses the Python that it is given, so that it needs no network on a GPU machine.
gpu-check:
	PYTHONPATH=engine$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench.gpu_check $(GPU_CHECK_FLAGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q '$(TORCH)' -e '.[dev]'
	touch $@

.venv-all/ready: pyproject.toml tests/requirements/all.txt tests/requirements/bare.txt
	$(PYTHON) -m venv .venv-all
	.venv-all/bin/pip install -q '$(TORCH)' -e '.[dev]' -r tests/requirements/all.txt
	.venv-all/bin/pip $(BARE)
	touch $@

.venv-hosts/ready: pyproject.toml tests/requirements/hosts.txt tests/requirements/bare.txt
	$(HOSTS_PYTHON) -m venv .venv-hosts
	.venv-hosts/bin/pip install -q -e '.[dev]' -r tests/requirements/hosts.txt
	.venv-hosts/bin/pip $(BARE)
	touch $@
