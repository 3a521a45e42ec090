# Every target sets up what it needs in $(VENV), and rebuilds the kernels when they change.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/kernels
BIN := $(VENV)/bin

# Python compiles the few modules that are imported, once, where pip would compile them all.
export PIP_COMPILE := false
unexport PYTHONDONTWRITEBYTECODE

DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | sed -n '1s/^\([0-9]*\)\..*/\1/p')
export JSA_CUDA ?= $(if $(DRIVER),ON,OFF)
# CUDA 13 needs driver 580.
CUDA_JAX := $(if $(DRIVER),'jax[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)]')
# The tests compile with NVRTC even where there is no GPU. With one, JAX brings the driver's own.
NVRTC := $(if $(DRIVER),,"nvidia-cuda-nvrtc==13.0.*; sys_platform == 'linux'")

NATIVE := $(shell find common cpu cuda -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml CMakeLists.txt $(wildcard */CMakeLists.txt build_backend/*.py)
INSTALLED := $(VENV)/installed-cuda-$(JSA_CUDA)

# Tests make and drop many large arrays, and page faults would take a sixth of their time.
test fuzz: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo install test fuzz sanitize-cpu sanitize-gpu lint format docs wheel benchmark-gpu benchmark-cpu

demo: $(INSTALLED)
	$(BIN)/python examples/train_language_model.py $(ARGS)

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/python tests/fuzz.py $(ARGS)

# In an environment of its own, since its kernels are built differently. Python itself leaks,
# and recording a stack for each of XLA's allocations is slow.
SANITIZED := $(VENV)-sanitized
sanitize-cpu:
	JSA_SANITIZE=ON $(MAKE) install JSA_CUDA=OFF VENV=$(SANITIZED) BUILD=$(BUILD)-sanitized
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 JAX_PLATFORMS=cpu JSA_TEST_ALL=1 \
	  $(SANITIZED)/bin/python $(PYTEST) --capture=sys tests/test_memory.py tests/test_garbage.py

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

docs: $(INSTALLED)
	$(BIN)/python docs/make_api.py

# The wheel is built from the sdist, and for any machine, whichever GPUs this one has.
TOOLS := build/wheel-tools
wheel:
	$(PYTHON) -m venv --clear $(TOOLS)
	$(TOOLS)/bin/pip install --quiet auditwheel build patchelf
	JSA_CUDA=ON JSA_CUDA_ARCHS="80;90a" $(TOOLS)/bin/python -m build --outdir $(TOOLS)/dist
	PATH="$(TOOLS)/bin:$$PATH" auditwheel repair --wheel-dir dist $(TOOLS)/dist/*.whl
	cp $(TOOLS)/dist/*.tar.gz dist

BENCHMARKS ?= block models sparse keywords masking scores selected dsa_layer serving shapes science packed
benchmark-gpu: $(INSTALLED)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

benchmark-cpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.instruction_sets
	$(BIN)/python -m benchmarks.scores cpu
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.selected
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.serving
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.science
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.packed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The dependencies are installed while the kernels compile.
$(INSTALLED): $(NATIVE) $(BUILD_FILES) | $(BIN)/python
	rm -f $(VENV)/installed-*
	$(BIN)/python build_backend/dependencies.py >$(VENV)/requirements.txt
	$(BIN)/python -m pip install --quiet --requirement $(VENV)/requirements.txt $(NVRTC) \
	  $(if $(filter OFF,$(JSA_CUDA)),,$(CUDA_JAX)) & \
	$(BIN)/python -m pip install --quiet --no-deps --editable . --config-settings build-dir=$(BUILD); \
	built=$$?; wait $$! && exit $$built
	touch $@

$(VENV)/linters: requirements-lint.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement $<
	touch $@
