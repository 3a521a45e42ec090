#!/usr/bin/env bash
# Runs every CUDA kernel under compute-sanitizer. Arguments name its tools; by default all three.
set -euo pipefail
cd "$(dirname "$0")/.."
# Each buffer is then an allocation of its own, and each kernel a launch of its own.
export JSA_TEST_GPU=1 XLA_PYTHON_CLIENT_ALLOCATOR=platform
export XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
# Following XLA's compiler processes crashes the sanitizer, so it must start Python itself.
python=$("${PYTHON:-python3}" -c "import sys; print(sys.executable)")

for tool in ${*:-memcheck racecheck initcheck}; do
  tests=(tests/test_memory.py -k "cuda and every_kernel") options=()
  case $tool in
    memcheck) tests=(tests/test_memory.py tests/test_garbage.py tests/test_packed.py -k "cuda and (every_kernel or garbage)") ;;
    racecheck) options=(--kernel-name kns=3jsa) ;;
  esac
  compute-sanitizer --tool "$tool" "${options[@]}" --target-processes application-only \
    --report-api-errors no --error-exitcode 1 \
    "$python" -m pytest -q -p no:xdist -p no:benchmark "${tests[@]}"
done
