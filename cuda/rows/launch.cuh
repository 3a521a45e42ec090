// What the launchers of the row engine share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/rows/gather.cuh"

namespace jsa::cuda::rows {

// Calls `body` with the smallest Subwarp that holds an attention call's rows. Blocks, keywords and
// float64 get fewer sizes, which keeps the build short.
template <typename Body>
cudaError_t with_subwarp(const RowParams& p, Body body) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    const int vectors = greater(p.key.width, p.value.width) * sizeof(T) / 16;
    if constexpr (sizeof(T) < 8) {
      const bool has_keywords = p.masking.any_arrays() || p.scores.program || p.scores.offsets;
      if (p.by_query.are_single_pairs() && !has_keywords) {
        if (vectors <= 4) return body(Subwarp<T, 4, 1, 4, false>{});
        if (vectors <= 8) return body(Subwarp<T, 8, 1, 4, false>{});
        if (vectors <= 16) return body(Subwarp<T, 16, 1, 4, false>{});
        if (vectors <= 32) return body(Subwarp<T, 32, 1, 4, false>{});
      }
    }
    if (vectors <= 8) return body(GeneralSubwarp<T, 8>{});
    if (vectors <= 32) return body(GeneralSubwarp<T, 32>{});
    if (vectors <= 32 * kMostVectors<T>) return body(GeneralSubwarp<T, 64>{});
    return cudaErrorInvalidValue;
  });
}

template <typename Pass>
cudaError_t run_pass(const typename Pass::Params& p, const Launch& launch, const Scratch& scratch,
                     Slot slot = Slot::kByQuery) {
  const Grid grid = Pass::grid(p);
  const RowLists& lists = Pass::lists(p);
  const Chunks chunks = Chunks::of(lists, scratch.data, scratch.chunks, Pass::saved_width(p));
  const int64_t chunk_subwarps = int64_t{grid.batch} * grid.heads() * chunks.count
                                 << lists.own_shift;
  if (chunk_subwarps * chunks.width * int{sizeof(typename Pass::Real)} > scratch.bytes) {
    return cudaErrorInvalidValue;
  }
  const auto start = [&](bool of_chunks, int64_t subwarps) {
    if (subwarps > INT32_MAX) return cudaErrorInvalidConfiguration;
    const unsigned blocks = ceil_div<int64_t>(subwarps, Pass::kThreads / Pass::Subwarp::kLanes);
    if (blocks == 0) return cudaSuccess;
    const auto& kernel = kListed<gather_kernel<Pass>>;
    if constexpr (std::is_same_v<typename Pass::Params, StepParams>) {
      return start_kernel(kernel, blocks, Pass::kThreads, 0, launch, p, grid, chunks, of_chunks,
                          subwarps, Tables{});
    } else {
      return start_attention(slot, kernel, blocks, Pass::kThreads, 0, launch, p, grid, chunks,
                             of_chunks, static_cast<unsigned>(subwarps));
    }
  };
  JSA_RETURN_IF_ERROR(start(true, chunk_subwarps));
  return start(false, int64_t{grid.batch} * grid.own_heads.value() * grid.tokens.value());
}

}  // namespace jsa::cuda::rows
