PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-deploy nginx lint

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/tppr run --preset demo --out runs/demo

# Each worker imports torch and builds its own tiny models, so many would not pay.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# CASES narrows it down, as pytest's -k does.
test-deploy: $(INSTALLED) nginx
	$(BIN)/pytest -m deploy -k '$(CASES)'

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
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,dicom,diffusion,flower,onnx]'
	touch $@
