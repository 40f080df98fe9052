PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := artifacts controller daemon examples gates

.PHONY: typecheck

# mypy must see the top folders under their installed names.
typecheck:
	mkdir -p build/typing && ln -sfn ../.. build/typing/interlock
	cd build/typing && $(BIN)/mypy --config-file ../../pyproject.toml --explicit-package-bases $(PACKAGES:%=-p interlock.%)
