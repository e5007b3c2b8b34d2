# make reproduce [PROFILE=paper] [FRESH=1] [STORED_ONLY=1] [ARGS="fairness seeds=3"]
# make simulate | deploy [RUN_CONFIG="semiasync-deg=8 dataset-name='ylecun/mnist'"] [OUT=DIR] [FRESH=1]
PROFILE ?= quick
PYTHON ?= python$(shell cat .python-version)

# The conda environment of environment.yml needs no .venv.
ifeq ($(CONDA_DEFAULT_ENV),safl)
BIN := $(CONDA_PREFIX)/bin
INSTALLED :=
else
BIN := .venv/bin
INSTALLED := .venv/installed
endif

.PHONY: reproduce verify test bench lab simulate deploy install notebooks constraints

reproduce: $(INSTALLED)
	@$(BIN)/safl reproduce --profile $(PROFILE) $(if $(filter-out 0,$(FRESH)),--fresh) \
		$(if $(filter-out 0,$(STORED_ONLY)),--stored-only) $(ARGS)

# Retrains a random stored run. ARGS=leaderboard needs no download.
verify: $(INSTALLED)
	@$(BIN)/safl verify $(ARGS)

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --numprocesses 2 --dist loadscope --no-loadscope-reorder \
		--nbval --nbval-current-env tests notebooks

# About an hour on an otherwise idle machine. ARGS names some of the benchmarks.
bench: $(INSTALLED) .venv-peers/installed
	@$(BIN)/python -m benchmarks.run $(ARGS)

.venv-peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@# pfl names Python 3.12 as its last, and runs on this one.
	.venv-peers/bin/pip install --quiet --ignore-requires-python pfl==0.6.0
	.venv-peers/bin/pip install --quiet --no-deps --upgrade --target .venv-peers/safl-0.4.1 \
		flwr==1.42.0 git+file://$(CURDIR)@493b246
	@touch $@

lab: $(INSTALLED)
	$(BIN)/jupyter lab --ip 127.0.0.1 --allow-root --ServerApp.root_dir=. --LabApp.news_url=None \
		--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate \
		--LabApp.extension_manager=readonly notebooks/tour.ipynb

# `flwr run` on a private SuperLink: with Flower's Ray simulation, or with a SuperNode per client.
simulate: RUNTIME = flwr-ray
deploy: RUNTIME = supernodes
simulate deploy: $(INSTALLED)
	@$(BIN)/safl run runtime=$(RUNTIME) $${RUN_CONFIG:+"$$RUN_CONFIG"} --out "$${OUT:-safl-runs/$@}" \
		$(if $(filter-out 0,$(FRESH)),--overwrite)

install: $(INSTALLED)

.venv/installed: pyproject.toml requirements.txt constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv; with PyTorch that is about 6 GB."
	.venv/bin/pip install --quiet --no-compile --requirement requirements.txt
	@# On all cores, as pip would not. Some packages ship files that are not meant to compile.
	@.venv/bin/python -m compileall -qq -j 0 .venv/lib safl 2>/dev/null || true
	@# Numba compiles the fused operation once, and keeps it.
	@.venv/bin/python -c 'import safl.learning.fused as f; f.compile_now()'
	@touch $@

# Refreshes the committed outputs, which nbval compares with.
notebooks: $(INSTALLED)
	$(BIN)/safl reproduce --profile paper
	for file in figures/paper/notebooks/*.ipynb; do \
		sed 's#\[Full table\](\.\./#&figures/paper/#' $$file > notebooks/$${file##*/}; done

# Pins what is installed. torch pins its own GPU libraries, which differ by platform.
constraints:
	{ echo "# Written by: make constraints"; \
	  $(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)'; } > constraints.txt
