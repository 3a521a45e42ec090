// The launchers. Each queues its kernels on `stream` and neither allocates nor waits.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <vector>

#include "cuda/workspace.h"

namespace jsa {
struct PackedParams;
struct SelectionParams;
}  // namespace jsa

namespace jsa::cuda {

#define JSA_RETURN_IF_ERROR(call)                                                \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

// Looked up at run time, so that the module loads on a machine with no driver. Null if there is
// none.
#define JSA_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(driver_function(#name))

inline void* driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return function;
}

// A call's kernels, in the order that _backends/compiled/kernel_names.py lists them. The forward
// and tangent kernels are by query.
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
  // For a call with a score program, these run in place of the kernels that CMake built.
  const CompiledKernels* compiled;

  // A kernel's limit on dynamic shared memory is shared by all threads, so it is not this call's
  // own. It leaves room for some static memory.
  int shared_limit(int bytes) const {
    return bytes > most_shared_bytes - 2048 ? most_shared_bytes : most_shared_bytes - 2048;
  }
};

cudaError_t start_compiled(Slot slot, dim3 blocks, int threads, int shared_bytes,
                           const Launch& launch, void** arguments);

// Every kernel that takes these parameters.
template <typename Params>
std::vector<const void*>& kernels_of() {
  static std::vector<const void*> kernels;
  return kernels;
}

// Fills shift and delta, and clears `sum_columns` running sums for each query.
cudaError_t prepare_backward(const BackwardParams& p, const Launch& launch, int sum_columns);

struct ExactSums {
  void* data;
  int64_t bytes;
};

cudaError_t finish_exact_sums(const ExactSums& sums, DType dtype, const Launch& launch);

namespace gathered {

// For `rows` rows to a list. In the backward passes, `p` is a RowBackwardParams.
cudaError_t on_mma(Pass pass, int rows, const RowParams& p, const Launch& launch);
cudaError_t round_key_sums(const RowBackwardParams& p, const Launch& launch);

namespace latent {
cudaError_t run(Pass pass, const RowParams& p, const Launch& launch);  // on Hopper
}

}  // namespace gathered

namespace hopper {
cudaError_t gather(gathered::Pass pass, const RowParams& p, const Launch& launch);
cudaError_t tangent(const TangentParams& p, const Launch& launch);
cudaError_t forward(const AttentionParams& p, const Launch& launch);
cudaError_t backward(const BackwardParams& p, const Launch& launch);
// Part of `backward`, or all of it for a call that only measures.
cudaError_t query_gradient(const BackwardParams& p, const Launch& launch);
}  // namespace hopper

namespace mma {
cudaError_t tangent(const TangentParams& p, const Launch& launch);
cudaError_t forward(const AttentionParams& p, const Launch& launch);
cudaError_t backward(const BackwardParams& p, const Launch& launch);
}  // namespace mma

namespace general {
cudaError_t forward(const AttentionParams& p, const Launch& launch);
cudaError_t backward(const BackwardParams& p, const Launch& launch);
}  // namespace general

namespace rows {

cudaError_t forward(const RowParams& p, const Launch& launch, const Scratch& scratch);
// By query first, and then by key.
cudaError_t backward(Axis own, const RowBackwardParams& p, const Launch& launch,
                     const Scratch& scratch);
cudaError_t sddmm(const StepParams& p, const Launch& launch, const Scratch& scratch);
cudaError_t spmm(const StepParams& p, const Launch& launch, const Scratch& scratch);
cudaError_t softmax(const StepParams& p, const Launch& launch);
cudaError_t softmax_tangent(const StepParams& p, const Launch& launch);
cudaError_t load_sort();  // the kernels that `transpose` takes from CUB
cudaError_t transpose(const TransposeParams& p, const Launch& launch, void* scratch,
                      size_t scratch_bytes);

}  // namespace rows

// The two products on tensor cores, for 16-bit blocks.
namespace blocks {
cudaError_t sddmm(const StepParams& p, const Launch& launch);
cudaError_t spmm(const StepParams& p, const Launch& launch);
}  // namespace blocks

namespace selection {
cudaError_t select_keys(const SelectionParams& p, const Launch& launch, void* scratch,
                        size_t scratch_bytes);
}

namespace packed {
cudaError_t product(const PackedParams& p, const Launch& launch);
}

}  // namespace jsa::cuda
