PYTHON ?= python3
# 2.13.0 is the release that the tests are run with.
TORCH ?= torch==2.13.0
# PtyRAD's solver needs Python 3.12.
HOSTS_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) python3.12)
# The newest Python for which conda-forge has torch.
NEWEST_PYTHON ?= 3.14
PYTEST_FLAGS ?= -q -n auto --maxprocesses 8
# Most modules of an environment are never imported, so Python compiles each on its first use. The
# tests start hundreds of processes, which need that bytecode to be kept.
INSTALL = install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The source releases of NVIDIA's packages are stubs that run a download, so only wheels are taken.
WHEELS = $(INSTALL) --only-binary :all:
BARE = $(WHEELS) --no-deps --ignore-requires-python -r tests/requirements/bare.txt
QUICK = not gpu and not extras and not slow and not hosts and not packaging
LOWEST_TESTS = tests/cli/test_commands.py tests/cli/test_demo.py tests/test_released.py \
	tests/loading/test_loader.py tests/formats/test_containers.py
NEWEST_TESTS = $(addprefix tests/formats/test_, blocks.py hdf5.py private_names.py tiff.py \
	zarr_peer.py)
# Neither devices nor buckets depend on these wheels.
NEWEST_CASES = not (simulated or dali or remote)

.PHONY: run lint api test test-rest test-all test-lowest test-newest test-hosts bench gpu-check

run: .venv/ready
	.venv/bin/framefeed demo

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python tests/import_cycles.py

# The reference imports the stand-ins, and so needs their peers.
api: .venv-all/ready
	.venv-all/bin/python docs/make_api.py

test: .venv/ready
	.venv/bin/pytest $(PYTEST_FLAGS) -m '$(QUICK)'

test-rest: .venv-all/ready
	.venv-all/bin/pytest $(PYTEST_FLAGS) -m 'not gpu and not hosts and not ($(QUICK))'

test-all: .venv-all/ready
	.venv-all/bin/pytest $(PYTEST_FLAGS) -m 'not gpu and not hosts'

test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest $(PYTEST_FLAGS) -m '$(QUICK)' $(LOWEST_TESTS)

test-newest: .venv-newest/ready
	.venv-newest/bin/pytest $(PYTEST_FLAGS) -m 'not gpu and not hosts' -k '$(NEWEST_CASES)' \
		$(NEWEST_TESTS)

test-hosts: .venv-hosts/ready
	.venv-hosts/bin/pytest $(PYTEST_FLAGS) --dist loadfile -m 'hosts and not gpu' tests/hosts

bench: .venv-all/ready .venv-hosts/ready
	.venv-all/bin/python -m bench

# Uses the Python that it is given, so that it needs no network on a GPU machine.
gpu-check:
	PYTHONPATH=engine$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench.gpu.check \
		$(if $(DATA),--data '$(DATA)') $(GPU_CHECK_FLAGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip $(INSTALL) '$(TORCH)' -e '.[dev,formats,remote]'
	touch $@

.venv-all/ready: pyproject.toml tests/requirements/all.txt tests/requirements/bare.txt
	$(PYTHON) -m venv .venv-all
	.venv-all/bin/pip $(WHEELS) '$(TORCH)' -e '.[dev,formats,remote]' -r tests/requirements/all.txt
	.venv-all/bin/pip $(BARE)
	touch $@

.venv-lowest/ready: pyproject.toml tests/requirements/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python tests/requirements/lowest.py > .venv-lowest/lowest.txt
	.venv-lowest/bin/pip $(WHEELS) '$(TORCH)' -e . -r .venv-lowest/lowest.txt \
		hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# PyPI's torch would bring gigabytes of CUDA libraries, so torch is conda-forge's, as Python is.
.venv-newest/ready: pyproject.toml tests/requirements/newest.txt
	rm -rf .venv-newest
	micromamba create -qy -p '$(CURDIR)/.venv-newest' --override-channels -c conda-forge \
		python=$(NEWEST_PYTHON) pytorch-cpu pip
	.venv-newest/bin/pip $(WHEELS) --upgrade -e '.[formats,remote]' -r tests/requirements/newest.txt
	touch $@

# The least that gpu-check needs, for its rehearsal. It runs from the clone, with no install.
.venv-bare/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-bare
	.venv-bare/bin/pip $(WHEELS) '$(TORCH)' -e . cupy-cuda12x nvidia-cuda-nvrtc-cu12 pytest
	.venv-bare/bin/pip uninstall -q -y framefeed
	touch $@

.venv-hosts/ready: pyproject.toml tests/requirements/hosts.txt tests/requirements/bare.txt
	$(HOSTS_PYTHON) -m venv .venv-hosts
	.venv-hosts/bin/pip $(WHEELS) -e '.[dev,formats,remote]' -r tests/requirements/hosts.txt
	.venv-hosts/bin/pip $(BARE)
	touch $@
