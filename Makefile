PYTHON ?= python$(shell cat .python-version)
# Where to take PyTorch from, for a CPU build. Empty means pip's usual index.
TORCH_INDEX ?=

BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/installed
PACKAGES := artifacts controller daemon examples gates
BENCHMARKS := pipeline holdout tables commands export envelope controller shadow fleet rollout idle
TORCH := $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $(shell grep '^torch==' constraints.txt)
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: install demo test test-system test-slow lint typecheck bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/interlock demo

test: $(INSTALLED)
	$(PYTEST) -m 'not slow and not system'

test-system: $(INSTALLED)
	$(PYTEST) -m 'system and not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy must see the top folders under their installed names.
typecheck: $(INSTALLED)
	mkdir -p build/typing && ln -sfn ../.. build/typing/interlock
	cd build/typing && $(BIN)/mypy --config-file ../../pyproject.toml --explicit-package-bases $(PACKAGES:%=-p interlock.%)

# Prints every table of docs/performance.md that needs no outside data. Leave the machine idle meanwhile.
bench: $(INSTALLED) build/baseline/installed
	@for name in $(BENCHMARKS); do printf '\n## %s\n\n' $$name; $(BIN)/python benchmarks/$$name.py || exit; done

build/baseline/installed: benchmarks/baseline/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q -r $<
	touch $@
