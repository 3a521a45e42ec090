// What a launcher is told about the device and the call, and what it needs to start a kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <vector>

#include "cuda/workspace.h"

namespace jsa::cuda {

#define JSA_RETURN_IF_ERROR(call)                                                \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

// Looked up at run time, so that the module loads with no driver. The result is then null.
#define JSA_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

inline void* driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return function;
}

// A call's NVRTC kernels, in the order that _backends/compiled/kernel_names.py lists them. The
// forward and tangent kernels take kByQuery; kRenewal is for RowParams::renews_above.
enum class Slot { kByQuery, kByKey, kRenewal };
using CompiledKernels = std::array<void*, 3>;

constexpr Slot slot_of(Axis own) { return own == Axis::kQuery ? Slot::kByQuery : Slot::kByKey; }

struct Launch {
  cudaStream_t stream;
  int multiprocessors;
  int l2_bytes;
  int most_shared_bytes;  // of a thread block
  int major;              // of the compute capability
  int head_size;          // that the tensor-core kernels pad to
  Workspace workspace;
  Scratch scratch;  // for the gathering kernels
  // If the call names any, these run in place of the kernels that CMake built.
  const CompiledKernels* compiled;

  // The limit to set on a kernel's dynamic shared memory. All host threads share that setting, so
  // it is the device's maximum, not this call's need, less room for static memory where possible.
  int shared_limit(int bytes) const {
    return bytes > most_shared_bytes - 2048 ? most_shared_bytes : most_shared_bytes - 2048;
  }
};

cudaError_t start_compiled(Slot slot, dim3 blocks, int threads, int shared_bytes,
                           const Launch& launch, void** arguments);

// Every kernel whose first parameter is a Params, for the handlers to load ahead of time.
template <typename Params>
std::vector<const void*>& kernels_of() {
  static std::vector<const void*> kernels;
  return kernels;
}

}  // namespace jsa::cuda
