// The launchers. Each queues its kernels on `launch.stream`, and neither allocates nor waits.
#pragma once

#include "cuda/launch.h"

namespace jsa {
struct PackedParams;
struct PagedParams;
struct SelectionParams;
}  // namespace jsa

namespace jsa::cuda {

// Fills the Workspace's per-query arrays, and clears `sum_columns` of d_query for each query.
cudaError_t prepare_backward(const BackwardParams& p, const Launch& launch, int sum_columns);

struct ExactSums {
  void* data;
  int64_t bytes;
};

cudaError_t finish_exact_sums(const ExactSums& sums, DType dtype, const Launch& launch);

namespace gathered {

// A thread block owns `rows` rows, 16 or 32. In the backward passes, `p` is a RowBackwardParams.
cudaError_t on_mma(Pass pass, int rows, const RowParams& p, const Launch& launch);
cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch);
struct SplitSchedule;
// Lays `schedule` out in the scratch memory, and starts the kernel that fills it in.
cudaError_t split_keys(const PagedParams& p, const Launch& launch, int own_rows, int per_processor,
                       SplitSchedule& schedule);
cudaError_t merge_splits(const PagedParams& p, const Launch& launch, const SplitSchedule& schedule);
cudaError_t round_key_sums(const RowBackwardParams& p, const Launch& launch);

namespace decoding {
cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch);
}

namespace latent {
// On Hopper.
cudaError_t run(Pass pass, const RowParams& p, const Launch& launch);
cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch);
}  // namespace latent

}  // namespace gathered

namespace hopper {
cudaError_t gather(gathered::Pass pass, const RowParams& p, const Launch& launch);
cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch);
cudaError_t tangent(const TangentParams& p, const Launch& launch);
cudaError_t forward(const AttentionParams& p, const Launch& launch);
cudaError_t backward(const BackwardParams& p, const Launch& launch);
// A step of `backward`, or all of it with Gradients::only_measures.
cudaError_t query_gradient(const BackwardParams& p, const Launch& launch);
template <typename Params>
cudaError_t run_general(const Params& p, const Launch& launch);
}  // namespace hopper

namespace mma {
cudaError_t tangent(const TangentParams& p, const Launch& launch);
cudaError_t forward(const AttentionParams& p, const Launch& launch);
cudaError_t backward(const BackwardParams& p, const Launch& launch);
cudaError_t short_forward(const AttentionParams& p, const Launch& launch);
cudaError_t short_backward(const BackwardParams& p, const Launch& launch);
}  // namespace mma

namespace general {
// For the Params of any pass on tiles.
template <typename Params>
cudaError_t run(const Params& p, const Launch& launch);
cudaError_t attend_to_pages(const PagedParams& p, const Launch& launch);
}  // namespace general

namespace rows {

cudaError_t forward(const RowParams& p, const Launch& launch, const Scratch& scratch);
// Call it by query first, and then by key.
cudaError_t backward(Axis own, const RowBackwardParams& p, const Launch& launch,
                     const Scratch& scratch);
cudaError_t tangent(const RowTangentParams& p, const Launch& launch, const Scratch& scratch);
cudaError_t second_order(Axis own, const RowSecondOrderParams& p, const Launch& launch,
                         const Scratch& scratch);
cudaError_t sddmm(const StepParams& p, const Launch& launch, const Scratch& scratch);
cudaError_t spmm(const StepParams& p, const Launch& launch, const Scratch& scratch);
cudaError_t softmax(const StepParams& p, const Launch& launch);
cudaError_t softmax_tangent(const StepParams& p, const Launch& launch);
cudaError_t load_sort();  // loads the kernels that `transpose` takes from CUB
cudaError_t transpose(const TransposeParams& p, const Launch& launch, void* scratch,
                      size_t scratch_bytes);

}  // namespace rows

// sddmm and spmm on tensor cores, for 16-bit blocks.
namespace blocks {
cudaError_t sddmm(const StepParams& p, const Launch& launch);
cudaError_t spmm(const StepParams& p, const Launch& launch);
}  // namespace blocks

namespace selection {
struct Chunk;
using Ranker = cudaError_t(const SelectionParams& p, const Chunk& chunk, const Launch& launch);
Ranker rank_keys;
cudaError_t select_keys(const SelectionParams& p, Ranker* rank, const Launch& launch);
}  // namespace selection

namespace hopper {
selection::Ranker rank_keys;
}

namespace packed {
cudaError_t product(const PackedParams& p, const Launch& launch);
}

}  // namespace jsa::cuda
