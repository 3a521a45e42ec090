// What the launchers of the row engine share.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/rows/edges.cuh"
#include "cuda/rows/gather.cuh"

namespace jsa::cuda::rows {

template <typename T>
int vectors_in_row(const RowParams& p) {
  return greater(p.key.width, p.value.width) * sizeof(T) / 16;
}

// Calls `body` with the smallest GeneralSubwarp that holds an attention call's rows.
template <typename T, typename Body>
cudaError_t with_general_subwarp(const RowParams& p, Body body) {
  if (vectors_in_row<T>(p) <= 8) return body(GeneralSubwarp<T, 8>{});
  if (vectors_in_row<T>(p) <= 32) return body(GeneralSubwarp<T, 32>{});
  if (vectors_in_row<T>(p) <= 32 * kMostVectors<T>) return body(GeneralSubwarp<T, 64>{});
  return cudaErrorInvalidValue;
}

// The same with any Subwarp. Blocks, keywords and float64 get fewer sizes, which keeps the build
// short.
template <typename Body>
cudaError_t with_subwarp(const RowParams& p, Body body) {
  return with_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      const int vectors = vectors_in_row<T>(p);
      const bool has_keywords = p.masking.any_arrays() || p.scores.program || p.scores.offsets;
      if (p.by_query.are_single_pairs() && !has_keywords) {
        if (vectors <= 4) return body(Subwarp<T, 4, 1, 4, false>{});
        if (vectors <= 8) return body(Subwarp<T, 8, 1, 4, false>{});
        if (vectors <= 16) return body(Subwarp<T, 16, 1, 4, false>{});
        if (vectors <= 32) return body(Subwarp<T, 32, 1, 4, false>{});
      }
    }
    return with_general_subwarp<T>(p, body);
  });
}

template <typename Pass, bool kIsPrebuilt = true>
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
    const unsigned count = subwarps;
    if constexpr (!kIsPrebuilt) {
      return start_from_nvrtc(slot, blocks, Pass::kThreads, 0, launch, p, grid, chunks, of_chunks,
                              count);
    } else if constexpr (std::is_same_v<typename Pass::Params, StepParams>) {
      return start_kernel(kListed<gather_kernel<Pass>>, blocks, Pass::kThreads, 0, launch, p, grid,
                          chunks, of_chunks, count, Tables{});
    } else {
      return start_attention(slot, kListed<gather_kernel<Pass>>, blocks, Pass::kThreads, 0, launch,
                             p, grid, chunks, of_chunks, count);
    }
  };
  JSA_RETURN_IF_ERROR(start(true, chunk_subwarps));
  return start(false, int64_t{grid.batch} * grid.own_heads.value() * grid.tokens.value());
}

// Runs NVRTC's build of `Pass<Subwarp, kOwn, kEdges>`.
template <template <typename, Axis, bool> class Pass, typename Params>
cudaError_t run_from_nvrtc(Axis own, const Params& p, const Launch& launch,
                           const Scratch& scratch) {
  const auto with_subwarp = [&](auto subwarp) {
    const auto run = [&](auto axis, auto has_edges) {
      using Chosen = Pass<decltype(subwarp), axis, has_edges>;
      typename Chosen::Params given{p};
      if constexpr (has_edges) given.features = *p.edges;
      return run_pass<Chosen, /*kIsPrebuilt=*/false>(given, launch, scratch, slot_of(axis));
    };
    const auto with_axis = [&](auto axis) {
      return p.edges->any() ? run(axis, std::true_type{}) : run(axis, std::false_type{});
    };
    return own == Axis::kQuery ? with_axis(std::integral_constant<Axis, Axis::kQuery>{})
                               : with_axis(std::integral_constant<Axis, Axis::kKey>{});
  };
  return with_dtype(p.dtype, [&](auto element) {
    return with_general_subwarp<decltype(element)>(p, with_subwarp);
  });
}

}  // namespace jsa::cuda::rows
