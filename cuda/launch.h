// The launchers. Each queues its kernels on `stream` and neither allocates nor waits.
#pragma once

#include <cuda_runtime_api.h>

#include <numeric>
#include <vector>

#include "common/params.h"

namespace jsa {
struct PackedParams;
}

namespace jsa::cuda {

// Scratch memory, in the order that route.py sizes it. The arrays exist in the backward pass only,
// and are [batch, heads, places of queries rounded up to whole tiles].
struct Workspace {
  static constexpr int64_t kCounterBytes = 256;
  static constexpr int kNumbersPerQuery = 5;

  int* counter;      // work items handed out so far; for gathered blocks, whether any row is large
  void* shift;       // see Base::shift; +inf where there is no query
  void* delta;       // dot(d_out, out) - d_lse
  void* statistics;  // row_max and log_sum for large rows, and zeros for the others
  bool* any_large;   // for each 32 queries
  float* d_query;    // Hopper's running sums: blocks of 16 queries, in accumulator order
};

// What a tile kernel is compiled for; each has all that those before it have. kBare takes sinks
// alone. kPlain adds masking and addresses, kOptions a traced scale, softcap, ALiBi and dropout,
// and kEverything the biases and the gradients of biases and slopes.
enum class Variant { kBare, kPlain, kOptions, kEverything };

JSA_INLINE constexpr bool has_options(Variant variant) { return variant >= Variant::kOptions; }

struct Launch {
  cudaStream_t stream;
  int multiprocessors;
  int l2_bytes;
  int most_shared_bytes;  // of a thread block
  int major;              // of the compute capability
  int head_size;          // that the tensor-core kernels pad to
  Workspace workspace;
};

// Every kernel that takes these parameters.
template <typename Params>
std::vector<const void*>& kernels_of() {
  static std::vector<const void*> kernels;
  return kernels;
}

// Up to here, float32 holds an lse far more exactly than 16 bits hold a weight.
constexpr float kLargeLogitIn16Bits = 256;

JSA_INLINE int64_t padded_queries(const AttentionParams& p) {
  return int64_t{p.by_query.num_lines} * kTile;
}

// Where a query's entry is in the workspace's per-query arrays.
JSA_INLINE int64_t workspace_row(const AttentionParams& p, int batch, int head, int query) {
  return (int64_t{batch} * p.query.heads + head) * padded_queries(p) + query;
}

// Fills shift and delta, and clears `sum_columns` running sums for each query.
cudaError_t prepare_backward(const BackwardParams& p, const Launch& launch, int sum_columns);

namespace gathered {

enum class Pass { kForward, kByQuery, kByKey };

// The query heads that share both a list and their keys.
inline int heads_together(const RowParams& p) {
  return std::gcd(p.group.value(), p.by_query.group.value());
}

// One key would fill one row of a product, so the row kernels make the gradients of single keys.
JSA_INLINE bool keys_run_on_rows(const RowBackwardParams& p) { return p.by_key.own_shift == 0; }

// For `rows` rows to a list. In the backward passes, `p` is a RowBackwardParams.
cudaError_t on_mma(Pass pass, int rows, const RowParams& p, const Launch& launch);

}  // namespace gathered

namespace hopper {
cudaError_t gather(gathered::Pass pass, const RowParams& p, const Launch& launch);
cudaError_t tangent(const TangentParams& p, const Launch& launch);
cudaError_t forward(const AttentionParams& p, const Launch& launch);
cudaError_t backward(const BackwardParams& p, const Launch& launch);
// Part of `backward`.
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

// Room for the partial sums of long lines, which are cut into at most `pieces` + 1 parts.
struct Scratch {
  void* data;
  size_t bytes;
  int pieces;
};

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

namespace packed {
cudaError_t product(const PackedParams& p, const Launch& launch);
}

}  // namespace jsa::cuda
