// select_keys ranks the keys of a chunk of queries into scratch memory, and then picks the best.
#pragma once

#include "common/selection.h"
#include "cuda/dispatch.cuh"

namespace jsa::cuda::selection {

// A score as an integer of the same order. It is 0 for a dropped key.
template <typename Real>
using RankOf = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// Adjacent queries of one example and key head.
struct Line {
  int batch, key_head, first_query;
};

// A query keeps the keys from `begin` to `end` that have its id, and that the key mask leaves.
struct alignas(16) QueryMasking {
  int begin, end, id;

  JSA_DEVICE static QueryMasking of(const SelectionParams& p, const Line& line, int row) {
    const int query = line.first_query + row;
    if (query >= p.query.tokens) return {};
    const int32_t* const ranges = p.ranges.of<int32_t>(line.batch, line.key_head);
    const auto bound = [&](int side) {
      return lesser(greater(ranges[p.ranges.index(side, query)], 0), p.key.tokens);
    };
    return {bound(0), bound(1),
            p.query_ids.of<int32_t>(line.batch, line.key_head)[p.query_ids.column(query)]};
  }
};

struct Chunk {
  int first_line, lines;
  int height;  // of a line
  Divisor lines_per_head, key_heads;
  void* ranks;    // [lines, height, keys]
  void* softmax;  // [lines, heads of a group, 2, height]: see statistics_kernel

  JSA_DEVICE Line line(int number) const {
    const int matrix = (first_line + number) / lines_per_head;
    return {matrix / key_heads, matrix % key_heads,
            (first_line + number) % lines_per_head * height};
  }
};

constexpr int most_height(DType dtype) { return dtype == DType::kFloat64 ? 32 : 64; }

cudaError_t rank_keys(const SelectionParams& p, const Chunk& chunk, const Launch& launch);

}  // namespace jsa::cuda::selection
