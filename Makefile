# Every target sets up what it needs in $(VENV), and rebuilds the kernels when they change.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | sed -n '1s/^\([0-9]*\)\..*/\1/p')
export JSA_CUDA ?= $(if $(DRIVER),ON,OFF)
# CUDA 13 needs driver 580.
CUDA_JAX := $(if $(DRIVER),'jax[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)]')

NATIVE := $(shell find common cpu cuda -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard */CMakeLists.txt */*.cmake build_backend/*.py)
INSTALLED := $(VENV)/installed-cuda-$(JSA_CUDA)

.PHONY: demo test sanitize-cpu sanitize-gpu lint format benchmark-gpu benchmark-cpu

demo: $(INSTALLED)
	$(BIN)/python examples/train_language_model.py $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

# In an environment of its own, since its kernels are built differently. Python itself leaks.
SANITIZED := $(VENV)-sanitized
sanitize-cpu:
	JSA_SANITIZE=ON $(MAKE) JSA_CUDA=OFF VENV=$(SANITIZED) $(SANITIZED)/installed-cuda-OFF
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 JAX_PLATFORMS=cpu JSA_TEST_ALL=1 \
	  $(SANITIZED)/bin/python -m pytest -q --capture=sys tests/test_memory.py tests/test_garbage.py

sanitize-gpu: $(INSTALLED)
	PYTHON=$(BIN)/python tests/sanitize_gpu.sh $(ARGS)

lint: $(INSTALLED) $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/linters
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

BENCHMARKS ?= block sparse keywords shapes packed
benchmark-gpu: $(INSTALLED)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

benchmark-cpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.cpu
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.packed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(NATIVE) $(BUILD_FILES) | $(BIN)/python
	rm -f $(VENV)/installed-*
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[test]' \
	  $(if $(filter OFF,$(JSA_CUDA)),,$(CUDA_JAX))
	touch $@

$(VENV)/linters: requirements-lint.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@
