// select_keys ranks the keys of a chunk of queries into scratch memory, and then picks the best.
#pragma once

#include "common/selection.h"
#include "cuda/dispatch.cuh"

namespace jsa::cuda::selection {

// A key's "rank" is its score as an unsigned integer that sorts alike. It is 0 for a dropped key.
template <typename Real>
using RankOf = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// Adjacent queries of one example and key head.
struct QueryTile {
  int batch, key_head, first_query;
};

// A query keeps the keys from `begin` to `end` that have its id, and that the key mask leaves.
struct alignas(16) QueryMasking {
  int begin, end, id;

  JSA_DEVICE static QueryMasking of(const SelectionParams& p, const QueryTile& tile, int row) {
    const int query = tile.first_query + row;
    if (query >= p.query.tokens) return {};
    const int32_t* const ranges = p.ranges.of<int32_t>(tile.batch, tile.key_head);
    const auto bound = [&](int side) {
      return lesser(greater(ranges[p.ranges.index(side, query)], 0), p.key.tokens);
    };
    return {bound(0), bound(1),
            p.query_ids.of<int32_t>(tile.batch, tile.key_head)[p.query_ids.column(query)]};
  }
};

// The query tiles that the scratch memory holds at once.
struct Chunk {
  int first_tile, tiles;
  int height;  // the queries in a tile
  Divisor tiles_per_head, key_heads;
  void* ranks;    // [tiles, height, keys]
  void* softmax;  // [tiles, heads of a group, 2, height]: see statistics_kernel

  JSA_DEVICE QueryTile tile(int number) const {
    const int matrix = (first_tile + number) / tiles_per_head;
    return {matrix / key_heads, matrix % key_heads,
            (first_tile + number) % tiles_per_head * height};
  }
};

constexpr int most_height(DType dtype) { return dtype == DType::kFloat64 ? 32 : 64; }

}  // namespace jsa::cuda::selection
