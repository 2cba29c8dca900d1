# Each target makes its own virtual environment on first use.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv

.PHONY: demo test bench

demo: $(DEMO)/.installed
	$(DEMO)/bin/pipeline train CartPole-v1 --target-return 475 \
		--chain examples/cartpole_chain.json \
		--chain-at 10000 examples/cartpole_chain_zero_padded.json

test: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	@# The env tests, which start many processes, take about half the time and run beside the rest.
	$(DEV)/bin/pytest -q tests/envs & envs=$$!; \
		$(DEV)/bin/pytest -q --ignore tests/envs; rest=$$?; wait $$envs && exit $$rest

bench: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks $(ONLY)

$(DEMO)/.installed: PACKAGE := .
$(DEV)/.installed: PACKAGE := .[dev]
%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet -c constraints.txt torch
	$*/bin/pip install --quiet -c constraints.txt -e '$(PACKAGE)'
	touch $@
