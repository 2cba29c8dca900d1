# Each target makes its own virtual environment on first use.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
DEVICE ?= cpu
SIMULATORS := envpool mjlab mani_skill

.PHONY: demo test test-gpu test-simulators bench

demo: $(DEMO)/.installed
	$(DEMO)/bin/pipeline train CartPole-v1 --target-return 475 \
		--chain examples/cartpole_chain.json \
		--chain-at 10000 examples/cartpole_chain_zero_padded.json

test: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	@# The env tests, which start processes and compile, take half the time and run beside the rest.
	$(DEV)/bin/pytest -q tests/envs tests/tensors tests/faults & envs=$$!; \
		$(DEV)/bin/pytest -q --ignore tests/envs --ignore tests/tensors --ignore tests/faults; rest=$$?; wait $$envs && exit $$rest

test-gpu: $(DEV)/.installed
	@$(DEV)/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('Torch finds no CUDA device.')"
	$(DEV)/bin/pytest -q -m gpu
	$(DEV)/bin/python examples/tensor_ppo.py --device cuda
	$(DEV)/bin/python -m benchmarks --device cuda tensor_simulator

# Each simulator gets an environment of its own, because their requirements clash.
test-simulators: $(SIMULATORS:%=.venv-%/.installed)
	for name in $(SIMULATORS); do .venv-$$name/bin/pytest -q --noconftest tests/simulators/$${name}_checks.py || exit; done

bench: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks --device $(DEVICE) $(ONLY)

$(DEMO)/.installed: PACKAGE := .
$(DEV)/.installed: PACKAGE := .[dev]
$(SIMULATORS:%=.venv-%/.installed): PACKAGE := .
$(SIMULATORS:%=.venv-%/.installed): OTHERS = pytest $(*:.venv-%=%)
%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet -c constraints.txt torch
	$*/bin/pip install --quiet -c constraints.txt -e '$(PACKAGE)' $(OTHERS)
	touch $@
