# Each target sets up all that it needs, in .venv and .drivers.

PYTHON ?= python3
BIN := .venv/bin
PRODUCT := .venv/product
PACKAGES := .venv/installed
DRIVERS := .drivers/installed
MESA := .drivers/mesa/installed
LOWEST := .venv/lowest
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check

.PHONY: demo test compilers lowest lint setup clean

# The software driver is added to the machine's own, and anygemm prefers a GPU to it.
demo: $(DRIVERS)
	VK_ADD_DRIVER_FILES="$(CURDIR)/.drivers/lavapipe.json" \
	LD_LIBRARY_PATH="$(CURDIR)/.drivers/loader$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
	$(BIN)/anygemm demo

# To test on the machine's own GPU: make test PYTEST_ARGS=--gpu
test: setup lint
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

# Needs Debian on x86-64, and no GPU. To narrow it: make compilers COMPILERS_ARGS="--gpu rdna3"
compilers: $(PACKAGES) $(MESA)
	$(BIN)/python -m scripts.compilers .drivers/mesa $(COMPILERS_ARGS)

# Every command, on the oldest release that pyproject.toml allows of each dependency. Their own
# dependencies are the newest, and so may warn. An old `torch.as_tensor` knows no DLPack.
lowest: setup
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[llm,onnx,plot,server,torch]'
	$(BIN)/uv pip install --quiet --python $(LOWEST) \
		hypothesis markdown-it-py onnxruntime openai pytest-xdist
	$(LOWEST)/bin/pytest -n 2 -W ignore::DeprecationWarning -k 'not as_tensor' \
		tests/cli/test_commands.py tests/cli/test_onnx.py tests/cli/test_report.py \
		tests/bench/report/test_pages.py tests/llm/test_chat.py tests/llm/test_hub.py \
		tests/llm/test_run.py tests/pytorch tests/server \
		tests/tuner/test_interface.py::test_the_command_tunes_a_file

lint: $(PACKAGES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

setup: $(PACKAGES) $(DRIVERS)

# Apart from the tests' packages, so that the demo does not wait for PyTorch.
$(PRODUCT): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or \
	sys.exit("anygemm needs Python 3.11 or later; name one with make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable . py-rattler
	touch $@

$(PACKAGES): $(PRODUCT)
	$(INSTALL) --editable '.[dev]'
	touch $@

$(DRIVERS): scripts/install_drivers.py | $(PRODUCT)
	$(BIN)/python scripts/install_drivers.py .drivers
	touch $@

$(MESA): scripts/mesa.py | $(DRIVERS)
	$(BIN)/python scripts/mesa.py .drivers/mesa
	touch $@

clean:
	rm -rf .venv .drivers
