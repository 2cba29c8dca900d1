# Each target makes its own virtual environment on first use.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
DOCS := .venv-docs
DEVICE ?= cpu
SIMULATORS := envpool mjlab mani_skill playground

# Python compiles a module when it is first imported, which is quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := pip install --quiet --no-compile -c constraints.txt

.PHONY: demo test mypy pytest test-slow test-device test-gpu test-simulators bench docs

demo: $(DEMO)/.installed
	$(DEMO)/bin/pipeline train CartPoleNoVel-v1 --import examples.hidden_velocity \
		--chain examples/one_frame.json --chain-at 20000 examples/four_frames.json \
		--target-return 475

test: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 mypy pytest

mypy: $(DEV)/.installed
	$(DEV)/bin/mypy

pytest: $(DEV)/.installed
	$(DEV)/bin/pytest -q --numprocesses 2 --dist worksteal -m "not slow"

test-slow: $(DEV)/.installed
	$(DEV)/bin/pytest -q --numprocesses 2 --dist worksteal -m slow

# The tests of test-gpu, on a stand-in for the GPU.
test-device: $(DEV)/.installed
	$(DEV)/bin/pytest -q --numprocesses 2 --dist worksteal --stand-in -m gpu

test-gpu: $(DEV)/.installed
	@$(DEV)/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('Torch finds no CUDA device.')"
	$(DEV)/bin/pytest -q -m gpu
	$(DEV)/bin/python examples/tensor_ppo.py --device cuda
	$(DEV)/bin/python -m benchmarks --device cuda tensor_simulator tensor_training

# Each simulator gets an environment of its own, because their requirements clash.
test-simulators: $(SIMULATORS:%=.venv-%/.installed)
	for name in $(SIMULATORS); do .venv-$$name/bin/pytest -q --noconftest tests/simulators/$${name}_checks.py || exit; done

bench: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks --device $(DEVICE) $(ONLY)

docs: $(DOCS)/.installed
	$(DOCS)/bin/sphinx-build --quiet --fail-on-warning docs build/docs
	@echo "Open build/docs/index.html."

$(DOCS)/.installed: PACKAGE := .[docs]
$(DEMO)/.installed: PACKAGE := .
$(DEV)/.installed: PACKAGE := .[dev]
$(SIMULATORS:%=.venv-%/.installed): PACKAGE := .
$(SIMULATORS:%=.venv-%/.installed): OTHERS = pytest $(*:.venv-%=%)
%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/$(INSTALL) torch
	$*/bin/$(INSTALL) -e '$(PACKAGE)' $(OTHERS)
	touch $@
