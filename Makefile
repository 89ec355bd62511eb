PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
EXTRAS := cluster,dev,dicom,diffusion,flower,onnx,privacy,serve
LOWEST ?= .venv-lowest

.PHONY: install demo test test-deploy test-slow test-lowest nginx lint

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/tppr compare demo --jobs 2 --out runs/first-look

# Each worker imports torch and builds its own tiny models, so many would not pay.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# CASES narrows it down, as pytest's -k does.
test-deploy: $(INSTALLED) nginx
	$(BIN)/pytest -m deploy -k '$(CASES)'

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

# The lowest versions that pyproject.toml allows. KEEP=torch spares a download of several GB.
test-lowest:
	test -x $(LOWEST)/bin/python || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/lowest_versions.py $(KEEP) > $(LOWEST)/versions.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/versions.txt \
		--editable '.[$(EXTRAS)]'
	$(LOWEST)/bin/pytest -k '$(CASES)'

nginx:
	@PATH="$$PATH:/usr/sbin" command -v nginx >/dev/null || { \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$sudo apt-get update -qq && $$sudo apt-get install -y -qq nginx-light; }

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@
